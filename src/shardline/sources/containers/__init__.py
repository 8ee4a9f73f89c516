"""Files that hold many images, which `packs` copies into the root."""

"""What the paths in a folder or an archive say. `labelling` puts the other modules in order."""

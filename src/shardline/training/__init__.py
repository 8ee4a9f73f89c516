"""Hardware, the training loop and checkpoints."""

"""What to train, and on what, as data. Nothing here imports TensorFlow."""

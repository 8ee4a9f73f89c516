"""From an image file to the pixels that a model sees. Nothing here imports TensorFlow."""

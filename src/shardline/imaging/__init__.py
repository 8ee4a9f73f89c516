"""Turns an image file into the pixels that a model sees. Nothing here imports TensorFlow."""

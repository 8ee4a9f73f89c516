"""Describes what to train, and on which hardware, as data. Nothing here imports TensorFlow."""

"""The model input: the one way from an image file to the pixels that a model sees.

`decoding` makes the stored image, and `crops` the model's square of it. `in_graph` repeats the
first inside a SavedModel. Only `crops` and the modules named for the graph import TensorFlow.
"""

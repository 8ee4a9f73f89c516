"""Converts trained Keras networks to LiteRT, ONNX and the SavedModel."""

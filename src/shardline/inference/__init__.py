"""Runs a backbone and its heads without TensorFlow, and applies the review rule."""

"""Runs, models, pretrained weights and the champion log. Imports neither TensorFlow nor Beam."""

"""Runs, models, the champion, and what keeps them whole. Imports neither TensorFlow nor Beam."""

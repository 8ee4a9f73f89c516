"""Runs, models, the champion, retention and repair. Imports neither TensorFlow nor Beam."""

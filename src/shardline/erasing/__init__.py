"""Erases images from a root: on request, and some time after they have left the source."""

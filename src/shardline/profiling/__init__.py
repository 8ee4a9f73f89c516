"""Finds out whether training waits for data, and which setting would help."""

"""Reads a user's files into the examples table. `reading.READERS` lists the readers."""

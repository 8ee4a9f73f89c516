"""Recognises the layout of a source, and yields its table of examples. `reading` lists them."""

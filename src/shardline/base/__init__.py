"""General utilities: errors, limits, progress, machine resources, and safe HTML and CSV."""

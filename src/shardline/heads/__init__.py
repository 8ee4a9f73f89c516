"""Classification heads on a backbone's features, and how they are fitted, in NumPy."""

"""From a backbone's features to answers, in NumPy: the heads, and how they are fitted."""

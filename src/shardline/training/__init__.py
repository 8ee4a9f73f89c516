"""Everything that imports TensorFlow: networks, the feed, the loop, and converting a model."""

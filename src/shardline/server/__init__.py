"""`shardline serve`: a model over HTTP. It needs no TensorFlow."""

"""tf.data readers of a dataset's shards."""

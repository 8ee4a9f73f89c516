"""Turns the examples table into shards: image ids, splits, shard planning and the shard job."""

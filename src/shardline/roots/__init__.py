"""The folder that Shardline keeps its work in: which files there are ours, and their ids."""

"""The browser application that `shardline ui` and `shardline review` serve."""

"""The `shardline` command. Heavy libraries are imported only by the commands that need them."""

"""Makes `python -m shardline.cli` run the `shardline` command."""

from shardline.cli.main import main

main()

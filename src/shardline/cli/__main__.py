"""Lets `python -m shardline.cli` stand for the command."""

from shardline.cli.main import main

main()

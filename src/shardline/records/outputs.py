"""What is kept beside a file that a user has asked a command to write."""

from typing import Literal

from shardline.records.base import Stored

Writer = Literal["predict", "predict --pick", "audit", "export", "compile", "compare"]


class OutputNote(Stored):
    """`.NAME.shardline`. It is written first, so it covers the file that is to be replaced too."""

    command: str
    contents: list[str]
    """The size and CRC32C of each."""

"""Finds the images of a source, with their labels and any splits and groups they were given."""

from shardline import storage
from shardline.config import Data
from shardline.data.sources import folders
from shardline.data.sources.found import Found
from shardline.errors import InputError


def read(source: str, root: str, settings: Data) -> Found:
    if not storage.is_folder(source):
        raise InputError(f"The source {source} is not a folder, or does not exist.")
    if source == root:
        raise InputError(f"The source and --root are both {root}. Give the root its own folder.")
    own = storage.join(root, "").removeprefix(storage.join(source, ""))
    return folders.read(source, (f for f in storage.walk(source) if not f.name.startswith(own)))


def places(source: str, settings: Data) -> list[str]:
    """The paths that reading a source needs."""
    return [source]

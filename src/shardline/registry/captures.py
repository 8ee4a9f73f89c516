"""Lists and reads the images that servers and reviewers have put into a root."""

import contextlib
import re
from collections.abc import Iterator

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.records import store
from shardline.records.reviews import CAPTURED, Captured

OWN_NAME = re.compile(r"([0-9a-f]{32})\.\w+")


def own_files(root: str, folder: str = CAPTURED) -> Iterator[tuple[str, storage.FileInfo]]:
    """Yields each file in a folder of images that Shardline wrote, with its image's id."""
    for file in storage.files(storage.join(root, folder)):
        if match := OWN_NAME.fullmatch(file.name):
            yield match[1], file


def find(root: str, image: str, folder: str = CAPTURED) -> Captured | None:
    """Returns an image's record; None if it was never kept, was evicted, or is damaged."""
    with contextlib.suppress(DamagedError):
        return store.read(root, f"{folder}/{image}.json", Captured)
    return None

"""Keeps a local disk busy, where reading small files one by one would wait for each in turn."""

import contextlib
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shardline import machine

Item = TypeVar("Item")

_FILES = 256
_BYTES_PER_FILE = 256 << 10
"""Past this, the kernel reads ahead by itself."""


def in_order(items: Iterable[Item], file_of: Callable[[Item], str | None]) -> Iterator[Item]:
    """The same items. While the disk is in use, it is asked for their files a batch at a time."""
    blocks = _blocks_read()
    for batch in machine.batched(items, _FILES):
        before, blocks = blocks, _blocks_read()
        # Asking for a file that is in the page cache costs half as much as reading it.
        if blocks > before and hasattr(os, "posix_fadvise"):
            for file in filter(None, map(file_of, batch)):
                _ask_for(file)
        yield from batch


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _ask_for(file: str) -> None:
    with contextlib.suppress(OSError):  # Its reader will meet the same error, and report it.
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.posix_fadvise(descriptor, 0, _BYTES_PER_FILE, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)

"""What a source's reader is given, and what it yields."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from shardline import storage
from shardline.settings import Data
from shardline.sources.examples import Examples

_LOOKED_AT = 10_000


class Files:
    """A listing that can be gone through once. Its start can be looked at before."""

    def __init__(self, listed: Iterable[storage.FileInfo]) -> None:
        self._rest = iter(listed)
        self.first = list(itertools.islice(self._rest, _LOOKED_AT))

    def __iter__(self) -> Iterator[storage.FileInfo]:
        return itertools.chain(self.first, self._rest)


@dataclass(frozen=True)
class Source:
    """What the user named: one file, or the files of a folder or a pattern."""

    path: str
    base: str
    """The folder that the names of `files` are relative to."""
    files: Files
    single_file: storage.FileInfo | None
    root: str
    """Where containers are unpacked."""
    settings: Data


@dataclass(frozen=True)
class Found:
    """A row for every file, with its label and any split and group that it was given."""

    base: str
    """The folder that the paths are relative to."""
    examples: Examples
    """An open row may have no label, or several: see `example.written_label`."""
    layout: str = ""
    """Where the labels came from, for the user: "class folders"."""
    notes: list[str] = field(default_factory=list)

    def having(self, examples: Examples, *notes: str, layout: str = "") -> Self:
        """With these rows instead, and further notes."""
        return replace(
            self, examples=examples, layout=layout or self.layout, notes=[*self.notes, *notes]
        )

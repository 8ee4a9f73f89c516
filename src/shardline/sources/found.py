"""What a source's reader is given, and what it yields."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from shardline import machine, storage
from shardline.settings import Data
from shardline.sources.examples import Examples

_LOOKED_AT = 10_000


class Files:
    """A listing that can be gone through once. Its start can be looked at before."""

    def __init__(self, listed: Iterable[storage.FileInfo]) -> None:
        self._seen = hashlib.sha256()
        self._rest = itertools.chain.from_iterable(map(self._noted, machine.batched(listed, 500)))
        self.first = list(itertools.islice(self._rest, _LOOKED_AT))

    def __iter__(self) -> Iterator[storage.FileInfo]:
        return itertools.chain(self.first, self._rest)

    def _noted(self, files: list[storage.FileInfo]) -> list[storage.FileInfo]:
        text = "".join([f"{file.name}\0{file.version}\0{file.problem}\0" for file in files])
        self._seen.update(text.encode(errors="surrogatepass"))
        return files

    def state(self) -> str:
        """Differs whenever a file has come or gone, or may have changed. It ends the listing."""
        collections.deque(self._rest, 0)
        return self._seen.hexdigest()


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
    state: str = ""
    """`Files.state`, if the rows rest on no other file."""

    def having(self, examples: Examples, *notes: str, layout: str = "") -> Self:
        """With these rows instead, and further notes."""
        return replace(
            self, examples=examples, layout=layout or self.layout, notes=[*self.notes, *notes]
        )

"""Recognises the images that `forget` has erased from a root, so that they do not come back.

The root keeps only a short hash of each, which matches the file but says nothing about it.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from shardline.records import keys, logs
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask, Rows
from shardline.table.examples import Examples


def _folded(ids: Digests) -> Rows:
    halves = np.ascontiguousarray(ids).view(">u8").reshape(-1, 2)
    return np.asarray(halves[:, 0] ^ halves[:, 1])


def hashes_of(ids: Collection[str], paths: Iterable[str]) -> list[str]:
    """Returns what the log stores for these image ids, and for the paths of files without an id."""
    of_ids = (f"{number:016x}" for number in _folded(columnar.parse_ids(list(ids))).tolist())
    return sorted({*of_ids, *map(keys.digest, paths)})


@dataclass(frozen=True)
class Forgotten:
    """The hashes of everything that a root was told to forget. It is false if there are none."""

    hashes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, root: str) -> Self:
        """Reads them from a root's log."""
        entries = logs.erasures(root).newest_first()
        return cls(frozenset(one for entry in entries for one in entry.hashes))

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def __contains__(self, id: str) -> bool:
        return bool(self) and hashes_of([id], ())[0] in self.hashes

    def has_path(self, path: str) -> bool:
        """Returns whether a file with this path, relative to its source, was forgotten."""
        return keys.digest(path) in self.hashes

    def among(self, examples: Examples) -> Mask:
        """Marks the forgotten rows: by id, or by path for a file that has no id."""
        ids = examples.digests("id")
        numbers = np.array([int(one, 16) for one in self.hashes], np.uint64)
        is_forgotten = np.isin(_folded(ids), numbers)
        paths = examples.only().take(ids == b"").values("path")
        is_forgotten[ids == b""] = list(map(self.has_path, paths))
        return is_forgotten

    def removed_from(self, examples: Examples) -> Examples:
        """Returns the examples without the forgotten rows."""
        return examples.take(~self.among(examples)) if self else examples

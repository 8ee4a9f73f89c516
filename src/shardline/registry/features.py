"""A backbone's features, kept by image id, so that each image goes through it only once."""

import contextlib
import hashlib
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.records import layout, store
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask

Vectors = npt.NDArray[np.float32]
"""A row per image."""

_PART_ROWS, _PART_SECONDS = 8192, 60
"""Bound a file's size, and the work that is lost with a killed job."""


@dataclass(frozen=True)
class FeatureStore:
    """`features/KEY`, to which tables are only ever added. `keys.of_features` names it."""

    root: str
    key: str

    def files(self) -> list[storage.FileInfo]:
        """Its tables."""
        files = layout.own_files(self.root, f"features/{self.key}", through_links=True)
        return [file for file in files if file.name.endswith(".parquet")]

    def parts(
        self, files: list[storage.FileInfo] | None = None
    ) -> Iterator[tuple[Digests, Vectors]]:
        """All that it has, or what these of its tables hold."""
        names = (file.name for file in (self.files() if files is None else files))
        return filter(None, machine.in_threads(self._read, names, 2))

    def _read(self, file: str) -> tuple[Digests, Vectors] | None:
        with contextlib.suppress(DamagedError):  # Its images then go through the backbone again.
            return read_part(self.root, file)
        return None

    def add(self, ids: Digests, vectors: Vectors) -> None:
        """Writes one more table."""
        name = hashlib.sha256(ids.tobytes()).hexdigest()[:20]
        write_part(self.root, f"features/{self.key}/{name}.parquet", ids, vectors)

    def adding(
        self, batches: Iterator[tuple[Digests, Vectors]]
    ) -> Iterator[tuple[Digests, Vectors]]:
        """Passes the batches on, and stores them every so often and however the loop ends."""
        held: list[tuple[Digests, Vectors]] = []
        written_at = time.monotonic()

        def flush() -> None:
            if held:
                self.add(*map(np.concatenate, zip(*held, strict=True)))
                held.clear()

        try:
            for batch in batches:
                held.append(batch)
                if (
                    len(held) * len(batch[0]) >= _PART_ROWS
                    or time.monotonic() - written_at > _PART_SECONDS
                ):
                    flush()
                    written_at = time.monotonic()
                yield batch
        finally:
            flush()


class FeatureTable:
    """A row for each of some sorted ids. A temporary file holds them, so memory need not."""

    def __init__(self, ids: Digests) -> None:
        self.ids, self.is_known = ids, np.zeros(len(ids), bool)
        self.vectors: Vectors = np.empty((len(ids), 0), np.float32)

    def take_in(self, parts: Iterable[tuple[Digests, Vectors]]) -> Mask:
        """Copies in the rows that it has a place for, and says which those were."""
        is_found = np.zeros(len(self.ids), bool)
        for ids, rows in parts:
            if len(self.ids) and not self.vectors.size:
                with tempfile.TemporaryFile(prefix="shardline-") as file:
                    shape = len(self.ids), rows.shape[1]
                    self.vectors = np.asarray(np.memmap(file, np.float32, "w+", shape=shape))
            places = columnar.positions(self.ids, ids)
            if (places >= 0).any():
                self.vectors[places[places >= 0]] = rows[places >= 0]
                is_found[places[places >= 0]] = True
        self.is_known |= is_found
        return is_found


def write_part(root: str, file: str, ids: Digests, vectors: Vectors) -> None:
    """A table with a vector for each image."""
    rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    store.write_table(root, file, pa.table({"id": columnar.from_digests(ids), "features": rows}))


def read_part(root: str, file: str) -> tuple[Digests, Vectors]:
    """The inverse of `write_part`."""
    table = store.read_table(root, file, ("id", "features"))
    ids, rows = (table[name].combine_chunks() for name in ("id", "features"))
    return columnar.digests(ids), rows.flatten().to_numpy().reshape(len(ids), -1)

"""A frozen backbone's features, kept by image id, so that each image goes through it only once."""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardline import machine
from shardline.errors import DamagedError
from shardline.records import tables
from shardline.roots import layout
from shardline.sources import columnar
from shardline.sources.columnar import Digests, Mask

Vectors = npt.NDArray[np.float32]
"""A row per image."""

_PART_ROWS, _PART_SECONDS = 8192, 60
"""Bound a file's size, and the work that is lost with a killed job."""


@dataclass(frozen=True)
class FeatureStore:
    """`features/KEY`, to which tables are only ever added. `keys.of_features` names it."""

    root: str
    key: str

    def fill(self, ids: Digests, vectors: Vectors) -> Mask:
        """Copies in the rows that it has for these sorted ids, and says which those are."""
        is_found = np.zeros(len(ids), bool)
        files = layout.own_files(self.root, f"features/{self.key}", through_links=True)
        parts = (file.name for file in files if file.name.endswith(".parquet"))
        for part in filter(None, machine.in_threads(self._read, parts, 2)):
            stored_ids, stored = part
            places = columnar.positions(ids, stored_ids)
            vectors[places[places >= 0]] = stored[places >= 0]
            is_found[places[places >= 0]] = True
        return is_found

    def _read(self, file: str) -> tuple[Digests, Vectors] | None:
        with contextlib.suppress(DamagedError):  # Its images then go through the backbone again.
            return read_part(self.root, file)
        return None

    def add(self, ids: Digests, vectors: Vectors) -> None:
        """Writes one more table."""
        rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        name = hashlib.sha256(ids.tobytes()).hexdigest()[:20]
        table = pa.table({"id": columnar.from_digests(ids), "features": rows})
        tables.write(self.root, f"features/{self.key}/{name}.parquet", table)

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


def read_part(root: str, file: str) -> tuple[Digests, Vectors]:
    """One of a store's tables."""
    table = tables.read(root, file, ("id", "features"))
    ids, rows = (table[name].combine_chunks() for name in ("id", "features"))
    return columnar.digests(ids), rows.flatten().to_numpy().reshape(len(ids), -1)

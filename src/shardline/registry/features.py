"""A backbone's features, kept by image id, so that each image goes through it only once."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardline.base import machine
from shardline.base.errors import DamagedError, ShardlineError
from shardline.records import layout, store
from shardline.records.models import FeatureLayout
from shardline.storage.local import naming_if_full
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask, Rows
from shardline.table.examples import Examples

Vectors = npt.NDArray[np.float32]
"""A row per image."""

Parts = Iterator[tuple[Digests, Vectors]]
"""Some images' ids and features at a time."""

_PART_BYTES, _PART_SECONDS = 64 << 20, 60
"""Bound a file's size, and the work that is lost with a killed job."""
_FEW_ROWS = 96
"""An image of 896 px has so many unusual patches."""
_ROWS_JOINED = 16
"""So few stay in the processor's cache on their way into a table."""
_DETAILS = ".details.parquet"


@dataclass(frozen=True)
class FeatureStore:
    """`features/KEY`, to which tables are only ever added. `keys.of_features` names it.

    What goes beyond a summary lies in half precision in a second table, which few readers need.
    """

    root: str
    key: str
    layout: FeatureLayout | None

    def files(self) -> list[str]:
        """Its tables of summaries, without those whose details are missing."""
        own = layout.own_files(self.root, f"features/{self.key}", through_links=True)
        names = {file.name for file in own if file.name.endswith(".parquet")}
        return sorted(name for name in names if not self.layout or _details_of(name) in names)

    def has(self, ids: Digests) -> Mask:
        """Which of these it has."""
        held = [ids[:0]]
        for file in self.files():
            with contextlib.suppress(DamagedError):
                held.append(columnar.digests(store.read_column(self.root, file, "id")))
        return np.isin(ids, np.concatenate(held))

    def summaries(self, wanted: Digests) -> Parts:
        """The parts that hold any of these sorted ids."""
        return filter(None, machine.in_threads(partial(self._read, wanted), self.files(), 2))

    def whole(self, wanted: Digests) -> Parts:
        """`summaries`, with their details. Rows that are not wanted may be left out."""
        for file in self.files():
            if (part := self._read(wanted, file)) and not self.layout:
                yield part
            elif part and (details := self._read(wanted, _details_of(file))):
                rows = np.flatnonzero(columnar.positions(wanted, part[0]) >= 0)
                for some in machine.batched(rows.tolist(), _ROWS_JOINED):
                    yield part[0][some], np.hstack([part[1][some], details[1][some]])

    def gathered(
        self,
        images: Examples,
        add: Callable[[Examples], None],
        agreed: Callable[[Mask], Mask] = np.asarray,
    ) -> "Features":
        """`add` stores the features of images that it lacks, as far as `agreed` confirms that."""

        def table_of(wanted: Examples, read: Callable[[Digests], Parts]) -> tuple[Vectors, int]:
            table = FeatureTable(wanted.digests("id"))
            is_missing = agreed(~table.take_in(read(table.ids)))
            if is_missing.any():
                add(wanted.take(is_missing))
                table.take_in(read(table.ids[is_missing]))
            if not table.is_known.all():
                raise ShardlineError(f"Features are being deleted from {self.root}.")
            return table.vectors, int(is_missing.sum())

        def whole(rows: Rows) -> Vectors:
            return table_of(images.take(rows), self.whole)[0] if self.layout else vectors[rows]

        vectors, embedded = table_of(images, self.summaries)
        return Features(self, images, vectors, whole, embedded)

    def _read(self, wanted: Digests, file: str) -> tuple[Digests, Vectors] | None:
        with contextlib.suppress(DamagedError):  # Its images then go through the backbone again.
            data = store.read_bytes(self.root, file)
            ids = columnar.digests(store.read_column(self.root, file, "id", data))
            if (columnar.positions(wanted, ids) >= 0).any():
                return ids, _vectors_of(store.read_column(self.root, file, "features", data))
        return None

    def add(self, ids: Digests, vectors: Vectors) -> None:
        """Writes one more part."""
        file = f"features/{self.key}/{hashlib.sha256(ids.tobytes()).hexdigest()[:20]}.parquet"
        if self.layout:
            vectors, details = np.split(vectors, [self.layout.summary], 1)
            write_part(self.root, _details_of(file), ids, details.astype(np.float16))
        write_part(self.root, file, ids, vectors)

    def adding(self, batches: Parts) -> Parts:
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
                    len(held) * batch[1].nbytes >= _PART_BYTES
                    or time.monotonic() - written_at > _PART_SECONDS
                ):
                    flush()
                    written_at = time.monotonic()
                yield batch
        finally:
            flush()


@dataclass(frozen=True)
class Features:
    """Of some of a dataset's images, in order of id."""

    store: FeatureStore
    images: Examples
    vectors: Vectors
    """Their summaries. A temporary file holds them, so they need not fit in memory."""
    whole: Callable[[Rows], Vectors]
    """All the features of some rows, which are in order."""
    embedded: int
    """How many had to go through the backbone."""


def to_learn_from(images: Examples) -> Examples:
    """In order of id, with only the columns that training needs."""
    return images.only("id", "label", "group", "split", "shard", "phash", "copy_group").by_id()


def _details_of(file: str) -> str:
    return file.removesuffix(".parquet") + _DETAILS


def as_stored(vectors: Vectors, layout: FeatureLayout | None) -> Vectors:
    """Rounded as a store rounds them, so that an answer is the same from either."""
    if layout:
        vectors[..., layout.summary :] = vectors[..., layout.summary :].astype(np.float16)
    return vectors


def moments(sample: Vectors) -> tuple[Vectors, Vectors]:
    """Each feature's mean and spread, to standardise by. A dead feature then stays small."""
    mean = sample.mean(0, np.float64).astype(np.float32)
    spread = np.sqrt(np.square(sample - mean).mean(0))
    return mean, np.maximum(spread, 1e-2 * spread.mean() + 1e-12)


def product(rows: Vectors, matrix: Vectors) -> Vectors:
    """`rows @ matrix`. For one image, BLAS would wait for threads whose cores have other images."""
    result: Vectors = (
        rows @ matrix if len(rows) > _FEW_ROWS else np.einsum("rc,ch->rh", rows, matrix)
    )
    return result


class FeatureTable:
    """A row for each of some sorted ids. If they are many, a temporary file holds them."""

    def __init__(self, ids: Digests) -> None:
        self.ids, self.is_known = ids, np.zeros(len(ids), bool)
        self.vectors: Vectors = np.empty((len(ids), 0), np.float32)

    def take_in(self, parts: Iterable[tuple[Digests, Vectors]]) -> Mask:
        """Copies in the rows that it has a place for, and says which those were."""
        is_found = np.zeros(len(self.ids), bool)
        for ids, rows in parts:
            if len(self.ids) and not self.vectors.size:
                self.vectors = _zeros(len(self.ids), rows.shape[1])
            places = columnar.positions(self.ids, ids)
            if (is_wanted := places >= 0).any():
                self.vectors[places[is_wanted]] = rows if is_wanted.all() else rows[is_wanted]
                is_found[places[is_wanted]] = True
        self.is_known |= is_found
        return is_found


def _zeros(rows: int, width: int) -> Vectors:
    if 4 * rows * width <= _PART_BYTES:  # A part is in memory anyway.
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile(prefix="shardline-") as file, naming_if_full(tempfile.gettempdir):
        if hasattr(os, "posix_fallocate"):  # Or a full disk would kill the process without a word.
            os.posix_fallocate(file.fileno(), 0, 4 * rows * width)
        return np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, width)))


def write_part(root: str, file: str, ids: Digests, vectors: npt.NDArray[Any]) -> None:
    """A table with a vector for each image."""
    if vectors.dtype == np.float16:  # As bytes, since Parquet is slow with long lists.
        kind, data = pa.binary(vectors[0].nbytes), pa.py_buffer(vectors.tobytes())
        rows = pa.Array.from_buffers(kind, len(vectors), [None, data])
    else:
        rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    store.write_table(root, file, pa.table({"id": columnar.from_digests(ids), "features": rows}))


def read_part(root: str, file: str) -> tuple[Digests, Vectors]:
    """The inverse of `write_part`."""
    table = store.read_table(root, file, ("id", "features"))
    ids, rows = (table[name].combine_chunks() for name in ("id", "features"))
    return columnar.digests(ids), _vectors_of(rows)


def _vectors_of(rows: pa.Array) -> Vectors:
    values: npt.NDArray[Any]
    if pa.types.is_fixed_size_binary(rows.type):
        values = np.frombuffer(rows.buffers()[1], np.float16, len(rows) * rows.type.byte_width // 2)
    else:
        values = rows.flatten().to_numpy()
    return values.reshape(len(rows), -1)

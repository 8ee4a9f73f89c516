"""The feature store, which keeps features by image id so that each is computed only once."""

import contextlib
import hashlib
import math
import os
import posixpath
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardline import storage
from shardline.base import machine
from shardline.base.errors import DamagedError, MissingError, ShardlineError
from shardline.records import layout, store
from shardline.records.features import POOLED, FeatureLayout
from shardline.storage.local import naming_if_full
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask, Rows
from shardline.table.examples import Examples

Vectors = npt.NDArray[np.float32]
"""An array with a row for each image."""

Batch = tuple[Digests, Vectors]
"""Some images' ids, and their rows of features."""

Compute = Callable[[Mask], Iterable[Batch]]
"""Computes the features of the images that a mask marks among the requested ids. It yields them,
for the store to save; or it saves them itself, as a distributed job does, and yields nothing."""

_TABLE_BYTES, _TABLE_SECONDS = 64 << 20, 60
"""The limits on a file's size, and on the work that is lost if a job is killed."""
_MOST_SMALL_TABLES = 16
"""The number of small tables above which `compact` merges them."""
_FEW_ROWS = 96
_ROWS_JOINED = 16
"""The number of rows concatenated at a time, small enough to stay in the CPU cache."""
_SECOND_TABLE = ".details.parquet"


class FeatureTable:
    """Holds a row of features for each of some sorted ids, in a temporary file if they are many."""

    def __init__(self, ids: Digests) -> None:
        self.ids, self.is_known = ids, np.zeros(len(ids), bool)
        self.vectors: Vectors = np.empty((len(ids), 0), np.float32)

    def fill(self, batches: Iterable[Batch]) -> "FeatureTable":
        """Copies in the rows of those images that it has a place for, and returns itself."""
        for ids, rows in batches:
            if len(self.ids) and not self.vectors.size:
                self.vectors = _zeros(len(self.ids), rows.shape[1])
            places = columnar.positions(self.ids, ids)
            if (is_wanted := places >= 0).any():
                self.vectors[places[is_wanted]] = rows if is_wanted.all() else rows[is_wanted]
                self.is_known[places[is_wanted]] = True
        return self


@dataclass(frozen=True)
class FeatureStore:
    """The folder `features/KEY`, which `keys.of_features` names. Processes may share it.

    It is a set of Parquet tables that never change. The pooled embeddings are in float32. All other
    features lie in float16 in a second table beside each, which few readers need.
    """

    root: str
    key: str
    layout: FeatureLayout
    _ids_in: dict[str, Digests] = field(default_factory=dict, repr=False, compare=False)

    def stream(
        self, ids: Digests, names: Collection[str], compute: Compute | None = None
    ) -> Iterator[Batch]:
        """Yields these features of the images with these sorted ids, and computes missing ones.

        Each image comes once, in no particular order, as a row that ends with the last of these
        features, and that `layout.split` cuts up. An image that is not stored, and that `compute`
        passes over, is left out.
        """
        is_missing, end = np.ones(len(ids), bool), self.layout.end_of(names)
        yield from self._stored(ids, is_missing, end)
        if compute is None:
            return
        for done, rows in self.saving(compute(is_missing.copy())):
            is_missing[columnar.positions(ids, done)] = False
            yield done, rows[:, :end]
        yield from self._stored(ids, is_missing, end)

    def get(
        self, ids: Digests, names: Collection[str], compute: Compute | None = None
    ) -> FeatureTable:
        """Collects what `stream` yields into a table, in the order of the ids."""
        table = FeatureTable(ids).fill(self.stream(ids, names, compute))
        if compute:
            if not table.is_known.all():
                raise ShardlineError(f"Features are being deleted from {self.root}.")
            self.compact()
        return table

    def has(self, ids: Digests) -> Mask:
        """Marks the ids whose features are stored."""
        stored = machine.in_threads(self._ids, self._tables(), 4)
        return np.isin(ids, np.concatenate([ids[:0], *stored]))

    def saving(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and saves them every so often and however the loop ends."""
        held: list[Batch] = []
        written_at = time.monotonic()

        def flush() -> None:
            if held:
                self._write(*map(np.concatenate, zip(*held, strict=True)))
                held.clear()

        try:
            for batch in batches:
                held.append(batch)
                if (
                    len(held) * batch[1].nbytes >= _TABLE_BYTES
                    or time.monotonic() - written_at > _TABLE_SECONDS
                ):
                    flush()
                    written_at = time.monotonic()
                yield batch
        finally:
            flush()

    def compact(self) -> None:
        """Merges the small tables that each run adds, so that reading does not get slower."""
        small = {file: size for file, size in self._tables().items() if size < _TABLE_BYTES // 4}
        if len(small) <= _MOST_SMALL_TABLES:
            return
        group: list[str] = []
        for file in small:
            group.append(file)
            if sum(map(small.__getitem__, group)) >= _TABLE_BYTES // 4:
                self._merge(group)
                group = []
        if len(group) > 1:
            self._merge(group)

    def _files(self) -> dict[str, int]:
        own = layout.own_files(self.root, f"features/{self.key}", through_links=True)
        return {file.name: file.size for file in own if file.name.endswith(".parquet")}

    def _tables(self) -> dict[str, int]:
        """Returns each table of pooled embeddings that is complete, and the size of its files."""
        sizes = self._files()
        if self.layout.is_pooled_only:
            return dict(sorted(sizes.items()))
        complete = (file for file in sorted(sizes) if _second_table(file) in sizes)
        return {file: sizes[file] + sizes[_second_table(file)] for file in complete}

    def _ids(self, file: str) -> Digests:
        if file not in self._ids_in:
            with contextlib.suppress(DamagedError):  # Its images are then computed again.
                self._ids_in[file] = columnar.digests(store.read_column(self.root, file, "id"))
        return self._ids_in.get(file, np.empty(0, "S16"))

    def _stored(self, ids: Digests, is_missing: Mask, end: int | None) -> Iterator[Batch]:
        """Yields the missing ids' stored rows up to column `end`, and unmarks those ids."""
        tried: set[str] = set()
        has_changed, is_whole = True, end != self.layout.end_of([POOLED])

        def read(file: str) -> tuple[Digests, list[Vectors]] | None:
            nonlocal has_changed
            try:
                return self._read(file, ids, is_missing, is_whole)
            except DamagedError as error:  # A missing one may just have been merged into another.
                has_changed |= isinstance(error, MissingError)
                return None

        while has_changed and is_missing.any():
            sizes = self._tables()
            has_changed, files = False, sorted(sizes.keys() - tried)
            tried.update(files)
            threads = 1 if is_whole else 2
            # From a bucket, read as many small tables at once as fit in one large table's memory.
            if storage.is_remote(self.root):
                threads = max(threads, min(8, _TABLE_BYTES // max([1, *sizes.values()]) // 4))
            for found, parts in filter(None, machine.in_threads(read, files, threads)):
                if end and is_whole:
                    parts[1] = parts[1][:, : end - parts[0].shape[1]]
                places = columnar.positions(ids, found)
                rows = np.flatnonzero((places >= 0) & is_missing[places])
                rows = np.sort(rows[np.unique(places[rows], return_index=True)[1]])
                is_missing[places[rows]] = False
                for some in machine.batched(
                    rows.tolist(), _ROWS_JOINED if is_whole else len(found)
                ):
                    yield found[some], np.hstack([part[some] for part in parts], dtype=np.float32)

    def _read(
        self, file: str, ids: Digests, is_missing: Mask, is_whole: bool
    ) -> tuple[Digests, list[Vectors]] | None:
        """Returns a table's ids and its arrays, or None if it has none of the missing images."""

        def is_wanted(found: Digests) -> bool:
            places = columnar.positions(ids, found)
            return bool(is_missing[places[places >= 0]].any())

        if file in self._ids_in and not is_wanted(self._ids_in[file]):
            return None
        data = store.read_bytes(self.root, file)
        found = self._ids_in[file] = columnar.digests(
            store.read_column(self.root, file, "id", data)
        )
        if not is_wanted(found):
            return None
        columns = [store.read_column(self.root, file, "features", data)]
        if is_whole:
            columns.append(store.read_column(self.root, _second_table(file), "features"))
        return found, list(map(_vectors_of, columns))

    def _write(self, ids: Digests, vectors: Vectors) -> str:
        file = _table_for(f"features/{self.key}", ids)
        pooled = self.layout.pooled(vectors)
        if not self.layout.is_pooled_only:
            others = vectors[:, pooled.shape[1] :].astype(np.float16)
            write_vectors(self.root, _second_table(file), ids, others)
        write_vectors(self.root, file, ids, pooled)
        return file

    def _merge(self, files: list[str]) -> None:
        """Replaces tables by one, written first so that a kill or a reader loses nothing."""
        batches = []
        for file in files:
            with contextlib.suppress(DamagedError):  # A damaged table is deleted with the rest.
                ids, vectors = read_vectors(self.root, file)
                if not self.layout.is_pooled_only:
                    vectors = np.hstack([vectors, read_vectors(self.root, _second_table(file))[1]])
                batches.append((ids, vectors))
        merged = None
        if batches:
            ids, vectors = map(np.concatenate, zip(*batches, strict=True))
            ids, rows = np.unique(ids, return_index=True)
            merged = self._write(ids, vectors[rows])
        for file in set(files) - {merged}:
            for name in (file, _second_table(file)):
                storage.delete(storage.join(self.root, name))


@dataclass(frozen=True)
class Features:
    """The features of some of a dataset's images, in order of id."""

    store: FeatureStore
    images: Examples
    vectors: Vectors
    """The images' pooled embeddings. If large they are memory-mapped, and need not fit in RAM."""
    read: Callable[[Rows, Collection[str]], Vectors]
    """Returns some rows, which are in order, up to the last of the named features."""
    embedded: int
    """How many images had to go through the backbone."""

    def for_heads(self, rows: Rows) -> Vectors:
        """Returns the features that heads may read, for some rows that are in order."""
        return self.read(rows, self.store.layout.for_heads)

    def whole(self, rows: Rows) -> Vectors:
        """Returns all the features of some rows, which are in order."""
        return self.read(rows, self.store.layout.names)


def for_training(
    feature_store: FeatureStore,
    images: Examples,
    compute: Callable[[Examples], Iterable[Batch]],
    agreed: Callable[[Mask], Mask] = np.asarray,
) -> Features:
    """Returns the features of a dataset's images, and computes the missing ones with `compute`.

    On several hosts, `agreed` turns one host's mask of missing images into the same for all.
    """
    images = images.only("id", "label", "group", "split", "shard", "phash", "copy_group").by_id()
    counts = []

    def get(wanted: Examples, names: Collection[str]) -> Vectors:
        def missing(is_missing: Mask) -> Iterable[Batch]:
            counts.append(len(some := wanted.take(agreed(is_missing))))
            return compute(some) if len(some) else ()

        return feature_store.get(wanted.digests("id"), names, missing).vectors

    def read(rows: Rows, names: Collection[str]) -> Vectors:
        return pooled[rows] if set(names) == {POOLED} else get(images.take(rows), names)

    pooled = get(images, [POOLED])
    return Features(feature_store, images, pooled, read, counts[0])


def drop(root: str, is_unwanted: Callable[[Digests], Mask], older_than: float = math.inf) -> None:
    """Deletes some images' features from all of a root's stores, by rewriting the tables with any.

    Tables that were written after the time `older_than` are left alone.
    """

    own = layout.own_files(root, "features", through_links=True)
    # The first release stored features by shard, with no ids. Nothing reads those.
    layout.delete(root, [file.name for file in own if file.name.endswith(".f32")])
    tables = {file.name for file in own if file.name.endswith(".parquet")}
    old = tables & {file.name for file in own if file.modified < older_than}
    # The second table of a pair has the same ids and is large, so it is read only if need be.
    for file in sorted(old - set(map(_second_table, tables))):
        pair = [name for name in (_second_table(file), file) if name in tables]
        with contextlib.suppress(DamagedError):  # It cannot be searched, and is of no use.
            ids = columnar.digests(store.read_column(root, file, "id"))
            if (is_kept := ~is_unwanted(ids)).all():
                continue
            new = _table_for(posixpath.dirname(file), ids[is_kept])
            for name in pair if is_kept.any() else ():
                target = _second_table(new) if name.endswith(_SECOND_TABLE) else new
                write_vectors(root, target, ids[is_kept], read_vectors(root, name)[1][is_kept])
        for name in pair:
            layout.delete(root, [name])


def _table_for(folder: str, ids: Digests) -> str:
    return f"{folder}/{hashlib.sha256(ids.tobytes()).hexdigest()[:20]}.parquet"


def _second_table(file: str) -> str:
    return file.removesuffix(".parquet") + _SECOND_TABLE


def as_stored(vectors: Vectors, feature_layout: FeatureLayout) -> Vectors:
    """Rounds rows in place as a store does, so that an answer is the same from either."""
    if not feature_layout.is_pooled_only:
        others = vectors[..., feature_layout.pooled(vectors).shape[-1] :]
        others[...] = others.astype(np.float16)
    return vectors


def moments(sample: Vectors) -> tuple[Vectors, Vectors]:
    """Returns each feature's mean and standard deviation. The latter is kept away from zero."""
    mean = sample.mean(0, np.float64).astype(np.float32)
    std = np.sqrt(np.square(sample - mean).mean(0))
    return mean, np.maximum(std, 1e-2 * std.mean() + 1e-12)


def principal_axes(centred: Vectors, count: int) -> tuple[Vectors, Vectors]:
    """Returns about the `count` largest variances, largest first, and their axes as columns."""
    basis = np.linalg.qr(centred.T @ (centred @ centred[: min(count, centred.shape[1])].T))[0]
    projected = centred @ basis
    variances, rotation = np.linalg.eigh(projected.T @ projected / len(centred))
    return np.maximum(variances[::-1], 0), basis @ rotation[:, ::-1]


def product(rows: Vectors, matrix: Vectors) -> Vectors:
    """Returns `rows @ matrix`.

    A few rows, such as one image's patches, do without BLAS, which would wait for threads whose
    cores are busy with other images.
    """
    result: Vectors = (
        rows @ matrix if len(rows) > _FEW_ROWS else np.einsum("rc,ch->rh", rows, matrix)
    )
    return result


def _zeros(rows: int, width: int) -> Vectors:
    if 4 * rows * width <= _TABLE_BYTES:  # A stored table of that size is in memory anyway.
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile(prefix="shardline-") as file, naming_if_full(tempfile.gettempdir):
        if hasattr(os, "posix_fallocate"):  # Otherwise a full disk kills the process silently.
            os.posix_fallocate(file.fileno(), 0, 4 * rows * width)
        return np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, width)))


def write_vectors(root: str, file: str, ids: Digests, vectors: npt.NDArray[Any]) -> None:
    """Writes a table with a vector for each image."""
    # Rows of float16 are long. Parquet is slow with long lists, so they are stored as bytes.
    # Compressing those would save a fifteenth of the space, and make reading three times as slow.
    if is_long := vectors.dtype == np.float16:
        kind, data = pa.binary(vectors[0].nbytes), pa.py_buffer(vectors.tobytes())
        rows = pa.Array.from_buffers(kind, len(vectors), [None, data])
    else:
        rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    table = pa.table({"id": columnar.from_digests(ids), "features": rows})
    store.write_table(root, file, table, compress=not is_long)


def read_vectors(root: str, file: str) -> Batch:
    """Reads a table that `write_vectors` wrote."""
    table = store.read_table(root, file, ("id", "features"))
    ids, rows = (table[name].combine_chunks() for name in ("id", "features"))
    return columnar.digests(ids), _vectors_of(rows)


def _vectors_of(rows: pa.Array) -> Vectors:
    values: npt.NDArray[Any]
    if pa.types.is_fixed_size_binary(rows.type):
        values = np.frombuffer(rows.buffers()[1], np.float16, len(rows) * rows.type.byte_width // 2)
    else:
        values = rows.flatten().to_numpy()
    return values.reshape(len(rows), -1 if len(rows) else 0)

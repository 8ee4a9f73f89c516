"""Nearest-neighbour search on embeddings: exact for few images, by a FAISS index for many."""

import contextlib
import math
from functools import cached_property
from typing import Any, NamedTuple

import faiss
import numpy as np
import pyarrow as pa

from shardline import storage
from shardline.base.errors import DamagedError
from shardline.evaluation.embeddings import Embeddings, chunks
from shardline.records import store
from shardline.registry.features import Vectors
from shardline.table import columnar
from shardline.table.columnar import Digests, Rows

EXACT_UP_TO = 20_000
_FILE = "cache/neighbours.parquet"
_AXES = 256
"""The number of principal components that the index holds per image, in four bits each."""
_CELLS_SEARCHED, _CANDIDATES = 48, 32
_SAMPLE_PER_CELL = 40
_QUERIES_AT_ONCE = 256
_MOST_GROWTH = 2
"""An index is rebuilt once it exceeds this multiple of the images that it was built for."""


def delete_index_if_it_has(root: str, ids: Digests) -> None:
    """Deletes the root's search index if it holds any of these images, or cannot be read."""
    with contextlib.suppress(DamagedError):
        (indexed,) = store.read_column(root, _FILE, "ids").to_pylist()
        if not np.isin(ids, np.frombuffer(indexed, "S16")).any():
            return
    storage.delete(storage.join(root, _FILE))


class Nearest(NamedTuple):
    """Each query's neighbours, as queries × count, the nearest first.

    If there are too few references, the remaining distances are infinite.
    """

    rows: Rows
    distances: Vectors
    """The cosine distances: one minus the cosine similarity."""


class _Index(NamedTuple):
    cells: Any
    ids: Digests
    """The image ids, in the order of FAISS's own numbers. Some may have left the dataset."""
    made_for: int


class Neighbours:
    """Finds nearest neighbours among the `known` images.

    With `is_kept`, the index is stored in the root, and later runs only add their new images.
    """

    def __init__(self, known: Embeddings, is_kept: bool = False) -> None:
        self.known, self._is_kept = known, is_kept
        self.added = 0
        """The number of images that had to be added to the index."""

    def nearest(self, asking: Embeddings, queries: Rows, references: Rows, count: int) -> Nearest:
        """Returns the `count` nearest references for each query.

        `queries` are rows of `asking`, and `references` are rows of the known images.
        """
        search = self.exactly if len(references) <= EXACT_UP_TO else self._through_index
        return search(asking, queries, references, count)

    def exactly(self, asking: Embeddings, queries: Rows, references: Rows, count: int) -> Nearest:
        """Does what `nearest` does by brute force, in time proportional to queries × references."""
        best = faiss.ResultHeap(len(queries), count, keep_max=True)
        for some in chunks(references):
            theirs = self._unit_vectors(self.known.vectors[some])
            for at in chunks(np.arange(len(queries))):
                ours = self._unit_vectors(asking.vectors[queries[at]])
                cosines, places = faiss.knn(ours, theirs, count, faiss.METRIC_INNER_PRODUCT)
                best.add_result_subset(at, cosines, some[places].astype(np.int64))
        best.finalize()
        return Nearest(best.I, np.where(best.I < 0, np.inf, 1 - best.D))

    def _through_index(
        self, asking: Embeddings, queries: Rows, references: Rows, count: int
    ) -> Nearest:
        """Gets candidates from the approximate index, and ranks them by their exact distances."""
        rows = columnar.positions(self.known.images.digests("id"), self._index.ids)
        allowed = np.packbits(np.isin(rows, references), bitorder="little")
        options = faiss.SearchParametersIVF(
            sel=faiss.IDSelectorBitmap(allowed), nprobe=_CELLS_SEARCHED
        )
        found = Nearest(*(np.empty((len(queries), count), t) for t in (np.int64, np.float32)))
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            span = slice(start, start + _QUERIES_AT_ONCE)
            ours = self._unit_vectors(asking.vectors[queries[span]])
            _, numbers = self._index.cells.search(ours, max(count, _CANDIDATES), params=options)
            theirs = self.known.standardised(self.known.vectors[rows[numbers]])
            lengths = np.sqrt(np.einsum("qcf,qcf->qc", theirs, theirs)) + 1e-12
            apart = np.where(numbers < 0, np.inf, 1 - (theirs @ ours[..., None])[..., 0] / lengths)
            order = np.argsort(apart, kind="stable")[:, :count]
            found.rows[span] = np.take_along_axis(rows[numbers], order, 1)
            found.distances[span] = np.take_along_axis(apart, order, 1)
        return found

    def _unit_vectors(self, vectors: Vectors) -> Vectors:
        directions = np.ascontiguousarray(self.known.standardised(vectors), np.float32)
        faiss.normalize_L2(directions)
        return directions

    @cached_property
    def _index(self) -> _Index:
        ids = self.known.images.digests("id")
        index = self._load_index() or self._empty_index()
        new = np.flatnonzero(~np.isin(ids, index.ids))
        if len(index.ids) + len(new) > _MOST_GROWTH * index.made_for:
            index, new = self._empty_index(), np.arange(len(ids))
        for some in chunks(new):
            index.cells.add(self._unit_vectors(self.known.vectors[some]))
        index, self.added = index._replace(ids=np.concatenate([index.ids, ids[new]])), len(new)
        if self._is_kept and self.added:
            self._save_index(index)
        return index

    def _empty_index(self) -> _Index:
        count, width = self.known.vectors.shape
        cells, axes = round(math.sqrt(count)), min(_AXES, width)
        index = faiss.index_factory(width, f"PCAR{axes},IVF{cells},PQ{axes}x4fs")
        index.train(self._unit_vectors(self.known.vectors[: _SAMPLE_PER_CELL * cells]))
        return _Index(index, np.empty(0, "S16"), count)

    @property
    def _key(self) -> str:
        return f"{self.known.key} {faiss.__version__}"

    def _save_index(self, index: _Index) -> None:
        row: dict[str, Any] = {
            "key": self._key,
            "cells": faiss.serialize_index(index.cells).tobytes(),
            "ids": index.ids.tobytes(),
            "made_for": index.made_for,
        }
        if len(row["cells"]) < 2**31:  # Parquet's limit, at about 15 million images.
            store.write_table(self.known.dataset.root, _FILE, pa.Table.from_pylist([row]))

    def _load_index(self) -> _Index | None:
        with contextlib.suppress(DamagedError):  # Only a cache.
            (row,) = store.read_table(self.known.dataset.root, _FILE, _Index._fields).to_pylist()
            if row["key"] == self._key:
                cells = faiss.deserialize_index(np.frombuffer(row["cells"], np.uint8))
                return _Index(cells, np.frombuffer(row["ids"], "S16"), row["made_for"])
        return None

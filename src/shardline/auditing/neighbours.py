"""The nearest images by their features, without comparing all pairs."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline.auditing.embeddings import Embeddings, chunks
from shardline.registry.features import Vectors
from shardline.sources.columnar import Rows

_CELL_IMAGES = 2000
_CELLS_SEARCHED = 4
_SAMPLE_PER_CELL = 40


class Nearest(NamedTuple):
    """For each query, the nearest first. Where there are too few, the distance is infinite."""

    rows: Rows
    distances: Vectors
    """One minus the cosine."""


def nearest(
    asking: Embeddings, queries: Rows, known: Embeddings, references: Rows, count: int
) -> Nearest:
    """Among many references it searches only a few cells, so it may miss a far neighbour."""

    def directions(source: Embeddings, rows: Rows) -> Vectors:
        vectors = known.standardised(source.vectors[rows])
        return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12))

    def cells_of(source: Embeddings, rows: Rows, most: int) -> Rows:
        likenesses = (directions(source, some) @ centres.T for some in chunks(rows))
        return np.concatenate([np.argsort(-likeness)[:, :most] for likeness in likenesses])

    found = np.zeros((len(queries), count), np.int64)
    distances = np.full((len(queries), count), np.inf, np.float32)
    cells = len(references) // _CELL_IMAGES
    cells = cells if cells > _CELLS_SEARCHED else 1
    centres = _centres(directions(known, references[: _SAMPLE_PER_CELL * cells]), cells)
    homes, searched = cells_of(known, references, 1), cells_of(asking, queries, _CELLS_SEARCHED)
    for cell in range(cells):
        for members in chunks(references[homes[:, 0] == cell]):
            theirs = directions(known, members)
            for at in _in_parts(np.flatnonzero((searched == cell).any(1))):
                apart = np.hstack([distances[at], 1 - directions(asking, queries[at]) @ theirs.T])
                best = np.argpartition(apart, count - 1)[:, :count]
                earlier = np.take_along_axis(found[at], np.minimum(best, count - 1), 1)
                found[at] = np.where(best < count, earlier, members[np.maximum(best - count, 0)])
                distances[at] = np.take_along_axis(apart, best, 1)
    order = np.argsort(distances)
    return Nearest(np.take_along_axis(found, order, 1), np.take_along_axis(distances, order, 1))


def _in_parts(places: Rows) -> Iterator[Rows]:
    return iter(np.array_split(places, len(places) // 1024 + 1))


def _centres(sample: Vectors, cells: int) -> Vectors:
    if cells == 1:
        return sample[:1]
    from sklearn.cluster import k_means  # Slow to import, and only a large audit needs it.

    with warnings.catch_warnings(action="ignore"):  # That some centres are alike does no harm.
        centres, *_ = k_means(sample, cells, init="random", n_init=1, max_iter=10, random_state=0)
    return np.asarray(centres / (np.linalg.norm(centres, axis=1, keepdims=True) + 1e-12))

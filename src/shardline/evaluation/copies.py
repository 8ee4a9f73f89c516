"""Crops and mirror images: the features propose neighbours, and the pixels decide."""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardline.base import machine
from shardline.datasets import stored_images
from shardline.evaluation.embeddings import Embeddings, chunks
from shardline.imaging import likeness
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows

_CELL_IMAGES = 2000
_CELLS_SEARCHED = 4
_SAMPLE_PER_CELL = 40

_NEIGHBOURS, _PROPOSED = 8, 2
_STANDS_OUT = 0.7
"""Of the last neighbour's distance. Images that all look alike, as on a conveyor, are no copies."""
_PAIRS_AT_ONCE = 4096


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


def across_splits(embeddings: Embeddings) -> dict[int, int]:
    """The row of each held-out copy, and that of its original."""
    rows = embeddings.rows
    found = find(embeddings, rows("test"), embeddings, rows("train", "validation"))
    return found | find(embeddings, rows("validation"), embeddings, rows("train"))


def find(asking: Embeddings, queries: Rows, known: Embeddings, references: Rows) -> dict[int, int]:
    """For each query that is a copy of a reference, the rows of both."""
    queries = queries[
        asking.images.numbers("phash")[queries] != likeness.NO_HASH
    ]  # Too small to tell.
    if not len(queries) or len(references) < _NEIGHBOURS:
        return {}
    rows, distances = nearest(asking, queries, known, references, _NEIGHBOURS)
    at, rank = np.nonzero(distances[:, :_PROPOSED] < _STANDS_OUT * distances[:, -1:])
    proposed = zip(queries[at].tolist(), rows[at, rank].tolist(), strict=True)
    found: dict[int, int] = {}
    for pairs in machine.batched(proposed, _PAIRS_AT_ONCE):
        ours, theirs = map(_pictures, (asking, known), zip(*pairs, strict=True))
        pictures = [(ours[query], theirs[reference]) for query, reference in pairs]
        verdicts = machine.in_chunks(
            lambda two: likeness.is_copy(*two), pictures, machine.cores(), 8
        )
        found |= reversed([pair for pair, is_it in zip(pairs, verdicts, strict=True) if is_it])
    return found


def by_id(found: dict[int, int], asking: Embeddings, known: Embeddings) -> dict[str, str]:
    """What `find` gave, with ids in place of rows."""
    sides = ((asking, list(found)), (known, list(found.values())))
    ids = (side.images.only("id").take(np.array(at, np.int64)).values("id") for side, at in sides)
    return dict(zip(*ids, strict=True))


def _pictures(embeddings: Embeddings, rows: Iterable[int]) -> dict[int, likeness.Grey]:
    wanted = np.array(sorted(set(rows)))
    images = embeddings.images.take(wanted)
    row_of = dict(zip(images.values("id"), wanted.tolist(), strict=True))
    files = stored_images.read(embeddings.dataset, images)
    return {row_of[id]: likeness.grey(encoded) for id, encoded in files}

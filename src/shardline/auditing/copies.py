"""Crops and mirror images: the features propose pairs, and the pixels decide."""

from collections.abc import Iterable

import numpy as np

from shardline import machine
from shardline.auditing import neighbours
from shardline.auditing.embeddings import Embeddings
from shardline.datasets import stored_images
from shardline.imaging import overlap, phash
from shardline.sources.columnar import Rows

_NEIGHBOURS, _PROPOSED = 8, 2
_STANDS_OUT = 0.7
"""Of the last neighbour's distance. Images that all look alike, as on a conveyor, are no copies."""
_PAIRS_AT_ONCE = 4096


def across_splits(embeddings: Embeddings) -> dict[int, int]:
    """The row of each held-out copy, and that of its original."""
    rows = embeddings.rows
    found = find(embeddings, rows("test"), embeddings, rows("train", "validation"))
    return found | find(embeddings, rows("validation"), embeddings, rows("train"))


def find(asking: Embeddings, queries: Rows, known: Embeddings, references: Rows) -> dict[int, int]:
    """For each query that is a copy of a reference, the rows of both."""
    queries = queries[asking.images.numbers("phash")[queries] != phash.NONE]  # Too small to tell.
    if not len(queries) or len(references) < _NEIGHBOURS:
        return {}
    rows, distances = neighbours.nearest(asking, queries, known, references, _NEIGHBOURS)
    at, rank = np.nonzero(distances[:, :_PROPOSED] < _STANDS_OUT * distances[:, -1:])
    proposed = zip(queries[at].tolist(), rows[at, rank].tolist(), strict=True)
    found: dict[int, int] = {}
    for pairs in machine.batched(proposed, _PAIRS_AT_ONCE):
        ours, theirs = map(_pictures, (asking, known), zip(*pairs, strict=True))
        pictures = [(ours[query], theirs[reference]) for query, reference in pairs]
        verdicts = machine.in_chunks(
            lambda two: overlap.is_copy(*two), pictures, machine.cores(), 8
        )
        found |= reversed([pair for pair, is_it in zip(pairs, verdicts, strict=True) if is_it])
    return found


def by_id(found: dict[int, int], asking: Embeddings, known: Embeddings) -> dict[str, str]:
    """What `find` gave, with ids in place of rows."""
    sides = ((asking, list(found)), (known, list(found.values())))
    ids = (side.images.only("id").take(np.array(at, np.int64)).values("id") for side, at in sides)
    return dict(zip(*ids, strict=True))


def _pictures(embeddings: Embeddings, rows: Iterable[int]) -> dict[int, overlap.Grey]:
    wanted = np.array(sorted(set(rows)))
    images = embeddings.images.take(wanted)
    row_of = dict(zip(images.values("id"), wanted.tolist(), strict=True))
    files = stored_images.read(embeddings.dataset, images)
    return {row_of[id]: overlap.grey(encoded) for id, encoded in files}

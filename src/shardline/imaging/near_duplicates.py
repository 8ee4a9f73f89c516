"""Finds re-encoded and resized copies by perceptual hash, without comparing all pairs."""

import itertools

import numpy as np
import numpy.typing as npt

from shardline.imaging import phash

MAX_DISTANCE = 4
"""Of 64 bits."""

# Hashes that differ in at most four bits agree on at least two of six blocks.
_BLOCKS = [sum(1 << bit for bit in range(start, 64, 6)) for start in range(MAX_DISTANCE + 2)]
_CANDIDATES = 32
"""Looked at per image and pair of blocks, which bounds the time on any data."""
_CROWD = 4
"""An image that matches more than this many is taken for one of a kind that all look alike, such
as parts on a conveyor, and not for a copy."""


def find(queries: npt.ArrayLike, references: npt.ArrayLike) -> dict[int, int]:
    """For each query that is a copy of a reference, the positions of both."""
    asked, known = (np.array(hashes, np.int64).view(np.uint64) for hashes in (queries, references))
    pairs = np.empty(0, np.int64)
    for first, second in itertools.combinations(_BLOCKS, 2):
        mask = np.uint64(first | second)
        order = np.argsort(known & mask)
        keys = known[order] & mask
        start, end = (np.searchsorted(keys, asked & mask, side) for side in ("left", "right"))
        found, active = [pairs], np.flatnonzero(asked != phash.NONE)
        for step in range(_CANDIDATES):
            active = active[start[active] + step < end[active]]
            if not active.size:
                break
            candidates = order[start[active] + step]
            close = np.bitwise_count(asked[active] ^ known[candidates]) <= MAX_DISTANCE
            found.append(active[close] * len(known) + candidates[close])
        pairs = np.unique(np.concatenate(found))
    query, reference = np.divmod(pairs, max(1, len(known)))
    distinct = np.bincount(query)[query] <= _CROWD
    return dict(zip(query[distinct].tolist(), reference[distinct].tolist(), strict=True))

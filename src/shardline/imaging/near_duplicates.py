"""Finds re-encoded and resized copies by perceptual hash, without comparing all pairs."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardline.imaging import phash
from shardline.sources.columnar import Rows

MAX_DISTANCE = 4
"""Of 64 bits."""

# Hashes that differ in at most four bits agree on at least two of six blocks.
_BLOCKS = [sum(1 << bit for bit in range(start, 64, 6)) for start in range(MAX_DISTANCE + 2)]
MOST_COPIES = 32
"""An image that matches so many is taken for one of a kind that all look alike, such as parts on a
conveyor, and not for a copy. That also bounds the time on any data."""
_MOST_PICTURES = 4
"""The same, where the hashes alone decide, and a picture's known copies count as one."""


def pairs(
    queries: npt.ArrayLike, references: npt.ArrayLike, distance: int = MAX_DISTANCE
) -> tuple[Rows, Rows]:
    """The positions of queries and references that match. Past `MAX_DISTANCE` it misses some."""
    asked, known = (np.array(hashes, np.int64).view(np.uint64) for hashes in (queries, references))
    is_open, codes = asked != phash.NONE, np.empty(0, np.int64)
    for first, second in itertools.combinations(_BLOCKS, 2):
        if not is_open.any() or not len(known):
            break
        mask = np.uint64(first | second)
        order = np.argsort(known & mask, stable=True)
        keys = known[order] & mask
        start, end = (np.searchsorted(keys, asked & mask, side) for side in ("left", "right"))
        found, active = [codes], np.flatnonzero(is_open)
        for step in range(MOST_COPIES):
            active = active[start[active] + step < end[active]]
            if not active.size:
                break
            candidates = order[start[active] + step]
            close = np.bitwise_count(asked[active] ^ known[candidates]) <= distance
            found.append(active[close] * len(known) + candidates[close])
        codes = np.unique(np.concatenate(found))
        is_open &= np.bincount(codes // len(known), minlength=len(asked)) < MOST_COPIES
        codes = codes[is_open[codes // len(known)]]
    return np.divmod(codes, max(1, len(known)))


def find(
    queries: npt.ArrayLike, references: npt.ArrayLike, pictures: Sequence[str] = ()
) -> dict[int, int]:
    """For each query that is a copy of a reference, the positions of both.

    `pictures` has a name for each reference, the same for those that are known to be copies.
    """
    matches = collections.defaultdict(list)
    for query, reference in zip(
        *(side.tolist() for side in pairs(queries, references)), strict=True
    ):
        matches[query].append(reference)
    return {
        query: found[-1]
        for query, found in matches.items()
        if len({pictures[at] if pictures else at for at in found}) <= _MOST_PICTURES
    }

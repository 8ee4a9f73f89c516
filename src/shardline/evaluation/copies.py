"""Finds near-duplicates, such as crops and mirror images.

A nearest-neighbour search on the embeddings proposes pairs, and a pixel comparison confirms them.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardline.base import machine
from shardline.base.errors import DamagedError
from shardline.datasets import stored_images
from shardline.evaluation.embeddings import Embeddings
from shardline.evaluation.neighbours import EXACT_UP_TO, Neighbours
from shardline.imaging import likeness
from shardline.records import keys, store
from shardline.records.datasets import SPLITS
from shardline.table.columnar import Mask, Rows

_NEIGHBOURS, _PROPOSED = 8, 2
_STANDS_OUT = 0.7
"""A neighbour is proposed if its distance is below this share of the last neighbour's.

So images that all look alike, as on a conveyor belt, are not taken for near-duplicates.
"""
_PAIRS_AT_ONCE = 4096
_VERDICTS, _SEARCH = "cache/copies.parquet", "cache/search.parquet"
_RANKS = ("nearest", "next")
_NONE, _GONE = -1, -2
"""Placeholders for a proposed row: there is none, or its image is no longer where it was."""

Pair = tuple[int, int]
"""The rows of a query and of a reference."""


class _Verdict(NamedTuple):
    pair: str
    """A hash of both images' ids and of the preprocessing that they are stored with."""
    is_copy: int


def across_splits(embeddings: Embeddings) -> dict[int, int]:
    """Maps the row of each test or validation near-duplicate to its original's in another split.

    The results of pixel comparisons are cached in the root, so no pair is compared twice.
    """
    if not (pairs := proposed_across_splits(embeddings)):
        return {}
    root, pixels = embeddings.dataset.root, keys.of_pixels(embeddings.dataset.preprocessing)
    sides = (_ids(embeddings, rows) for rows in zip(*pairs, strict=True))
    names = {pair: keys.digest(pixels, *ids) for pair, *ids in zip(pairs, *sides, strict=True)}
    known: dict[str, int] = {}
    with contextlib.suppress(DamagedError):  # Only a cache.
        known = dict(store.read_rows(root, _VERDICTS, _Verdict))
    if new := [pair for pair in pairs if names[pair] not in known]:
        verdicts = zip(new, _are_copies(embeddings, embeddings, new), strict=True)
        known |= {names[pair]: int(is_copy) for pair, is_copy in verdicts}
        kept = (_Verdict(name, known[name]) for name in names.values())
        store.write_table(root, _VERDICTS, store.table_of_rows(_Verdict, kept))
    return dict(pair for pair in reversed(pairs) if known[names[pair]])


def proposed_across_splits(embeddings: Embeddings) -> list[Pair]:
    """Returns the pairs across splits whose pixels are worth comparing.

    For a large dataset it reuses the last search, and searches again only near changed images.
    """
    among, images = Neighbours(embeddings, is_kept=True), embeddings.images
    proposals, is_due = np.full((len(images), _PROPOSED), _NONE), np.ones(len(images), bool)
    if is_large := len(images) > EXACT_UP_TO:
        with contextlib.suppress(DamagedError):  # Only a cache.
            proposals, is_due = _from_last_search(embeddings, among)
    for split, others in (("test", ("train", "validation")), ("validation", ("train",))):
        queries = np.flatnonzero(is_due & images.where("split", split))
        proposals[queries] = _proposals(embeddings, queries, among, embeddings.rows(*others))
    if is_large and is_due.any():
        columns = {"image": _identities(embeddings), **dict(zip(_RANKS, proposals.T, strict=True))}
        store.write_table(embeddings.dataset.root, _SEARCH, pa.table(columns))
    return _pairs(np.arange(len(images)), proposals)


def _identities(embeddings: Embeddings) -> Rows:
    """Returns a cache key for each image, which changes with its split and with the backbone."""
    halves = embeddings.images.digests("id").view(np.int64).reshape(-1, 2)
    splits = embeddings.images.coded("split").numbered(SPLITS)
    return np.asarray(
        halves[:, 0] ^ halves[:, 1] ^ splits ^ int(keys.digest(embeddings.key)[1:], 16)
    )


def _from_last_search(embeddings: Embeddings, among: Neighbours) -> tuple[Rows, Mask]:
    """Returns the last search's proposals, and a mask of the images that need a new search."""
    last = store.read_table(embeddings.dataset.root, _SEARCH, ("image", *_RANKS))
    count, theirs = len(embeddings.images), np.stack([last[rank] for rank in _RANKS], 1)
    _, now, then = np.intersect1d(_identities(embeddings), last["image"], return_indices=True)
    row_now = np.full(len(last), _GONE)
    row_now[then] = now
    proposals = np.full((count, _PROPOSED), _NONE)
    proposals[now] = np.where(theirs[then] == _NONE, _NONE, row_now[theirs[then]])
    is_new = ~np.isin(np.arange(count), now)
    new, held_out = np.flatnonzero(is_new), embeddings.rows("test", "validation")
    is_due = is_new | (proposals == _GONE).any(1)
    if len(new) >= len(held_out):
        is_due[held_out] = True
    elif len(new):
        is_due[among.nearest(embeddings, new, held_out, _NEIGHBOURS).rows] = True
    return proposals, is_due


def find(asking: Embeddings, queries: Rows, known: Embeddings, references: Rows) -> dict[int, int]:
    """Maps each query row that is a near-duplicate of a reference to that reference's row.

    `queries` are rows of `asking`, and `references` are rows of `known`.
    """
    pairs = _pairs(queries, _proposals(asking, queries, Neighbours(known), references))
    verdicts = list(zip(pairs, _are_copies(asking, known, pairs), strict=True))
    return dict(pair for pair, is_copy in reversed(verdicts) if is_copy)


def _proposals(asking: Embeddings, queries: Rows, among: Neighbours, references: Rows) -> Rows:
    """Returns for each query the rows of the references that are unusually close, or `_NONE`."""
    proposals = np.full((len(queries), _PROPOSED), _NONE)
    is_large_enough = asking.images.numbers("phash")[queries] != likeness.NO_HASH
    if is_large_enough.any() and len(references) >= _NEIGHBOURS:
        rows, distances = among.nearest(asking, queries[is_large_enough], references, _NEIGHBOURS)
        stands_out = distances[:, :_PROPOSED] < _STANDS_OUT * distances[:, -1:]
        proposals[is_large_enough] = np.where(stands_out, rows[:, :_PROPOSED], _NONE)
    return proposals


def _pairs(queries: Rows, proposals: Rows) -> list[Pair]:
    at, rank = np.nonzero(proposals >= 0)
    return list(zip(queries[at].tolist(), proposals[at, rank].tolist(), strict=True))


def _are_copies(asking: Embeddings, known: Embeddings, pairs: list[Pair]) -> Iterator[bool]:
    for some in machine.batched(pairs, _PAIRS_AT_ONCE):
        ours, theirs = map(_pictures, (asking, known), zip(*some, strict=True))
        pictures = [(ours[query], theirs[reference]) for query, reference in some]
        yield from machine.in_chunks(
            lambda two: likeness.is_copy(*two), pictures, machine.cores(), 8
        )


def by_id(found: dict[int, int], asking: Embeddings, known: Embeddings) -> dict[str, str]:
    """Converts a result of `find` from rows to image ids."""
    return dict(zip(_ids(asking, found), _ids(known, found.values()), strict=True))


def _ids(embeddings: Embeddings, rows: Iterable[int]) -> list[str]:
    return embeddings.images.only("id").take(np.array(list(rows), np.int64)).values("id")


def _pictures(embeddings: Embeddings, rows: Iterable[int]) -> dict[int, likeness.Grey]:
    wanted = np.array(sorted(set(rows)))
    images = embeddings.images.take(wanted)
    row_of = dict(zip(images.values("id"), wanted.tolist(), strict=True))
    files = stored_images.read(embeddings.dataset, images)
    return {row_of[id]: likeness.grey(encoded) for id, encoded in files}

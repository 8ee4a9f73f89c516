"""Reads files of records in parallel, and puts them in the order that training needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from shardline import machine

_FILES_AT_ONCE = 16
_SHUFFLE_BYTES = 512 << 20

as_written: Callable[[Callable[..., Any]], Any] = tf.autograph.experimental.do_not_convert
"""For a function that is a graph already. Rewriting the feed's would cost a process two seconds."""


class FileRange(NamedTuple):
    """A run of records in one file."""

    path: str
    skip: int
    take: int


def share_of_host(pieces: list[FileRange], host: int, hosts: int) -> list[FileRange]:
    """One host's records. Shares are disjoint and equal to within one, however few the files."""
    total = sum(piece.take for piece in pieces)
    low, high = total * host // hosts, total * (host + 1) // hosts
    own, start = [], 0
    for piece in pieces:
        first, last = max(low, start), min(high, start + piece.take)
        if first < last:
            own.append(FileRange(piece.path, piece.skip + first - start, last - first))
        start += piece.take
    return own


@dataclass
class Stream:
    """The elements of some files, before anything random has been done to them."""

    pieces: list[FileRange]
    open_file: Callable[[Any], tf.data.Dataset]
    prepare: Callable[[tf.data.Dataset], tf.data.Dataset]
    """From records to elements: the work that a cache saves."""
    element_bytes: float
    cache: str | None
    """None for no cache, the empty string for memory, otherwise a file name."""

    def __post_init__(self) -> None:
        self.count = sum(piece.take for piece in self.pieces)
        self._cached = None if self.cache is None else self._read().cache(self.cache)

    def records(self, shuffled: bool = False, seed: Any = None) -> tf.data.Dataset:
        """The raw records, from several files at once."""
        files = tf.data.Dataset.from_tensor_slices(
            (
                tf.constant([piece.path for piece in self.pieces], tf.string),
                tf.constant([piece.skip for piece in self.pieces], tf.int64),
                tf.constant([piece.take for piece in self.pieces], tf.int64),
            )
        )
        width = max(1, min(len(self.pieces), _FILES_AT_ONCE))
        if shuffled:
            files = files.shuffle(max(1, len(self.pieces)), seed)
        return files.interleave(
            as_written(lambda path, skip, take: self.open_file(path).skip(skip).take(take)),
            cycle_length=width,
            block_length=16,
            num_parallel_calls=width,
            deterministic=True,
        )

    def _read(self, shuffled: bool = False, seed: Any = None) -> tf.data.Dataset:
        records = self.records(shuffled, seed)
        # A file with fewer records than promised is an error, never a short epoch.
        return self.prepare(records).apply(tf.data.experimental.assert_cardinality(self.count))

    def in_order(self) -> tf.data.Dataset:
        """Each element once, always in the same order."""
        return self._read() if self._cached is None else self._cached

    def shuffled(self, seed: Any) -> tf.data.Dataset:
        """Each element once, shuffled as well as memory allows."""
        if self.cache == "":  # The buffer then holds only references to the cache's tensors.
            return self.in_order().shuffle(max(1, self.count), seed)
        budget = min(_SHUFFLE_BYTES, machine.memory_bytes() // 16)
        size = max(2, min(self.count, math.ceil(budget / self.element_bytes)))
        elements = self._read(True, seed) if self._cached is None else self._cached
        return elements.shuffle(size, seed)


def with_draws(elements: tf.data.Dataset, seed: Any, fresh: bool = False) -> tf.data.Dataset:
    """Pairs each element with 32 random bits, so that augmenting in parallel stays repeatable."""
    draws = tf.data.Dataset.random(seed, rerandomize_each_iteration=fresh)
    return tf.data.Dataset.zip(elements, draws)

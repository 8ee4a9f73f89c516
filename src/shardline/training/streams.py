"""Reads files of records with tf.data, caches what fits, and batches it for training."""

import atexit
import contextlib
import io
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shardline import storage
from shardline.base import machine
from shardline.storage import tfrecord
from shardline.tasks.answers import PADDING

ELEMENT_OVERHEAD = 600
"""Bytes that tf.data spends on each cached element besides its content."""

_RESERVED_BYTES = 1 << 30
"""The bytes of memory that are reserved for TensorFlow itself and the model."""
_CACHE_SHARE = 0.4
"""The share of the remaining memory for all caches. Activations and buffers need room too."""

Opener = Callable[[Any], tf.data.Dataset]
"""Opens a file, whose path is a tensor, as a dataset of its records."""
Stage = Callable[[tf.data.Dataset], tf.data.Dataset]

_FILES_AT_ONCE = 16
_SHUFFLE_BYTES = 512 << 20

as_written: Callable[[Callable[..., Any]], Any] = tf.autograph.experimental.do_not_convert
"""Turns AutoGraph off for a function. Converting the pipeline's would cost a process 2 seconds."""


@dataclass(frozen=True)
class CacheSizes:
    """The bytes that one host would cache over all splits, as pixels or as encoded images."""

    pixels: float
    encoded: float
    remote: bool


def cache_budget() -> float:
    """Returns the bytes of memory that all caches together may take."""
    return _CACHE_SHARE * max(0, machine.memory_bytes() - _RESERVED_BYTES)


def cache_choices(sizes: CacheSizes, memory: float, free_disk: float) -> list[str]:
    """Returns the cache modes that fit, starting with the one that saves the most work."""
    fits = {
        "pixels": sizes.pixels <= memory,
        "bytes": sizes.encoded <= memory,
        "disk": sizes.remote and sizes.encoded <= 0.8 * free_disk,
        "none": True,
    }
    return [mode for mode in fits if fits[mode]]


def fitting_caches(sizes: CacheSizes) -> list[str]:
    """Returns the cache modes that fit this machine's memory and disk."""
    return cache_choices(sizes, cache_budget(), shutil.disk_usage(tempfile.gettempdir()).free)


def resolve_cache(mode: str, sizes: CacheSizes) -> str:
    """Returns the cache mode that a value of `train.cache` stands for."""
    return fitting_caches(sizes)[0] if mode == "auto" else mode


def cache_location(mode: str) -> str | None:
    """Returns the argument for `Dataset.cache`, or None for no cache."""
    if mode != "disk":
        return None if mode == "none" else ""
    folder = tempfile.mkdtemp(prefix="shardline-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return f"{folder}/records"


def _request_bytes() -> int:
    """Returns the size of a read from a bucket. It is large, as each costs tens of milliseconds."""
    return min(8 << 20, machine.memory_bytes() // 512)


def tfrecord_opener(root: str, record_bytes: float) -> Opener:
    """Returns an opener for the shards in this root, whose records have about this size."""
    if not storage.suits_tensorflow(root):
        return _storage_opener(record_bytes)
    buffer = _request_bytes() if storage.is_remote(root) else None
    return lambda path: tf.data.TFRecordDataset(path, buffer_size=buffer)


def _storage_opener(record_bytes: float) -> Opener:
    """Returns an opener that reads in Python, and prefetches one request's worth of records."""
    records_per_request = max(1, int(_request_bytes() / record_bytes))

    def batches(path: bytes) -> Iterator[Any]:
        file = io.BufferedReader(_RangedFile(path.decode()), _request_bytes())
        # Damage ends the file early, which the stream reports as missing records.
        with contextlib.suppress(tfrecord.DamagedRecord):
            for batch in machine.batched(tfrecord.payloads(file), records_per_request):
                yield np.array(batch, object)

    def open_file(path: Any) -> tf.data.Dataset:
        spec = tf.TensorSpec([None], tf.string)
        read = tf.data.Dataset.from_generator(batches, args=[path], output_signature=spec)
        return read.prefetch(1).unbatch()

    return open_file


class _RangedFile(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._offset, self._has_ended = path, 0, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b"" if self._has_ended else storage.read(self._path, self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset, self._has_ended = self._offset + len(data), len(data) < len(buffer)
        return len(data)


class FileRange(NamedTuple):
    """A range of consecutive records in one file."""

    path: str
    skip: int
    take: int


def share_of_host(pieces: list[FileRange], host: int, hosts: int) -> list[FileRange]:
    """Returns one host's records. Shares are disjoint and equal to within one record.

    That holds even with fewer files than hosts.
    """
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
    """The parsed and perhaps cached elements of some files, before any augmentation."""

    pieces: list[FileRange]
    open_file: Opener
    parse: Stage
    """Parses one file's records, in the thread that reads them."""
    prepare: Stage
    """Turns parsed records into elements. This is the rest of the work that a cache saves."""
    element_bytes: float
    cache: str | None
    """None for no cache, the empty string for memory, otherwise a file name."""
    is_whole: bool = True
    """Whether every record becomes an element, so that Keras's `fit` can be told their number."""
    parts: int = 1
    """The number of streams that share the memory for buffers."""

    @property
    def count(self) -> int:
        """The number of records."""
        return sum(piece.take for piece in self.pieces)

    @cached_property
    def _cached(self) -> tf.data.Dataset | None:
        with tf.init_scope():  # A cache that was made within a traced epoch would end with it.
            return None if self.cache is None else self._read().cache(self.cache)

    def split(self, parts: int) -> list["Stream"]:
        """Returns streams of equal, consecutive shares of the records, each with its own cache."""
        shares = [share_of_host(self.pieces, part, parts) for part in range(parts)]
        return (
            [self]
            if parts == 1
            else [
                replace(
                    self, pieces=share, cache=self.cache and f"{self.cache}-{part}", parts=parts
                )
                for part, share in enumerate(shares)
            ]
        )

    def records(
        self, parse: Stage = lambda raw: raw, shuffled: bool = False, seed: Any = None
    ) -> tf.data.Dataset:
        """Returns the records, interleaved from several files at once."""

        @as_written
        def read_piece(path: Any, skip: Any, take: Any) -> tf.data.Dataset:
            # A file with fewer records than promised is an error, never a short epoch.
            complete = tf.data.experimental.assert_cardinality(take)
            return parse(self.open_file(path).skip(skip).take(take).apply(complete))

        files = tf.data.Dataset.from_tensor_slices(
            (
                tf.constant([piece.path for piece in self.pieces], tf.string),
                tf.constant([piece.skip for piece in self.pieces], tf.int64),
                tf.constant([piece.take for piece in self.pieces], tf.int64),
            )
        )
        width = max(1, min(len(self.pieces), _FILES_AT_ONCE // self.parts))
        if shuffled:
            files = files.shuffle(max(1, len(self.pieces)), seed)
        return files.interleave(
            read_piece,
            cycle_length=width,
            block_length=16,
            num_parallel_calls=width,
            deterministic=True,
        )

    def _read(self, shuffled: bool = False, seed: Any = None) -> tf.data.Dataset:
        elements = self.prepare(self.records(self.parse, shuffled, seed))
        counted = tf.data.experimental.assert_cardinality(self.count)
        return elements.apply(counted) if self.is_whole else elements

    def in_order(self) -> tf.data.Dataset:
        """Returns each element once, always in the same order."""
        return self._read() if self._cached is None else self._cached

    def shuffled(self, seed: Any) -> tf.data.Dataset:
        """Returns each element once, shuffled as well as memory allows."""
        if self.cache == "":  # The buffer then holds only references to the cache's tensors.
            return self.in_order().shuffle(max(1, self.count), seed)
        budget = min(_SHUFFLE_BYTES, machine.memory_bytes() // 16) // self.parts
        size = max(2, min(self.count, math.ceil(budget / self.element_bytes)))
        elements = self._read(True, seed) if self._cached is None else self._cached
        return elements.shuffle(size, seed)


def with_draws(elements: tf.data.Dataset, seed: Any, fresh: bool = False) -> tf.data.Dataset:
    """Pairs each element with 32 random bits, so that augmenting in parallel stays repeatable."""
    draws = tf.data.Dataset.random(seed, rerandomize_each_iteration=fresh)
    return tf.data.Dataset.zip(elements, draws)


class Order(NamedTuple):
    """What decides the images of each training step, besides the records."""

    seed: int
    lanes: range
    """The numbers of this host's lanes. A lane is a share of the records, shuffled by itself."""
    each: int
    """The number of images that each lane gives to a step."""
    steps: int
    """The number of steps in an epoch."""


@dataclass(frozen=True)
class Feed:
    """An input pipeline: a stream, and the functions that turn its elements into examples."""

    stream: Stream
    plain: Callable[..., Any] | None
    """Turns an element into an example. None if elements are examples already."""
    augmented: Callable[[Any, Any], Any] | None
    """Turns an element and its random bits into an example. None for no augmentation."""
    example_bytes: int
    parallelism: int = 1

    def _map(
        self, elements: tf.data.Dataset, function: Callable[..., Any] | None
    ) -> tf.data.Dataset:
        if function is None:
            return elements
        return elements.map(as_written(function), self.parallelism, deterministic=True)

    def _shuffled(self, stream: Stream, seed: Any, fresh: bool = False) -> tf.data.Dataset:
        elements = stream.shuffled(seed)
        return with_draws(elements, seed, fresh) if self.augmented else elements

    def _finish(self, batches: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        machine.keep_freed_memory(largest_mb=32)
        options = tf.data.Options()
        # The stream is this host's share already.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        options.autotune.enabled = False  # Nothing is left to tune, and it times every element.
        budget = min(256 << 20, machine.memory_bytes() // 32)
        ahead = max(2, min(32, budget // (batch_size * self.example_bytes)))
        return batches.prefetch(ahead).with_options(options)

    def in_order(self, batch_size: int) -> tf.data.Dataset:
        """Returns batches with every example once. The last batch may be short."""
        examples = self._map(self.stream.in_order(), self.plain)
        return self._finish(examples.batch(batch_size), batch_size)

    def padded(self, batch_size: int, batches: int) -> tf.data.Dataset:
        """Returns all examples, padded with blanks to `batches` full batches, repeated for ever."""
        examples = self._map(self.stream.in_order(), self.plain)
        inputs, targets = examples.element_spec
        blank = tf.data.Dataset.from_tensors(
            (tf.zeros(inputs.shape, inputs.dtype), tf.fill(targets.shape, PADDING))
        )
        filled = examples.concatenate(blank.repeat(batches * batch_size - self.stream.count))
        return self._finish(filled.batch(batch_size, drop_remainder=True).repeat(), batch_size)

    def one_epoch(self, batch_size: int, batches: int, seed: int | None) -> tf.data.Dataset:
        """Returns `batches` full batches, in a new order and with new crops on each pass."""
        elements = self._shuffled(self.stream, seed, fresh=True)
        if batches < self.stream.count // batch_size:  # Another host has a batch fewer.
            elements = elements.take(batches * batch_size)
        examples = self._map(elements, self.augmented or self.plain)
        return self._finish(examples.batch(batch_size, drop_remainder=True), batch_size)

    def epochs(self, order: Order, batch_size: int, first_step: int = 0) -> tf.data.Dataset:
        """Returns endless epochs from a step on. A step's images may be cut into several batches.

        Those depend only on the order and the step's number, so a resumed run sees the same images
        as an uninterrupted one.
        """
        first_epoch, done = divmod(first_step, order.steps)

        def lane(number: int, stream: Stream) -> tf.data.Dataset:
            @as_written
            def shuffled(epoch: Any) -> tf.data.Dataset:
                seed = (number << 48) + order.seed * 1_000_003 + epoch + 1
                return self._shuffled(stream, seed).take(order.steps * order.each)

            return tf.data.Dataset.counter(first_epoch).flat_map(shuffled).skip(done * order.each)

        elements, *others = lanes = list(
            map(lane, order.lanes, self.stream.split(len(order.lanes)))
        )
        if others:
            turns = tf.data.Dataset.from_tensor_slices(np.arange(len(lanes)).repeat(order.each))
            elements = tf.data.Dataset.choose_from_datasets(lanes, turns.repeat())
        examples = self._map(elements, self.augmented or self.plain)
        return self._finish(examples.batch(batch_size, drop_remainder=True), batch_size)

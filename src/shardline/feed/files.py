"""Opens a file of records for tf.data: by TensorFlow where it can, and else through `storage`."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from shardline import machine, storage
from shardline.storage import tfrecord

Opener = Callable[[Any], tf.data.Dataset]
"""From a path, as a tensor, to the file's records."""


def _request_bytes() -> int:
    """A request to a bucket costs tens of milliseconds, so each should bring a good deal."""
    return min(8 << 20, machine.memory_bytes() // 512)


def of_tfrecords(root: str, record_bytes: float) -> Opener:
    """For shards in this root, whose records have about this size."""
    if storage.is_remote(root) and not storage.is_on_google(root):
        return _through_storage(record_bytes)
    buffer = _request_bytes() if storage.is_remote(root) else None
    return lambda path: tf.data.TFRecordDataset(path, buffer_size=buffer)


def _through_storage(record_bytes: float) -> Opener:
    """Python hands over a request's worth at a time, while the next request is under way."""
    together = max(1, int(_request_bytes() / record_bytes))

    def batches(path: bytes) -> Iterator[Any]:
        file = io.BufferedReader(_RangedFile(path.decode()), _request_bytes())
        # Damage ends the file early, which the stream reports as missing records.
        with contextlib.suppress(tfrecord.DamagedRecord):
            for batch in machine.batched(tfrecord.payloads(file), together):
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

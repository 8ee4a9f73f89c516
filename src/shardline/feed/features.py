"""The feed of a frozen backbone's features: files of fixed-size rows, one per image."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from shardline.feed import caching, files, stream
from shardline.feed.batches import Feed
from shardline.feed.stream import FileRange, Stream


def encode(features: npt.NDArray[Any], labels: npt.NDArray[Any]) -> bytes:
    """Each row is the target and then the features, all as little-endian float32."""
    return np.column_stack((labels, features)).astype("<f4").tobytes()


def feed(
    pieces: list[FileRange], width: int, target_shape: tuple[int, ...], host: int, hosts: int
) -> Feed:
    """One host's share of these files."""
    first = math.prod(target_shape)
    size = 4 * (first + width)

    @stream.as_written
    def parse(rows: Any) -> tuple[Any, Any]:
        values = tf.reshape(tf.io.decode_raw(rows, tf.float32), (-1, first + width))
        targets = tf.reshape(values[:, :first], (-1, *target_shape))
        return values[:, first:], tf.cast(targets, tf.int32)

    own = stream.share_of_host(pieces, host, hosts)
    element_bytes = size + caching.ELEMENT_OVERHEAD
    fits = element_bytes * sum(piece.take for piece in own) <= caching.budget() / 2
    source = Stream(
        own,
        files.of_rows(pieces[0].path if pieces else "", size),
        lambda rows: rows.batch(256).map(parse).unbatch(),
        element_bytes,
        "" if fits else None,
    )
    return Feed(source, None, None, size)

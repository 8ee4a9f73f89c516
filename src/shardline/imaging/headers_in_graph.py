"""Finds things in the headers of JPEG and PNG files, as TensorFlow operations.

Bytes past the end count as missing or as zero, so junk cannot raise.
"""

from typing import Any

import tensorflow as tf


def piece(data: Any, start: Any, size: Any) -> Any:
    """At most so many bytes."""
    length = tf.cast(tf.strings.length(data), tf.int64)
    start, size = (tf.clip_by_value(tf.cast(n, tf.int64), 0, length) for n in (start, size))
    return tf.strings.substr(data, start, size)


def number(data: Any, start: Any, size: int, little_endian: Any = False) -> Any:
    """An unsigned integer."""
    length = tf.cast(tf.strings.length(data), tf.int64)
    start = tf.clip_by_value(tf.cast(start, tf.int64), 0, length)
    padded = tf.strings.substr(data, start, tf.constant(size, tf.int64)) + b"\0" * size
    digits = tf.cast(tf.io.decode_raw(padded, tf.uint8)[:size], tf.int64)
    weights = tf.constant([256**power for power in range(size)], tf.int64)
    return tf.reduce_sum(digits * tf.where(little_endian, weights, weights[::-1]))


def first(start: int, go_on: Any, advance: Any) -> Any:
    """The first place from `start` at which `go_on` is false."""
    (place,) = tf.while_loop(go_on, lambda at: (advance(at),), (tf.constant(start, tf.int64),))
    return place


def jpeg_segment(data: Any, is_wanted: Any) -> Any:
    """Where the first such segment of the header starts, or else where the header ends."""

    def go_on(at: Any) -> Any:
        marker = number(data, at, 2)
        return (marker // 256 == 0xFF) & (marker != 0xFFDA) & ~is_wanted(at)

    def following(at: Any) -> Any:
        head = number(data, at, 4)
        return at + tf.where(head // 65536 == 0xFFFF, tf.constant(1, tf.int64), 2 + head % 65536)

    return first(2, go_on, following)


def png_chunk(data: Any, name: bytes) -> Any:
    """Where the content of the first chunk with this name starts, or 0."""
    at = first(
        8,
        lambda at: tf.reduce_all(piece(data, at + 4, 4) != [name, b""]),
        lambda at: at + 12 + number(data, at, 4),
    )
    return tf.where(piece(data, at + 4, 4) == name, at + 8, 0)

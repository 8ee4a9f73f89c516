"""EXIF orientation as TensorFlow operations, because TensorFlow's decoders ignore it."""

from typing import Any

import tensorflow as tf


def number(data: Any, start: Any, size: int, little_endian: Any = False) -> Any:
    """An unsigned integer. Bytes past the end count as zero, so junk cannot raise."""
    start = tf.clip_by_value(
        tf.cast(start, tf.int64), 0, tf.cast(tf.strings.length(data), tf.int64)
    )
    piece = tf.strings.substr(data, start, tf.constant(size, tf.int64)) + b"\0" * size
    digits = tf.cast(tf.io.decode_raw(piece, tf.uint8)[:size], tf.int64)
    weights = tf.constant([256**power for power in range(size)], tf.int64)
    return tf.reduce_sum(digits * tf.where(little_endian, weights, weights[::-1]))


def _first(start: int, go_on: Any, advance: Any) -> Any:
    (place,) = tf.while_loop(go_on, lambda at: (advance(at),), (tf.constant(start, tf.int64),))
    return place


def _jpeg_segment(data: Any, is_wanted: Any) -> Any:
    """Where the first such segment of the header starts, or else where the header ends."""

    def following(at: Any) -> Any:
        is_filler = number(data, at, 2) == 0xFFFF
        return at + tf.where(is_filler, tf.constant(1, tf.int64), 2 + number(data, at + 2, 2))

    return _first(
        2,
        lambda at: (number(data, at, 1) == 0xFF) & (number(data, at, 2) != 0xFFDA) & ~is_wanted(at),
        following,
    )


def is_progressive(jpeg: Any) -> Any:
    """Whether a JPEG file's frame is of the progressive kind."""

    def is_its_frame(at: Any) -> Any:
        return number(jpeg, at, 2) == 0xFFC2

    return is_its_frame(_jpeg_segment(jpeg, is_its_frame))


def _in_jpeg(data: Any) -> Any:
    """Where the EXIF block starts, or 0."""

    def is_exif(at: Any) -> Any:
        return (number(data, at, 2) == 0xFFE1) & (
            number(data, at + 4, 4) == int.from_bytes(b"Exif")
        )

    at = _jpeg_segment(data, is_exif)
    return tf.where(is_exif(at), at + 10, 0)


def _in_png(data: Any) -> Any:
    exif = int.from_bytes(b"eXIf")
    at = _first(
        8,
        lambda at: (number(data, at + 4, 4) != exif) & (number(data, at + 4, 4) != 0),
        lambda at: at + 12 + number(data, at, 4),
    )
    return tf.where(number(data, at + 4, 4) == exif, at + 8, 0)


def _orientation(data: Any, tiff: Any) -> Any:
    little = number(data, tiff, 1) == ord("I")
    directory = tiff + number(data, tiff + 4, 4, little)
    count = number(data, directory, 2, little)

    def field(entry: Any, offset: int) -> Any:
        return number(data, directory + 2 + 12 * entry + offset, 2, little)

    entry = _first(0, lambda entry: (entry < count) & (field(entry, 0) != 0x0112), lambda e: e + 1)
    return tf.where(entry < count, field(entry, 8), 1)


def orientation_of(encoded: Any) -> Any:
    """What the EXIF block of a JPEG or PNG file says. Only 2 to 8 mean a turn."""
    kind, nothing = number(encoded, 0, 2), tf.constant(0, tf.int64)
    tiff = tf.case(
        [(kind == 0xFFD8, lambda: _in_jpeg(encoded)), (kind == 0x8950, lambda: _in_png(encoded))],
        lambda: nothing,
    )
    return tf.cond(tiff > 0, lambda: _orientation(encoded, tiff), lambda: nothing)


def upright(pixels: Any, orientation: Any) -> Any:
    """Turns and mirrors the pixels."""

    def when(orientations: list[int], change: Any, pixels: Any) -> Any:
        applies = tf.reduce_any(orientation == tf.constant(orientations, tf.int64))
        return tf.cond(applies, lambda: change(pixels), lambda: pixels)

    pixels = when([5, 6, 7, 8], lambda x: tf.transpose(x, (1, 0, 2)), pixels)
    pixels = when([2, 3, 6, 7], lambda x: tf.reverse(x, [1]), pixels)
    return when([3, 4, 7, 8], lambda x: tf.reverse(x, [0]), pixels)

"""EXIF orientation as TensorFlow operations, because TensorFlow's decoders ignore it."""

from typing import Any

import tensorflow as tf

from shardline.imaging.headers_in_graph import first, jpeg_segment, number, piece, png_chunk


def _in_jpeg(data: Any) -> Any:
    """Where the EXIF block starts, or 0."""

    def is_exif(at: Any) -> Any:
        return (piece(data, at, 2) == b"\xff\xe1") & (piece(data, at + 4, 4) == b"Exif")

    at = jpeg_segment(data, is_exif)
    return tf.where(is_exif(at), at + 10, 0)


def _orientation(data: Any, tiff: Any) -> Any:
    little = number(data, tiff, 1) == ord("I")
    directory = tiff + number(data, tiff + 4, 4, little)
    count = number(data, directory, 2, little)

    def field(entry: Any, offset: int) -> Any:
        return number(data, directory + 2 + 12 * entry + offset, 2, little)

    entry = first(0, lambda entry: (entry < count) & (field(entry, 0) != 0x0112), lambda e: e + 1)
    return tf.where(entry < count, field(entry, 8), 1)


def orientation_of(encoded: Any) -> Any:
    """What the EXIF block of a JPEG or PNG file says. Only 2 to 8 mean a turn."""
    kind, nothing = number(encoded, 0, 2), tf.constant(0, tf.int64)
    tiff = tf.case(
        [
            (kind == 0xFFD8, lambda: _in_jpeg(encoded)),
            (kind == 0x8950, lambda: png_chunk(encoded, b"eXIf")),
        ],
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

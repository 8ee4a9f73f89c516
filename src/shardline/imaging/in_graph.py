"""What sharding and the feed do to an image, as TensorFlow operations inside the SavedModel."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from shardline.imaging import (
    colour_in_graph,
    crops,
    exif_in_graph,
    headers_in_graph,
)
from shardline.records.datasets import FULL_DEPTH, Preprocessing
from shardline.records.models import Framing


@functools.lru_cache(maxsize=8)
def traced(preprocessing: Preprocessing, framing: Framing) -> Any:
    """`prepare` as a function of one file. Tracing takes seconds, so a process does it once."""
    return tf.function(
        lambda encoded: prepare(encoded, preprocessing, framing),
        [tf.TensorSpec((), tf.string)],
        autograph=False,  # It is written as a graph already.
    )


def prepare(encoded: Any, preprocessing: Preprocessing, framing: Framing) -> Any:
    """From the bytes of a JPEG, PNG, GIF or BMP file to the model's uint8 input.

    It is shrunk as for a shard, but not compressed again. A shard's own image passes unchanged.
    """
    kinds = {
        b"\xff\xd8": lambda: _jpeg(encoded, preprocessing),
        b"\x89P": lambda: _png(encoded, preprocessing),
        b"BM": lambda: _whole(_bmp(encoded)),
    }
    start = tf.strings.substr(encoded + b"  ", 0, 2)
    pixels, original, profile = tf.case(
        [(start == signature, decode) for signature, decode in kinds.items()],
        lambda: _whole(tf.io.decode_image(encoded, 3, expand_animations=False)),
    )
    pixels = tf.ensure_shape(pixels, (None, None, 3))
    sides = tf.cast(original, tf.float64)
    scale = tf.minimum(preprocessing.short_side / tf.reduce_min(sides), 1)
    size = tf.cast(tf.round(sides * scale), tf.int32)

    def resized() -> Any:
        return tf.saturate_cast(tf.image.resize(pixels, size, antialias=True) + 0.5, tf.uint8)

    shrunk = tf.cond(tf.reduce_all(tf.shape(pixels)[:2] == size), lambda: pixels, resized)
    shrunk = colour_in_graph.to_srgb(shrunk, profile)
    turned = exif_in_graph.upright(shrunk, exif_in_graph.orientation_of(encoded))
    return crops.framed(tf.ensure_shape(turned, (None, None, 3)), framing)


class _Decoded(NamedTuple):
    pixels: Any
    original_size: Any
    profile: Any


def _whole(pixels: Any, profile: Any = b"") -> _Decoded:
    return _Decoded(pixels, tf.shape(pixels)[:2], tf.convert_to_tensor(profile))


def _jpeg(encoded: Any, preprocessing: Preprocessing) -> _Decoded:
    """Decodes at a half, a quarter or an eighth of the size where that leaves enough pixels."""
    shape = tf.io.extract_jpeg_shape(encoded)
    spare = tf.reduce_min(shape[:2]) // preprocessing.short_side
    pixels = tf.switch_case(
        tf.reduce_sum(tf.cast(spare >= [2, 4, 8], tf.int32)),
        [lambda ratio=ratio: crops.decode(encoded, ratio) for ratio in (1, 2, 4, 8)],
    )
    profile = tf.where(shape[2] == 3, colour_in_graph.in_jpeg(encoded), b"")
    return _Decoded(pixels, shape[:2], profile)


def _png(encoded: Any, preprocessing: Preprocessing) -> _Decoded:
    def shallow() -> Any:
        return tf.io.decode_png(encoded, channels=4)

    def deep() -> Any:
        values = tf.cast(tf.io.decode_png(encoded, channels=4, dtype=tf.uint16), tf.float32)
        scales = [255 / (2**bits - 1) for bits in (depth, depth, depth, FULL_DEPTH)]
        return tf.cast(tf.round(tf.minimum(values * scales, 255)), tf.uint8)

    depth = preprocessing.bit_depth or FULL_DEPTH
    if depth == FULL_DEPTH:
        pixels = shallow()
    else:
        pixels = tf.cond(headers_in_graph.number(encoded, 24, 1) == 16, deep, shallow)

    def composited() -> Any:
        values = tf.cast(pixels, tf.float32)
        alpha = values[..., 3:] / 255
        return tf.cast(
            values[..., :3] * alpha + preprocessing.background * (1 - alpha) + 0.5, tf.uint8
        )

    opaque = tf.cond(tf.reduce_min(pixels[..., 3]) == 255, lambda: pixels[..., :3], composited)
    is_grey = headers_in_graph.number(encoded, 25, 1) == 0
    return _whole(opaque, tf.where(is_grey, b"", colour_in_graph.in_png(encoded)))


def _bmp(encoded: Any) -> Any:
    """TensorFlow takes the indices of an 8-bit file for grey levels, so we apply its palette."""
    pixels = tf.io.decode_bmp(encoded, channels=3)

    def from_palette() -> Any:
        start = 14 + tf.cast(headers_in_graph.number(encoded, 14, 4, True), tf.int32)
        table = tf.io.decode_raw(tf.strings.substr(encoded, start, 1024) + b"\0" * 1024, tf.uint8)
        colours = tf.reverse(tf.reshape(table[:1024], (256, 4))[:, :3], [1])
        return tf.gather(colours, tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(headers_in_graph.number(encoded, 28, 2, True) == 8, from_palette, lambda: pixels)

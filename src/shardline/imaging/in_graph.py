"""What sharding and the feed do to an image, as TensorFlow operations inside the SavedModel."""

from typing import Any

import tensorflow as tf

from shardline.imaging import crops, exif_in_graph
from shardline.records.datasets import Preprocessing


def prepare(encoded: Any, preprocessing: Preprocessing) -> Any:
    """From the bytes of a JPEG, PNG, GIF or BMP file to the model's uint8 input."""
    kinds = {
        b"\xff\xd8": lambda: _jpeg(encoded, preprocessing),
        b"\x89P": lambda: _shrink(_png(encoded, preprocessing.background), preprocessing),
        b"BM": lambda: _shrink(_bmp(encoded), preprocessing),
    }
    start = tf.strings.substr(encoded + b"  ", 0, 2)
    pixels = tf.case(
        [(start == signature, decode) for signature, decode in kinds.items()],
        lambda: _shrink(tf.io.decode_image(encoded, 3, expand_animations=False), preprocessing),
    )
    return crops.crop(exif_in_graph.upright(pixels, encoded), preprocessing.image_size)


def _jpeg(encoded: Any, preprocessing: Preprocessing) -> Any:
    """Decodes at a half, a quarter or an eighth of the size where that leaves enough pixels."""
    shape = tf.io.extract_jpeg_shape(encoded)[:2]
    spare = tf.reduce_min(shape) // preprocessing.short_side
    pixels = tf.switch_case(
        tf.reduce_sum(tf.cast(spare >= [2, 4, 8], tf.int32)),
        [lambda ratio=ratio: crops.decode(encoded, ratio) for ratio in (1, 2, 4, 8)],
    )
    return _shrink(pixels, preprocessing, shape)


def _png(encoded: Any, background: int) -> Any:
    pixels = tf.io.decode_png(encoded, channels=4)

    def composited() -> Any:
        values = tf.cast(pixels, tf.float32)
        alpha = values[..., 3:] / 255
        return tf.cast(values[..., :3] * alpha + background * (1 - alpha) + 0.5, tf.uint8)

    return tf.cond(tf.reduce_min(pixels[..., 3]) == 255, lambda: pixels[..., :3], composited)


def _bmp(encoded: Any) -> Any:
    """TensorFlow takes the indices of an 8-bit file for grey levels, so we apply its palette."""
    pixels = tf.io.decode_bmp(encoded, channels=3)

    def from_palette() -> Any:
        start = 14 + tf.cast(exif_in_graph.number(encoded, 14, 4, True), tf.int32)
        table = tf.io.decode_raw(tf.strings.substr(encoded, start, 1024) + b"\0" * 1024, tf.uint8)
        colours = tf.reshape(table[:1024], (256, 4))[:, 2::-1]
        return tf.gather(colours, tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(exif_in_graph.number(encoded, 28, 2, True) == 8, from_palette, lambda: pixels)


def _shrink(pixels: Any, preprocessing: Preprocessing, original: Any = None) -> Any:
    pixels = tf.ensure_shape(pixels, (None, None, 3))
    sides = tf.cast(tf.shape(pixels)[:2] if original is None else original, tf.float64)
    scale = preprocessing.short_side / tf.reduce_min(sides)

    def shrunk() -> Any:
        size = tf.cast(tf.round(sides * scale), tf.int32)
        return tf.cast(tf.image.resize(pixels, size, antialias=True) + 0.5, tf.uint8)

    return tf.cond(scale < 1, shrunk, lambda: pixels)

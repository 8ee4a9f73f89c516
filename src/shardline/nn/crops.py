"""Crops or resizes a stored image to a model's square input, in training and serving alike."""

from typing import Any

import tensorflow as tf

from shardline.records.models import ResizeMode

# TensorFlow's default DCT method is no faster on current processors, and is off by about 2 levels.
_JPEG = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}


def window(height: Any, width: Any, size: int, draw: Any = None) -> tuple[Any, Any, Any]:
    """Returns the top, left and side of a crop: centred, or placed by the random bits `draw`."""
    short = tf.minimum(height, width)
    side = tf.minimum(short, size)
    if draw is None:
        return (height - side) // 2, (width - side) // 2, side
    # The lowest bit is for `flip`. With little room to move, the crop shrinks by up to an eighth.
    bits = tf.cast(draw // 2, tf.int32)
    side -= tf.where(tf.maximum(height, width) - side < side // 16, bits % (side // 8 + 1), 0)
    rows, columns = height - side + 1, width - side + 1
    place = bits // 128
    return place % rows, place // rows % columns, side


def cut(pixels: Any, top: Any, left: Any, side: Any) -> Any:
    """Returns the square of an image at this position."""
    return tf.slice(pixels, [top, left, 0], [side, side, 3])


def _resize(pixels: Any, sides: Any) -> Any:
    # Resizing floats measured a third faster than resizing bytes, the cast included.
    return tf.cast(tf.image.resize(tf.cast(pixels, tf.float32), sides) + 0.5, tf.uint8)


def fit(square: Any, side: Any, size: int) -> Any:
    """Enlarges a crop of an image that was smaller than the model's input."""
    fitted = tf.cond(side == size, lambda: square, lambda: _resize(square, (size, size)))
    return tf.ensure_shape(fitted, (size, size, 3))


def crop(pixels: Any, size: int, draw: Any = None) -> Any:
    """Returns a square crop of this size: centred, or placed by the random bits `draw`."""
    shape = tf.shape(pixels)
    top, left, side = window(shape[0], shape[1], size, draw)
    return fit(cut(pixels, top, left, side), side, size)


def squeeze(pixels: Any, size: int, draw: Any = None, is_sharp: bool = False) -> Any:
    """Resizes the whole image to a square, ignoring its aspect ratio.

    The random bits `draw` first trim up to a sixteenth of each side. Twice that would cut off a
    small defect at the edge in one augmented view of ten.
    """
    if draw is not None:
        sides, bits = tf.shape(pixels)[:2], tf.cast(draw // 2, tf.int32)
        trimmed = sides * (bits // [1, 128] % 128) // (16 * 127)
        start = trimmed * (bits // [1 << 14, 1 << 21] % 128) // 127
        pixels = tf.slice(pixels, tf.pad(start, [(0, 1)]), tf.concat([sides - trimmed, [3]], 0))
    method = "bicubic" if is_sharp else "bilinear"
    resized = tf.image.resize(tf.cast(pixels, tf.float32), (size, size), method, antialias=True)
    return tf.ensure_shape(tf.saturate_cast(resized + 0.5, tf.uint8), (size, size, 3))


def model_input(pixels: Any, resize_mode: ResizeMode, draw: Any = None) -> Any:
    """Returns the model's input for a resize mode. Random bits `draw` jitter it for training."""
    if resize_mode.view == "centre":
        return crop(pixels, resize_mode.side, draw)
    return squeeze(pixels, resize_mode.side, draw, bool(resize_mode.is_sharp))


def at_least(pixels: Any, size: int) -> Any:
    """Enlarges an image until its short side is at least `size`.

    Its crops then need no enlarging, which saves work if the result is cached.
    """
    sides = tf.shape(pixels)[:2]
    short = tf.reduce_min(sides)
    return tf.cond(short < size, lambda: _resize(pixels, sides * size // short), lambda: pixels)


def decode(encoded: Any, ratio: int = 1) -> Any:
    """Decodes a stored image as RGB. A JPEG is decoded at `1 / ratio` of its size."""
    return tf.io.decode_jpeg(encoded, ratio=ratio, **_JPEG)  # This op also reads PNG.


def decode_and_crop(encoded: Any, height: Any, width: Any, size: int, draw: Any = None) -> Any:
    """Decodes only the part of a JPEG that the crop needs."""
    top, left, side = window(height, width, size, draw)
    square = tf.cond(
        tf.strings.substr(encoded, 0, 1) == b"\xff",
        lambda: tf.io.decode_and_crop_jpeg(encoded, [top, left, side, side], **_JPEG),
        lambda: cut(decode(encoded), top, left, side),
    )
    return fit(square, side, size)


def flip(image: Any, draw: Any) -> Any:
    """Mirrors the image if the lowest random bit is set."""
    return tf.cond(draw % 2 == 1, lambda: tf.reverse(image, [1]), lambda: image)

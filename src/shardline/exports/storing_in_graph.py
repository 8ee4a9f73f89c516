"""Reproduces in TensorFlow operations how sharding resizes and JPEG-compresses an image.

Both steps round as OpenCV and libjpeg do. TensorFlow's own filter and encoder leave other
artefacts, which change the label of one photo in fifty.
"""

import functools
import io
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, JpegImagePlugin

from shardline.imaging import decoding

_ONE = 2048
"""OpenCV's bilinear weights have eleven bits."""

# The decoder's 8-point DCT matrix, times 2**13. Rows are symmetric, so half of each is listed.
_HALF_ROWS = [
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
]
_DCT = np.array([[*row, *((-1) ** n * np.flip(row))] for n, row in enumerate(_HALF_ROWS)], float)
_FAST_SCALES = np.array([1, *(np.sqrt(2) * np.cos(np.arange(1, 8) * np.pi / 16))])
"""The factor by which the fast DCT leaves each frequency too large."""
# The colour conversions between RGB and YCbCr, times 2**16.
_TO_YCC = np.array([(19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329)], float)
_TO_YCC_OFFSET = np.array([32768, (128 << 16) + 32767, (128 << 16) + 32767], float)
_FROM_CHROMA = np.array([(0, 91881), (-22554, -46802), (116130, 0)], float)


def resize(pixels: Any, size: Any) -> Any:
    """Shrinks uint8 pixels to `size`, which is a height and a width."""
    ratio = tf.cast(tf.shape(pixels)[1] / size[1], tf.float64)

    def by_area() -> Any:
        return tf.saturate_cast(tf.image.resize(pixels, size, "area") + 0.5, tf.uint8)

    def by_sampling() -> Any:
        weight = tf.maximum(decoding.blur_weight(ratio), 0)
        return _bilinear(_blur(pixels, weight), size)

    return tf.cond(ratio > decoding.AREA_ABOVE, by_area, by_sampling)


def _blur(pixels: Any, weight: Any) -> Any:
    side, middle = tf.cast(weight, tf.float32), tf.cast(1 - 2 * weight, tf.float32)
    x = tf.pad(tf.cast(pixels, tf.float32), [(1, 1), (1, 1), (0, 0)], "REFLECT")
    x = middle * x[:, 1:-1] + side * (x[:, :-2] + x[:, 2:])
    return tf.cast(tf.round(middle * x[1:-1] + side * (x[:-2] + x[2:])), tf.int32)


def _bilinear(values: Any, size: Any) -> Any:
    def neighbours(values: Any, axis: int) -> list[tuple[Any, Any]]:
        length = tf.shape(values)[axis]
        centres = tf.range(size[axis], dtype=tf.float64) + 0.5
        places = tf.cast(centres * (length / size[axis]) - 0.5, tf.float32)
        before = tf.floor(places)
        shares = (1 - (places - before), places - before)
        return [
            (
                tf.gather(
                    values,
                    tf.clip_by_value(tf.cast(before, tf.int32) + step, 0, length - 1),
                    axis=axis,
                ),
                tf.reshape(
                    tf.cast(tf.round(share * _ONE), tf.int32), (-1, 1) if axis else (-1, 1, 1)
                ),
            )
            for step, share in enumerate(shares)
        ]

    across = sum(near * weight for near, weight in neighbours(values, 1)) // 16
    down = sum(near * weight // 65_536 for near, weight in neighbours(across, 0))
    return tf.cast((down + 2) // 4, tf.uint8)


def through_jpeg(pixels: Any) -> Any:
    """Returns uint8 RGB pixels as they would be after JPEG encoding and decoding.

    It uses 4:2:0 subsampling and the shards' quality. Float64 keeps the integer arithmetic exact.
    """
    height, width = tf.unstack(tf.shape(pixels)[:2])
    ycc = tf.floor((tf.cast(pixels, tf.float64) @ _TO_YCC.T + _TO_YCC_OFFSET) / 65_536)
    for_luma, for_chroma = _quantisers()
    luma = _quantise_blocks(_pad_to_multiples(ycc[..., :1], 8, 8), for_luma)[:height, :width]

    full = _pad_to_multiples(ycc[..., 1:], 2, 16)
    sums = full[::2, ::2] + full[::2, 1::2] + full[1::2, ::2] + full[1::2, 1::2]
    rounding = tf.cast(1 + tf.range(tf.shape(sums)[1]) % 2, tf.float64)[:, None]
    halved = _quantise_blocks(_pad_to_multiples(tf.floor((sums + rounding) / 4), 8, 8), for_chroma)
    chroma = _upsample(halved[: (height + 1) // 2, : (width + 1) // 2])[:height, :width]
    return tf.saturate_cast(luma + _round_shift((chroma - 128) @ _FROM_CHROMA.T, 16), tf.uint8)


@functools.cache
def _quantisers() -> list[Any]:
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=decoding.JPEG_QUALITY)
    tables = JpegImagePlugin.JpegImageFile(io.BytesIO(file.getvalue())).quantization
    return [np.array(tables[number], float).reshape(8, 8) for number in (0, 1)]


def _round_shift(values: Any, bits: int) -> Any:
    return tf.floor(values / 2**bits + 0.5)


def _pad_to_multiples(planes: Any, *multiples: int) -> Any:
    """Pads the height and width up to these multiples, by repeating the last row and column."""
    for axis, multiple in enumerate(multiples):
        length = tf.shape(planes)[axis]
        places = tf.minimum(tf.range(length + -length % multiple), length - 1)
        planes = tf.gather(planes, places, axis=axis)
    return planes


def _quantise_blocks(planes: Any, quantiser: Any) -> Any:
    shape = tf.shape(planes)
    tiled = tf.reshape(planes - 128, (shape[0] // 8, 8, shape[1] // 8, 8, shape[2]))
    blocks = tf.transpose(tiled, (0, 2, 4, 1, 3))
    transformed = _fast_dct(_fast_dct(blocks, axis=4), axis=3)
    steps = np.floor(
        quantiser * np.rint(2**14 * np.outer(_FAST_SCALES, _FAST_SCALES)) / 2**11 + 0.5
    )
    quantised = (
        tf.sign(transformed) * tf.floor((tf.abs(transformed) + steps // 2) / steps) * quantiser
    )
    blocks = _round_shift(_round_shift(tf.matmul(_DCT.T, quantised), 11) @ _DCT, 18)
    return tf.clip_by_value(tf.reshape(tf.transpose(blocks, (0, 3, 1, 4, 2)), shape) + 128, 0, 255)


def _fast_dct(blocks: Any, axis: int) -> Any:
    """Applies the fast DCT of Arai, Agui and Nakajima, with each product rounded down."""

    def times(values: Any, in_256ths: int) -> Any:
        return tf.floor(values * (in_256ths / 256))

    x = tf.unstack(blocks, 8, axis)
    sums, differences = [x[n] + x[7 - n] for n in range(4)], [x[n] - x[7 - n] for n in range(4)]
    outer, inner, outer_difference = sums[0] + sums[3], sums[1] + sums[2], sums[0] - sums[3]
    rotated = times(sums[1] - sums[2] + outer_difference, 181)
    high, middle, low = (differences[n] + differences[n + 1] for n in range(3))
    shared, centre = times(low - high, 98), times(middle, 181)
    of_low, of_high = times(low, 139) + shared, times(high, 334) + shared
    plus, minus = differences[0] + centre, differences[0] - centre
    even = (outer + inner, outer_difference + rotated, outer - inner, outer_difference - rotated)
    odd = (plus + of_high, minus - of_low, minus + of_low, plus - of_high)
    return tf.stack([value for pair in zip(even, odd, strict=True) for value in pair], axis)


def _upsample(planes: Any) -> Any:
    """Upsamples by 2, weighting the nearest sample by 3/4 and the next nearest by 1/4."""
    for axis in (0, 1):
        length = tf.shape(planes)[axis]
        new = tf.range(2 * length)
        farther = tf.clip_by_value(new // 2 + 2 * (new % 2) - 1, 0, length - 1)
        planes = 3 * tf.gather(planes, new // 2, axis=axis) + tf.gather(planes, farther, axis=axis)
    return tf.floor((planes + tf.cast(8 - new % 2, tf.float64)[:, None]) / 16)

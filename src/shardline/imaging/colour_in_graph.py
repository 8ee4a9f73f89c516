"""ICC profiles as TensorFlow operations, because TensorFlow's decoders ignore them.

It knows the kind that cameras, phones and screens write: three curves and a matrix. The arithmetic
is that of Little CMS, which `colour` uses, in 14 fractional bits.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from PIL import ImageCms

from shardline.imaging import headers_in_graph
from shardline.imaging.headers_in_graph import number

_ONE = 1 << 14
_TAGS = (b"rXYZ", b"gXYZ", b"bXYZ", b"rTRC", b"gTRC", b"bTRC", b"desc")
_MOST_TAGS, _MOST_DESCRIPTION_BYTES = 100, 512


def in_jpeg(data: Any) -> Any:
    """The profile of a JPEG file, if it is in one piece; otherwise the empty string."""
    start = b"ICC_PROFILE\0\1\1"

    def is_profile(at: Any) -> Any:
        return headers_in_graph.piece(data, at + 4, len(start)) == start

    at = headers_in_graph.jpeg_segment(data, is_profile)
    size = tf.where(is_profile(at), number(data, at + 2, 2) - 2 - len(start), 0)
    return headers_in_graph.piece(data, at + 4 + len(start), size)


def in_png(data: Any) -> Any:
    """The profile of a PNG file, or the empty string."""
    at = headers_in_graph.png_chunk(data, b"iCCP")
    chunk = headers_in_graph.piece(data, at, tf.where(at > 0, number(data, at - 8, 4), 0))
    values = tf.io.decode_raw(chunk + b"\0", tf.uint8)
    packed = headers_in_graph.piece(chunk, tf.argmin(values) + 2, tf.size(values))  # Past its name.
    is_zlib = (number(packed, 0, 1) % 16 == 8) & (number(packed, 0, 2) % 31 == 0)
    return tf.cond(is_zlib, lambda: tf.io.decode_compressed(packed, "ZLIB"), lambda: b"")


def to_srgb(pixels: Any, profile: Any) -> Any:
    """With no profile that it knows, the pixels stay as they are."""
    data = tf.cast(tf.io.decode_raw(profile + b"\0", tf.uint8), tf.int64)
    entries = 132 + 12 * tf.range(tf.clip_by_value(_numbers(data, 128, 4), 1, _MOST_TAGS))
    is_tag = _numbers(data, entries, 4) == tf.constant(
        [[int.from_bytes(t)] for t in _TAGS], "int64"
    )
    starts, sizes = (
        tf.reduce_max(tf.where(is_tag, _numbers(data, entries + field, 4), 0), 1)
        for field in (4, 8)
    )
    applies = (
        (_numbers(data, 16, 4) == int.from_bytes(b"RGB "))
        & tf.reduce_all((starts[:6] > 0) & (starts + sizes < tf.size(data, tf.int64))[:6])
        & ~_says_srgb(data, starts[6], sizes[6])
    )
    return tf.cond(applies, lambda: _converted(pixels, data, starts), lambda: pixels)


def _numbers(data: Any, starts: Any, size: int) -> Any:
    """An unsigned big-endian integer from each start. Bytes past the end count as zero."""
    places = tf.cast(starts, tf.int64)[..., None] + np.arange(size)
    digits = tf.gather(data, tf.clip_by_value(places, 0, tf.size(data, tf.int64) - 1))
    return tf.reduce_sum(digits * 256 ** np.arange(size)[::-1], -1)


def _fractions(data: Any, starts: Any, count: int) -> Any:
    """So many signed numbers of 16 whole and 16 fractional bits, from each start."""
    raw = _numbers(data, starts[:, None] + 4 * np.arange(count), 4)
    return tf.cast(raw - raw // 2**31 * 2**32, tf.float64) / 65536


def _says_srgb(data: Any, start: Any, size: Any) -> Any:
    """In ASCII or in UTF-16, and in any case."""
    text = data[start : start + tf.minimum(size, _MOST_DESCRIPTION_BYTES)]
    letters = tf.bitwise.bitwise_or(tf.boolean_mask(text, text > 0), 32)
    letters = tf.pad(letters, [(0, 1)])
    words = _numbers(letters, tf.range(tf.size(letters)), 4)
    return tf.reduce_any(words == int.from_bytes(b"srgb"))


def _converted(pixels: Any, data: Any, starts: Any) -> Any:
    def fixed(values: Any) -> Any:
        return tf.cast(tf.floor(values * _ONE + 0.5), tf.int32)

    srgb = ImageCms.createProfile("sRGB")
    primaries = np.array(
        [c[0] for c in (srgb.red_colorant, srgb.green_colorant, srgb.blue_colorant) if c]
    )
    matrix = fixed(_fractions(data, starts[:3] + 8, 3) @ np.linalg.inv(primaries))
    curves = tf.reshape(fixed(_curves(data, starts[3:6])), [-1])
    linear = tf.gather(curves, tf.cast(pixels, tf.int32) + 256 * tf.range(3))
    mixed = (tf.tensordot(linear, matrix, 1) + _ONE // 2) // _ONE
    light = np.arange(_ONE + 1) / _ONE
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return tf.gather(np.rint(255 * encoded).astype(np.uint8), tf.clip_by_value(mixed, 0, _ONE))


def _curves(data: Any, starts: Any) -> Any:
    """For each channel, the light of each of the 256 levels."""
    levels, start = np.arange(256) / 255, starts[:, None]

    def entry(places: Any) -> Any:
        return tf.cast(_numbers(data, start + 12 + 2 * tf.cast(places, tf.int64), 2), tf.float64)

    count = tf.cast(_numbers(data, start + 8, 4), tf.float64)
    place = levels * (count - 1)
    below, rest = tf.floor(place), place % 1
    table = tf.round(entry(below) * (1 - rest) + entry(below + 1) * rest) / 65535
    listed = tf.where(count > 1, table, levels ** tf.where(count == 1, entry(0) / 256, 1))

    form = _numbers(data, start + 8, 2)
    gamma, a, b, c, d, e, f = tf.split(_fractions(data, starts + 12, 7), 7, axis=1)
    power = tf.maximum(tf.where(form == 0, levels, a * levels + b), 0) ** gamma
    power += tf.where(form == 2, c, tf.where(form == 4, e, 0))
    formula = tf.where((form > 2) & (levels < d), c * levels + tf.where(form == 4, f, 0), power)
    light = tf.where(_numbers(data, start, 4) == int.from_bytes(b"para"), formula, listed)
    return tf.clip_by_value(tf.where(tf.math.is_finite(light), light, 0), 0, 1)

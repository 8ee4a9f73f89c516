"""Turns an image file into a model's input, as TensorFlow operations inside the SavedModel.

TensorFlow's decoders ignore EXIF and ICC profiles, so those are read here. Bytes past the end of a
header count as missing or as zero, so malformed metadata cannot raise an error.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import ImageCms

from shardline.exports import storing_in_graph
from shardline.imaging import decoding
from shardline.nn import crops
from shardline.records.datasets import FULL_DEPTH, Preprocessing
from shardline.records.models import ResizeMode

_JPEG = b"\xff\xd8"
_ONE = 1 << 14
_TAGS = (b"rXYZ", b"gXYZ", b"bXYZ", b"rTRC", b"gTRC", b"bTRC", b"desc")
_MOST_TAGS, _MOST_DESCRIPTION_BYTES = 100, 512


@functools.lru_cache(maxsize=8)
def trace_prepare(preprocessing: Preprocessing, resize_mode: ResizeMode) -> Any:
    """Returns `prepare` as a `tf.function` of one file. It is cached, as tracing takes seconds."""
    return tf.function(
        lambda encoded: prepare(encoded, preprocessing, resize_mode),
        [tf.TensorSpec((), tf.string)],
        autograph=False,  # It uses only graph operations already.
    )


def prepare(encoded: Any, preprocessing: Preprocessing, resize_mode: ResizeMode) -> Any:
    """Decodes the bytes of a JPEG, PNG, GIF or BMP file into the model's uint8 input.

    The image is shrunk and compressed as for a shard, so the model sees the pixels that it was
    scored on. An image that comes from a shard passes unchanged.
    """
    kinds = {
        _JPEG: lambda: _jpeg(encoded, preprocessing),
        b"\x89P": lambda: _png(encoded, preprocessing),
        b"BM": lambda: _full_size(_bmp(encoded)),
    }
    start = tf.strings.substr(encoded + b"  ", 0, 2)
    pixels, original, profile, needs_encoding = tf.case(
        [(start == signature, decode) for signature, decode in kinds.items()],
        lambda: _full_size(tf.io.decode_image(encoded, 3, expand_animations=False)),
    )
    pixels = tf.ensure_shape(pixels, (None, None, 3))
    sides = tf.cast(original, tf.float64)
    scale = tf.minimum(preprocessing.short_side / tf.reduce_min(sides), 1)
    size = tf.cast(tf.round(sides * scale), tf.int32)
    has_its_size = tf.reduce_all(tf.shape(pixels)[:2] == size)
    shrunk = tf.cond(has_its_size, lambda: pixels, lambda: storing_in_graph.resize(pixels, size))
    shrunk, is_converted = _to_srgb(shrunk, profile)
    orientation = _orientation_in_file(encoded)
    upright = _apply_orientation(shrunk, orientation)

    is_changed = is_converted | ((orientation >= 2) & (orientation <= 8))
    is_lossy = tf.reduce_any(size != original) | needs_encoding | (is_changed & (start == _JPEG))
    suits_jpeg = (tf.reduce_min(size) > decoding.ALWAYS_PNG_UP_TO) & (
        tf.reduce_max(size) <= decoding.JPEG_MAX_SIDE
    )
    stored = tf.cond(
        is_lossy & suits_jpeg, lambda: storing_in_graph.through_jpeg(upright), lambda: upright
    )
    return crops.model_input(tf.ensure_shape(stored, (None, None, 3)), resize_mode)


class _Decoded(NamedTuple):
    pixels: Any
    original_size: Any
    profile: Any
    needs_encoding: Any
    """Whether the file is a JPEG that sharding would re-encode, even without resizing it."""


def _full_size(pixels: Any, profile: Any = b"") -> _Decoded:
    return _Decoded(pixels, tf.shape(pixels)[:2], tf.convert_to_tensor(profile), tf.constant(False))


def _jpeg(encoded: Any, preprocessing: Preprocessing) -> _Decoded:
    """Decodes at a half, a quarter or an eighth of the size where that leaves enough pixels."""
    shape = tf.io.extract_jpeg_shape(encoded)
    reduction = tf.reduce_min(shape[:2]) // preprocessing.short_side
    pixels = tf.switch_case(
        tf.reduce_sum(tf.cast(reduction >= [2, 4, 8], tf.int32)),
        [lambda ratio=ratio: crops.decode(encoded, ratio) for ratio in (1, 2, 4, 8)],
    )
    profile = tf.where(shape[2] == 3, _profile_in_jpeg(encoded), b"")
    most_bytes = tf.reduce_prod(tf.cast(shape, tf.int64)) + decoding.METADATA_BYTES
    is_bloated = tf.cast(tf.strings.length(encoded), tf.int64) >= most_bytes

    def is_progressive(at: Any) -> Any:
        return _read_bytes(encoded, at, 2) == b"\xff\xc2"

    is_unusual = (shape[2] == 4) | is_progressive(_jpeg_segment(encoded, is_progressive))
    return _Decoded(pixels, shape[:2], profile, is_bloated | is_unusual)


def _png(encoded: Any, preprocessing: Preprocessing) -> _Decoded:
    def eight_bit() -> Any:
        return tf.io.decode_png(encoded, channels=4)

    def sixteen_bit() -> Any:
        values = tf.cast(tf.io.decode_png(encoded, channels=4, dtype=tf.uint16), tf.float32)
        scales = [255 / (2**bits - 1) for bits in (depth, depth, depth, FULL_DEPTH)]
        return tf.cast(tf.round(tf.minimum(values * scales, 255)), tf.uint8)

    depth = preprocessing.bit_depth or FULL_DEPTH
    if depth == FULL_DEPTH:
        pixels = eight_bit()
    else:
        pixels = tf.cond(_read_uint(encoded, 24, 1) == 16, sixteen_bit, eight_bit)

    def composited() -> Any:
        values = tf.cast(pixels, tf.float32)
        alpha = values[..., 3:] / 255
        return tf.cast(
            values[..., :3] * alpha + preprocessing.background * (1 - alpha) + 0.5, tf.uint8
        )

    opaque = tf.cond(tf.reduce_min(pixels[..., 3]) == 255, lambda: pixels[..., :3], composited)
    is_grey = _read_uint(encoded, 25, 1) == 0
    return _full_size(opaque, tf.where(is_grey, b"", _profile_in_png(encoded)))


def _bmp(encoded: Any) -> Any:
    """Decodes a BMP file, and applies the palette of an 8-bit one, which TensorFlow ignores."""
    pixels = tf.io.decode_bmp(encoded, channels=3)

    def from_palette() -> Any:
        start = 14 + tf.cast(_read_uint(encoded, 14, 4, True), tf.int32)
        table = tf.io.decode_raw(tf.strings.substr(encoded, start, 1024) + b"\0" * 1024, tf.uint8)
        colours = tf.reverse(tf.reshape(table[:1024], (256, 4))[:, :3], [1])
        return tf.gather(colours, tf.cast(pixels[..., 0], tf.int32))

    return tf.cond(_read_uint(encoded, 28, 2, True) == 8, from_palette, lambda: pixels)


def _exif_in_jpeg(data: Any) -> Any:
    """Returns the offset of the EXIF block, or 0 if there is none."""

    def is_exif(at: Any) -> Any:
        return (_read_bytes(data, at, 2) == b"\xff\xe1") & (_read_bytes(data, at + 4, 4) == b"Exif")

    at = _jpeg_segment(data, is_exif)
    return tf.where(is_exif(at), at + 10, 0)


def _orientation(data: Any, tiff: Any) -> Any:
    little = _read_uint(data, tiff, 1) == ord("I")
    directory = tiff + _read_uint(data, tiff + 4, 4, little)
    count = _read_uint(data, directory, 2, little)

    def field(entry: Any, offset: int) -> Any:
        return _read_uint(data, directory + 2 + 12 * entry + offset, 2, little)

    entry = _scan(0, lambda entry: (entry < count) & (field(entry, 0) != 0x0112), lambda e: e + 1)
    return tf.where(entry < count, field(entry, 8), 1)


def _orientation_in_file(encoded: Any) -> Any:
    """Returns the EXIF orientation of a JPEG or PNG file. Only 2 to 8 need a rotation or flip."""
    kind, nothing = _read_uint(encoded, 0, 2), tf.constant(0, tf.int64)
    tiff = tf.case(
        [
            (kind == 0xFFD8, lambda: _exif_in_jpeg(encoded)),
            (kind == 0x8950, lambda: _png_chunk(encoded, b"eXIf")),
        ],
        lambda: nothing,
    )
    return tf.cond(tiff > 0, lambda: _orientation(encoded, tiff), lambda: nothing)


def _apply_orientation(pixels: Any, orientation: Any) -> Any:
    """Rotates and flips the pixels as the EXIF orientation says."""

    def when(orientations: list[int], change: Any, pixels: Any) -> Any:
        applies = tf.reduce_any(orientation == tf.constant(orientations, tf.int64))
        return tf.cond(applies, lambda: change(pixels), lambda: pixels)

    pixels = when([5, 6, 7, 8], lambda x: tf.transpose(x, (1, 0, 2)), pixels)
    pixels = when([2, 3, 6, 7], lambda x: tf.reverse(x, [1]), pixels)
    return when([3, 4, 7, 8], lambda x: tf.reverse(x, [0]), pixels)


def _read_bytes(data: Any, start: Any, size: Any) -> Any:
    """Returns up to `size` bytes from offset `start`."""
    length = tf.cast(tf.strings.length(data), tf.int64)
    start, size = (tf.clip_by_value(tf.cast(n, tf.int64), 0, length) for n in (start, size))
    return tf.strings.substr(data, start, size)


def _read_uint(data: Any, start: Any, size: int, little_endian: Any = False) -> Any:
    """Reads an unsigned integer of `size` bytes at offset `start`."""
    length = tf.cast(tf.strings.length(data), tf.int64)
    start = tf.clip_by_value(tf.cast(start, tf.int64), 0, length)
    padded = tf.strings.substr(data, start, tf.constant(size, tf.int64)) + b"\0" * size
    digits = tf.cast(tf.io.decode_raw(padded, tf.uint8)[:size], tf.int64)
    weights = tf.constant([256**power for power in range(size)], tf.int64)
    return tf.reduce_sum(digits * tf.where(little_endian, weights, weights[::-1]))


def _scan(start: int, go_on: Any, advance: Any) -> Any:
    """Advances from offset `start`, and returns the first offset at which `go_on` is false."""
    (place,) = tf.while_loop(go_on, lambda at: (advance(at),), (tf.constant(start, tf.int64),))
    return place


def _jpeg_segment(data: Any, is_wanted: Any) -> Any:
    """Returns the offset of the first wanted segment of the header, or else of the header's end."""

    def go_on(at: Any) -> Any:
        marker = _read_uint(data, at, 2)
        return (marker // 256 == 0xFF) & (marker != 0xFFDA) & ~is_wanted(at)

    def following(at: Any) -> Any:
        head = _read_uint(data, at, 4)
        return at + tf.where(head // 65536 == 0xFFFF, tf.constant(1, tf.int64), 2 + head % 65536)

    return _scan(2, go_on, following)


def _png_chunk(data: Any, name: bytes) -> Any:
    """Returns the offset of the content of the first chunk with this name, or 0."""
    at = _scan(
        8,
        lambda at: tf.reduce_all(_read_bytes(data, at + 4, 4) != [name, b""]),
        lambda at: at + 12 + _read_uint(data, at, 4),
    )
    return tf.where(_read_bytes(data, at + 4, 4) == name, at + 8, 0)


def _profile_in_jpeg(data: Any) -> Any:
    """Returns a JPEG file's ICC profile if it is in a single segment, or else the empty string."""
    start = b"ICC_PROFILE\0\1\1"

    def is_profile(at: Any) -> Any:
        return _read_bytes(data, at + 4, len(start)) == start

    at = _jpeg_segment(data, is_profile)
    size = tf.where(is_profile(at), _read_uint(data, at + 2, 2) - 2 - len(start), 0)
    return _read_bytes(data, at + 4 + len(start), size)


def _profile_in_png(data: Any) -> Any:
    """Returns a PNG file's ICC profile, or the empty string."""
    at = _png_chunk(data, b"iCCP")
    chunk = _read_bytes(data, at, tf.where(at > 0, _read_uint(data, at - 8, 4), 0))
    values = tf.io.decode_raw(chunk + b"\0", tf.uint8)
    packed = _read_bytes(chunk, tf.argmin(values) + 2, tf.size(values))  # Skip the profile's name.
    is_zlib = (_read_uint(packed, 0, 1) % 16 == 8) & (_read_uint(packed, 0, 2) % 31 == 0)
    return tf.cond(is_zlib, lambda: tf.io.decode_compressed(packed, "ZLIB"), lambda: b"")


def _to_srgb(pixels: Any, profile: Any) -> tuple[Any, Any]:
    """Returns the pixels in sRGB, and whether they were converted.

    With no ICC profile, or an unsupported one, the pixels are returned unchanged.
    """
    data = tf.cast(tf.io.decode_raw(profile + b"\0", tf.uint8), tf.int64)
    entries = 132 + 12 * tf.range(tf.clip_by_value(_read_uints(data, 128, 4), 1, _MOST_TAGS))
    is_tag = _read_uints(data, entries, 4) == tf.constant(
        [[int.from_bytes(t)] for t in _TAGS], "int64"
    )
    starts, sizes = (
        tf.reduce_max(tf.where(is_tag, _read_uints(data, entries + field, 4), 0), 1)
        for field in (4, 8)
    )
    applies = (
        (_read_uints(data, 16, 4) == int.from_bytes(b"RGB "))
        & tf.reduce_all((starts[:6] > 0) & (starts + sizes < tf.size(data, tf.int64))[:6])
        & ~_says_srgb(data, starts[6], sizes[6])
    )
    return tf.cond(applies, lambda: _apply_profile(pixels, data, starts), lambda: pixels), applies


def _read_uints(data: Any, starts: Any, size: int) -> Any:
    """Reads an unsigned big-endian integer at each start. Bytes past the end count as zero."""
    places = tf.cast(starts, tf.int64)[..., None] + np.arange(size)
    digits = tf.gather(data, tf.clip_by_value(places, 0, tf.size(data, tf.int64) - 1))
    return tf.reduce_sum(digits * 256 ** np.arange(size)[::-1], -1)


def _read_fixed_point(data: Any, starts: Any, count: int) -> Any:
    """Reads `count` signed 16.16 fixed-point numbers at each start."""
    raw = _read_uints(data, starts[:, None] + 4 * np.arange(count), 4)
    return tf.cast(raw - raw // 2**31 * 2**32, tf.float64) / 65536


def _says_srgb(data: Any, start: Any, size: Any) -> Any:
    """Returns whether a profile's description contains "sRGB", in ASCII or UTF-16 and any case."""
    text = data[start : start + tf.minimum(size, _MOST_DESCRIPTION_BYTES)]
    letters = tf.bitwise.bitwise_or(tf.boolean_mask(text, text > 0), 32)
    letters = tf.pad(letters, [(0, 1)])
    words = _read_uints(letters, tf.range(tf.size(letters)), 4)
    return tf.reduce_any(words == int.from_bytes(b"srgb"))


def _apply_profile(pixels: Any, data: Any, starts: Any) -> Any:
    def fixed(values: Any) -> Any:
        return tf.cast(tf.floor(values * _ONE + 0.5), tf.int32)

    srgb = ImageCms.createProfile("sRGB")
    primaries = np.array(
        [c[0] for c in (srgb.red_colorant, srgb.green_colorant, srgb.blue_colorant) if c]
    )
    matrix = fixed(_read_fixed_point(data, starts[:3] + 8, 3) @ np.linalg.inv(primaries))
    curves = tf.reshape(fixed(_tone_curves(data, starts[3:6])), [-1])
    linear = tf.gather(curves, tf.cast(pixels, tf.int32) + 256 * tf.range(3))
    mixed = (tf.tensordot(linear, matrix, 1) + _ONE // 2) // _ONE
    light = np.arange(_ONE + 1) / _ONE
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return tf.gather(np.rint(255 * encoded).astype(np.uint8), tf.clip_by_value(mixed, 0, _ONE))


def _tone_curves(data: Any, starts: Any) -> Any:
    """Returns the profile's tone curves: the linear light of each level, as 3 channels × 256."""
    levels, start = np.arange(256) / 255, starts[:, None]

    def entry(places: Any) -> Any:
        return tf.cast(_read_uints(data, start + 12 + 2 * tf.cast(places, tf.int64), 2), tf.float64)

    count = tf.cast(_read_uints(data, start + 8, 4), tf.float64)
    place = levels * (count - 1)
    below, rest = tf.floor(place), place % 1
    table = tf.round(entry(below) * (1 - rest) + entry(below + 1) * rest) / 65535
    listed = tf.where(count > 1, table, levels ** tf.where(count == 1, entry(0) / 256, 1))

    form = _read_uints(data, start + 8, 2)
    gamma, a, b, c, d, e, f = tf.split(_read_fixed_point(data, starts + 12, 7), 7, axis=1)
    power = tf.maximum(tf.where(form == 0, levels, a * levels + b), 0) ** gamma
    power += tf.where(form == 2, c, tf.where(form == 4, e, 0))
    formula = tf.where((form > 2) & (levels < d), c * levels + tf.where(form == 4, f, 0), power)
    light = tf.where(_read_uints(data, start, 4) == int.from_bytes(b"para"), formula, listed)
    return tf.clip_by_value(tf.where(tf.math.is_finite(light), light, 0), 0, 1)

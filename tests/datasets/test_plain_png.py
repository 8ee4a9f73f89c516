"""The short way through a small PNG file must give what the long way does."""

import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import PngImagePlugin

from shardline.imaging import decoding, plain_files
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from tests.helpers import encode, png_around

PREPROCESSING = Preprocessing.from_settings(Data(image_size=32))
UNSHRUNK = Preprocessing.from_settings(Data(image_size=64))
SIDES = st.integers(1, 60)


@given(SIDES, SIDES, st.sampled_from(["grey", "colour", "grey in colour"]), st.integers(0, 99))
def test_a_comment_in_the_file_changes_nothing(height, width, kind, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    pixels = {"grey": pixels[..., 0], "grey in colour": pixels[..., [0, 0, 0]]}.get(kind, pixels)
    (text := PngImagePlugin.PngInfo()).add_text("Comment", "This leaves it to Pillow.")
    plain, commented = encode(pixels), encode(pixels, pnginfo=text)
    assert np.array_equal(plain_files.png_pixels(plain, UNSHRUNK), pixels)
    assert plain_files.png_pixels(commented, UNSHRUNK) is None
    short, long = (decoding.prepare(file, PREPROCESSING) for file in (plain, commented))
    assert short._replace(encoded=b"", pixels=None) == long._replace(encoded=b"", pixels=None)
    assert short.phash == long.phash
    assert np.array_equal(*(tf.io.decode_image(way.encoded) for way in (short, long)))


GREY = np.random.default_rng(0).integers(4, size=(12, 12), dtype=np.uint8)
ROWS = np.pad(GREY, ((0, 0), (1, 0))).tobytes()
STREAM = zlib.compress(ROWS)


def with_stream(stream):
    return png_around(stream, *GREY.shape, colour_type=0)


def test_a_sound_file_keeps_its_bytes():
    assert decoding.prepare(with_stream(STREAM), PREPROCESSING).encoded == with_stream(STREAM)


@pytest.mark.parametrize(
    "stream",
    [
        STREAM + b"left over",
        STREAM[:-4],
        zlib.compress(ROWS + bytes(10**5)),
        STREAM[:2] + b"\0\0\0\xff\xff" * 10**4 + STREAM[2:],
    ],
    ids=["bytes after it", "no checksum", "too many rows", "padded"],
)
def test_an_odd_stream_never_reaches_a_shard(stream):
    stored = decoding.prepare(with_stream(stream), PREPROCESSING).encoded
    assert stored != with_stream(stream)
    assert np.array_equal(tf.io.decode_png(stored)[..., 0], GREY)


@pytest.mark.parametrize("size", [(0, 12), (12, 0)])
def test_a_side_of_no_pixels_is_refused(size):
    with pytest.raises(decoding.UnreadableImage):
        decoding.prepare(png_around(STREAM, *size, colour_type=0), PREPROCESSING)


def test_a_stream_with_a_wrong_checksum_is_refused():
    with pytest.raises(decoding.UnreadableImage):
        decoding.prepare(with_stream(STREAM[:-4] + bytes(4)), PREPROCESSING)


@pytest.mark.parametrize("at", [18, 30, 50, 120, -20])
def test_a_changed_byte_is_still_refused(at):
    data = bytearray(encode(np.random.default_rng(0).integers(256, size=(12, 12), dtype=np.uint8)))
    data[at] ^= 0x10
    with pytest.raises(decoding.UnreadableImage):
        decoding.prepare(bytes(data), PREPROCESSING)

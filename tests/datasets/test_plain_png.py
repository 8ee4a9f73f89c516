"""The short way through a small PNG file must give what the long way does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import PngImagePlugin

from shardline.imaging import decoding, plain_png
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from tests.helpers import encode

PREPROCESSING = Preprocessing.of(Data(image_size=32))
SIDES = st.integers(1, 60)


@given(SIDES, SIDES, st.sampled_from(["grey", "colour", "grey in colour"]), st.integers(0, 99))
def test_a_comment_in_the_file_changes_nothing(height, width, kind, seed):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    pixels = {"grey": pixels[..., 0], "grey in colour": pixels[..., [0, 0, 0]]}.get(kind, pixels)
    (text := PngImagePlugin.PngInfo()).add_text("Comment", "This leaves it to Pillow.")
    plain, commented = encode(pixels), encode(pixels, pnginfo=text)
    assert np.array_equal(plain_png.pixels(plain), pixels)
    assert plain_png.pixels(commented) is None
    assert decoding.prepare(plain, PREPROCESSING) == decoding.prepare(commented, PREPROCESSING)


@pytest.mark.parametrize("at", [18, 30, 50, 120, -20])
def test_a_changed_byte_is_still_refused(at):
    data = bytearray(encode(np.random.default_rng(0).integers(256, size=(12, 12), dtype=np.uint8)))
    data[at] ^= 0x10
    with pytest.raises(decoding.UnreadableImage):
        decoding.prepare(bytes(data), PREPROCESSING)

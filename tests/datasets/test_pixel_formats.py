"""16-bit files with fewer bits in use, further bands, and images that show nothing."""

import struct

import cv2
import numpy as np
import pytest

from shardline import InputError
from shardline.datasets import dataset as datasets
from shardline.imaging import decoding
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from tests import helpers
from tests.helpers import decode, picture, put

SMALL = (16, 16)


def deep(pixels, bits, suffix=".png"):
    return cv2.imencode(suffix, np.uint16(np.rint(pixels * (2**bits - 1) / 255)))[1].tobytes()


def write(folder, encode, count=40):
    """Returns by path what should be stored. The first image is dark, and must stay so."""
    expected = {}
    for number in range(count):
        pixels = decode(picture(number, (150, 120, 90), SMALL)) // (1 if number else 8)
        suffix, data, expected[f"{number % 2}/{number}"] = encode(pixels)
        put(folder / f"{number % 2}/{number}{suffix}", data)
    return expected


def stored(root):
    return {r.filename.partition(".")[0]: decode(r.encoded) for r in helpers.records(root)}


@pytest.mark.parametrize(("bits", "suffix"), [(10, ".png"), (12, ".tif"), (16, ".png")])
@pytest.mark.parametrize("is_grey", [True, False])
def test_the_bits_in_use_are_found_once_for_all_images(tmp_path, root, bits, suffix, is_grey):
    def encode(pixels):
        if is_grey:
            return suffix, deep(pixels[..., 0], bits, suffix), pixels[..., [0, 0, 0]]
        return suffix, deep(pixels[..., ::-1], bits, suffix), pixels

    expected = write(tmp_path / "scans", encode)
    helpers.shard(tmp_path / "scans", root)
    assert datasets.load(str(root)).preprocessing.bit_depth == (None if bits == 16 else bits)
    for path, pixels in stored(root).items():
        np.testing.assert_allclose(pixels, expected[path], atol=1)


def test_a_brighter_image_raises_the_depth_unless_the_user_has_set_it(tmp_path, root):
    source = tmp_path / "scans"
    expected = write(source, lambda p: (".png", deep(p[..., 0], 12), p[..., [0, 0, 0]]))
    helpers.shard(source, root)
    put(source / "0/hot.png", deep(np.full(SMALL, 255), 16))
    result = helpers.shard(source, root)
    assert datasets.load(str(root)).manifest.pixel_format.bit_depth == 16
    assert any("nearly blank" in note and "data.bit_depth" in note for note in result["notes"])
    assert helpers.shard(source, root)["id"] == result["id"]

    notes = helpers.shard(source, root, {"data.bit_depth": 12})["notes"]
    assert "1 images have values above data.bit_depth, which became white." in notes
    assert not any("nearly blank" in note for note in notes)
    np.testing.assert_allclose(stored(root)["1/1"], expected["1/1"], atol=1)
    assert stored(root)["0/hot"].min() == 255


def test_deep_files_that_join_ordinary_ones_later_are_pointed_out(source, root):
    helpers.shard(source, root)
    put(source / "red/scan.png", deep(decode(picture("scan", (200, 40, 40))), 12))
    assert "are stored dark. data.bit_depth=12" in " ".join(helpers.shard(source, root)["notes"])


def test_a_fourth_band_is_transparency_only_if_it_is_declared(tmp_path, root):
    def encode(pixels):
        bands = np.uint8(np.dstack([pixels[..., ::-1], np.zeros(SMALL)]))
        return ".tif", cv2.imencode(".tif", bands)[1].tobytes(), pixels

    expected = write(tmp_path / "aerial", encode)
    assert "fourth band" in " ".join(helpers.shard(tmp_path / "aerial", root)["notes"])
    np.testing.assert_array_equal(stored(root)["1/1"], expected["1/1"])
    declared = helpers.encode(np.zeros((*SMALL, 4), np.uint8), "TIFF")
    assert (
        decode(decoding.prepare(declared, Preprocessing.from_settings(Data())).encoded).min() == 255
    )


def test_a_tiff_of_many_bands_is_named(tmp_path, root):
    tags = {256: 2, 257: 2, 258: 16, 259: 1, 262: 1, 273: 200, 277: 13, 278: 2, 279: 104}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = (b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries).ljust(200, b"\0")
    for number in range(4):
        put(tmp_path / f"tiles/{number % 2}/{number}.tif", header + bytes([number]) * 104)
    with pytest.raises(InputError, match=r"13 bands.*gdal_translate(.|\n)*Fix them\.$"):
        helpers.shard(tmp_path / "tiles", root)

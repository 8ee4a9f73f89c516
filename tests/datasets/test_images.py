import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from shardline.imaging import decoding, likeness
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from tests.helpers import decode, encode, exif, oriented, picture

DEFAULT = Preprocessing.from_settings(Data())
FULL_SIZE = Preprocessing.from_settings(Data(image_size=2048))
RED = Image.new("RGB", (400, 300), (255, 0, 0))


def pixels(data, preprocessing=DEFAULT):
    return decode(decoding.prepare(data, preprocessing).encoded)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(format, orientation):
    upright = Image.open(io.BytesIO(picture(1, size=(96, 64))))
    prepared = decoding.prepare(oriented(upright, orientation, format), DEFAULT)
    assert prepared.original_width == 96
    assert prepared.original_height == 64
    assert np.abs(decode(prepared.encoded) - np.asarray(upright)).mean() < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "junk", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\xff", exif(0), exif(99)]
)
def test_junk_exif_is_readable(junk):
    assert pixels(encode(RED, "JPEG", exif=junk)).shape == (256, 341, 3)


@pytest.mark.parametrize(("format", "order"), [("PNG", "<u2"), ("TIFF", ">u2"), ("TIFF", "<u2")])
def test_a_16_bit_ramp_keeps_its_levels(format, order):
    ramp = np.linspace(0, 65535, 256).astype(order)[None].repeat(4, 0)
    assert list(pixels(encode(ramp, format))[0, :, 0]) == list(range(256))


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("grey", 128)])
@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_a_black_shape_on_transparent_black_is_visible(format, background, level):
    shape = Image.new("RGBA", (32, 32))
    shape.paste((0, 0, 0, 255), (8, 8, 24, 24))
    seen = pixels(
        encode(shape, format, lossless=True),
        Preprocessing.from_settings(Data(background=background)),
    )
    assert list(seen[0, 0]) == [level] * 3
    assert list(seen[16, 16]) == [0] * 3


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *((format, "RGB", {}) for format in ("PNG", "BMP", "WEBP", "AVIF", "HEIF", "TIFF", "GIF")),
        ("JPEG", "CMYK", {}),
        ("TIFF", "CMYK", {}),
        ("PNG", "P", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", RED.size)]}),
    ],
)
def test_red_stays_red(format, mode, options):
    assert pixels(encode(RED.convert(mode), format, **options))[100, 100] == pytest.approx(
        (255, 0, 0), abs=6
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_an_icc_profile_is_applied_and_a_broken_one_is_passed_over(format):
    """This profile is sRGB with its red and blue primaries swapped."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    small = RED.resize((80, 80))
    assert pixels(encode(small, format, icc_profile=swapped))[5, 5] == pytest.approx(
        (0, 0, 255), abs=6
    )
    assert pixels(encode(small, format, icc_profile=b"junk"))[5, 5] == pytest.approx(
        (255, 0, 0), abs=6
    )


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_a_small_lossless_image_stays_lossless(format):
    noise = np.random.default_rng(0).integers(0, 256, (100, 120, 3), np.uint8)
    np.testing.assert_array_equal(pixels(encode(noise, format, lossless=True)), noise)


def test_a_small_jpeg_is_stored_as_it_is():
    data = picture(1, size=(300, 200), format="JPEG")
    assert decoding.prepare(data, DEFAULT).encoded == data


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [400, 600, 777, 1500, 3000])
def test_resizing_is_antialiased(format, side):
    stripes = np.zeros((side, side), np.uint8)
    stripes[:, ::2] = 255
    assert (
        pixels(encode(stripes, format)).std() < 0.65 * 127 * 256 / side
    )  # Sampling gives 73 or more.


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = picture(1)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def scrambled_jpeg():
    data = picture(1, size=(600, 600), format="JPEG")
    return data[: len(data) // 2] + b"\xff\xd9"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lambda: picture(1, size=(600, 600), format="JPEG")[:4000], "truncated"),
        (scrambled_jpeg, "damaged JPEG"),
        (lambda: picture(1, size=(600, 600))[:4000], "truncated"),
        (lambda: b"", "empty file"),
        (lambda: b"\n<!DOCTYPE html><title>404</title>", "a web page"),
        (huge_png, "limit of 250,000,000 pixels"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (lambda: encode(np.full((4, 4), 300.5, np.float32), "TIFF"), "rescale"),
    ],
)
def test_a_bad_file_is_refused_with_its_reason(data, reason):
    with pytest.raises(decoding.UnreadableImage, match=reason):
        decoding.prepare(data(), DEFAULT)


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]),
    st.integers(0, 5000),
    st.integers(1, 255),
)
def test_whatever_damage_does_tensorflow_can_decode_what_was_accepted(format, place, change):
    from shardline.nn import crops

    data = bytearray(picture(1, size=(40, 30), format=format))
    data[place % len(data)] ^= change
    try:
        prepared = decoding.prepare(bytes(data), DEFAULT)
    except decoding.UnreadableImage as error:
        assert str(error)  # noqa: PT017
    else:
        assert crops.decode(prepared.encoded).shape == (prepared.height, prepared.width, 3)


def test_copies_are_found_by_hash_as_comparing_all_pairs_would():
    rng = np.random.default_rng(0)
    known = rng.integers(-(2**63), 2**63, 3000)
    flips = [
        sum(1 << int(bit) for bit in rng.choice(63, count % 8, replace=False))
        for count in range(400)
    ]
    found = likeness.find_copies(known[:400] ^ flips, known)
    assert found == {at: at for at in range(400) if at % 8 <= likeness.MAX_DISTANCE}
    assert likeness.find_copies([7], [7] * 50) == {}, "one of many that look alike is no copy"
    assert likeness.find_copies([], []) == likeness.find_copies([1], []) == {}


@pytest.mark.slow
def test_every_public_format_file_is_read_as_pillow_sees_it(real_data):
    refused, checked = {}, 0
    for file in sorted(
        path
        for path in (real_data / "formats").rglob("*.*")
        if path.suffix not in (".LICENSE", ".README")
    ):
        try:
            ours = pixels(file.read_bytes())
        except decoding.UnreadableImage as error:
            refused[file.name] = str(error)
            continue
        theirs = ImageOps.exif_transpose(Image.open(file))
        if theirs.mode.startswith("I"):
            theirs = Image.fromarray(np.uint8(np.asarray(theirs) / 257 + 0.5))
        elif theirs.has_transparency_data:
            theirs = Image.alpha_composite(
                Image.new("RGBA", theirs.size, "white"), theirs.convert("RGBA")
            )
        # At a quarter of the size, where resampling filters no longer differ.
        size = [max(1, side // 4) for side in ours.shape[1::-1]]
        ours, expected = (
            np.asarray(image.resize(size, Image.Resampling.BILINEAR), int)
            for image in (Image.fromarray(np.uint8(ours)), theirs.convert("RGB"))
        )
        # Pillow by itself applies no colour profile, nor transparency at 16 bits.
        loose = "icc_profile" in Image.open(file).info or file.name == "tbwn0g16.png"
        assert np.abs(ours - expected).mean() < (25 if loose else 3.5), file
        checked += 1
    assert refused.keys() <= {"ultrahdr.jpg", "rgb32bf.bmp"}, refused
    assert checked > 250


@pytest.mark.parametrize("photo", ["Landscape", "Portrait"])
def test_the_eight_orientations_of_a_real_photo_agree(real_data, photo):
    first, *others = (
        pixels((real_data / f"formats/exif-orientation/{photo}_{n}.jpg").read_bytes())
        for n in range(1, 9)
    )
    assert max(np.abs(first - other).mean() for other in others) < 6  # Each shows its own number.


def test_real_jpegs_agree_with_their_reference_pngs(real_data):
    references = sorted((real_data / "formats/jpeg-variants").rglob("*.png"))
    assert len(references) >= 7
    for png in references:
        difference = pixels(png.with_suffix(".jpg").read_bytes(), FULL_SIZE) - decode(
            png.read_bytes()
        )
        assert np.abs(difference).mean() < 3, png

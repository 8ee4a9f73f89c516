"""The SavedModel must see what training saw."""

import struct

import cv2
import numpy as np
import pytest
import simplejpeg
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardline.exports import decoding_in_graph, storing_in_graph
from shardline.imaging import decoding
from shardline.nn import crops
from shardline.records.datasets import Preprocessing
from shardline.records.models import ResizeMode
from shardline.registry import models
from shardline.settings import Data
from tests import helpers

PREPROCESSING = Preprocessing.from_settings(Data(image_size=64))
as_served = decoding_in_graph.trace_prepare(PREPROCESSING, ResizeMode(view="centre", side=64))


def through_shards(data):
    return (
        crops.crop(crops.decode(decoding.prepare(data, PREPROCESSING).encoded), 64)
        .numpy()
        .astype(int)
    )


def scene(size=(300, 200)):
    """Has a different colour in each corner, so that every turn and mirror shows."""
    corners = np.uint8([[(250, 0, 0), (0, 250, 0)], [(0, 0, 250), (250, 250, 250)]])
    return Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR)


def striped():
    pixels = np.array(scene((3000, 2000)))
    pixels[:, ::3] = 0
    return helpers.encode(pixels, "JPEG", quality=95, exif=helpers.exif(6))


def half_transparent():
    image = scene().convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return helpers.encode(image)


FILES = {
    **{
        f"jpeg {n}": lambda n=n: helpers.encode(scene(), "JPEG", exif=helpers.exif(n, "<>"[n % 2]))
        for n in range(1, 9)
    },
    "large, finely striped and turned": striped,
    "turned png": lambda: helpers.encode(scene(), exif=helpers.exif(8)),
    "alpha": half_transparent,
    "grey with alpha": lambda: helpers.encode(Image.merge("LA", scene().split()[:2])),
    "16 bits": lambda: helpers.encode(np.uint16(np.asarray(scene())[..., 0]) * 257),
    "grey jpeg": lambda: helpers.encode(scene().convert("L"), "JPEG"),
    "cmyk": lambda: helpers.encode(scene().convert("CMYK"), "JPEG"),
    "progressive": lambda: helpers.encode(scene(), "JPEG", progressive=True),
    "palette png": lambda: helpers.encode(scene().convert("P")),
    "transparent palette png": lambda: helpers.encode(scene().quantize(4), transparency=0),
    "animated gif": lambda: helpers.encode(
        scene(), "GIF", save_all=True, append_images=[scene().rotate(90)]
    ),
    "bmp": lambda: helpers.encode(scene((301, 200)), "BMP"),
    "palette bmp": lambda: helpers.encode(scene().convert("P"), "BMP"),
    "grey bmp": lambda: helpers.encode(scene().convert("L"), "BMP"),
    "tiny": lambda: helpers.encode(scene((5, 9))),
    "one pixel": lambda: helpers.encode(scene((1, 1)), "JPEG"),
}


@pytest.mark.parametrize("name", FILES)
def test_serving_prepares_an_image_as_sharding_and_the_feed_do(name):
    data = FILES[name]()
    assert np.abs(as_served(data).numpy() - through_shards(data)).mean() < 3


def textured(size, format="JPEG", mode="RGB", **options):
    """Fine grain, on which a level's difference before compressing shows after it."""
    grain = np.random.default_rng(0).integers(-25, 25, (*size[::-1], 3))
    pixels = np.uint8(np.clip(np.asarray(scene(size)) + grain, 0, 255))
    return helpers.encode(Image.fromarray(pixels).convert(mode), format, **options)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        *(((side * 4 // 3, side), {"quality": 97}) for side in (50, 70, 74, 100, 146, 333, 700)),
        ((90, 70), {"progressive": True}),
        ((90, 70), {"exif": helpers.exif(6)}),
        ((90, 70), {"comment": bytes(30_000)}),
        ((131, 100), {"exif": helpers.exif(7), "subsampling": 0}),
        ((131, 100), {"mode": "L"}),
        ((90, 70), {"format": "PNG"}),
        ((131, 100), {"format": "PNG"}),
        ((400, 301), {"format": "PNG"}),
    ],
)
def test_serving_sees_the_very_pixels_of_the_shard_from_the_original_or_the_stored_image(
    size, options
):
    original = textured(size, **options)
    expected = through_shards(original)
    assert np.abs(as_served(original).numpy() - expected).mean() < 0.1
    np.testing.assert_array_equal(
        as_served(decoding.prepare(original, PREPROCESSING).encoded), expected
    )


@pytest.mark.parametrize("bands", [1, 3])
def test_serving_scales_by_the_bits_that_the_model_was_trained_with(bands):
    twelve, resize_mode = (
        Preprocessing.from_settings(Data(image_size=64, bit_depth=12)),
        ResizeMode(view="whole", side=64),
    )
    values = np.random.default_rng(0).integers(0, 5000, (64, 64, bands), np.uint16)
    for data in (cv2.imencode(".png", values)[1].tobytes(), textured((64, 64), "PNG")):
        expected = helpers.decode(decoding.prepare(data, twelve).encoded)
        assert expected.mean() > 100
        np.testing.assert_array_equal(
            decoding_in_graph.prepare(tf.constant(data), twelve, resize_mode), expected
        )


def profile(curve, description="Wide gamut"):
    """An ICC profile with the primaries of Display P3, as the ICC's specification lays it out."""

    def fixed(*values):
        return b"".join(struct.pack(">i", round(65536 * value)) for value in values)

    kind, values = curve
    if kind == "curv":
        body = struct.pack(f">I{len(values)}H", len(values), *values) + bytes(2 * (len(values) % 2))
    else:
        body = struct.pack(">HH", [1, 3, 4, 5, 7].index(len(values)), 0) + fixed(*values)
    text = description.encode("utf-16-be")
    primaries = [(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
    tags = {f"{c}XYZ": b"XYZ \0\0\0\0" + fixed(*p) for c, p in zip("rgb", primaries, strict=True)}
    tags |= {f"{c}TRC": kind.encode() + bytes(4) + body for c in "rgb"}
    tags["desc"] = b"mluc" + struct.pack(">III4sII", 0, 1, 12, b"enUS", len(text), 28) + text
    table, content, start = b"", b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(content), len(tag))
        content += tag
    header = struct.pack(">I4xI12s12x4s", start + len(content), 4 << 24, b"mntrRGB XYZ ", b"acsp")
    header = (header.ljust(68, b"\0") + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0")
    return header + struct.pack(">I", len(tags)) + table + content


CURVES = [
    ("curv", []),
    ("curv", [461]),
    ("curv", [round(65535 * (n / 25) ** 2) for n in range(26)]),
    ("para", [1.8]),
    ("para", [2.4, 0.948, 0.052, 0.077, 0.04]),
]


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("size", "format"), [((90, 70), "JPEG"), ((200, 150), "PNG")])
def test_serving_applies_a_colour_profile_as_sharding_does(curve, size, format):
    original = textured(size, format, icc_profile=profile(curve))
    expected = through_shards(original)
    assert np.abs(expected - through_shards(textured(size, format))).mean() > 3
    assert np.abs(as_served(original).numpy() - expected).mean() < 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"icc_profile": profile(CURVES[1], "My SRGB")},
        {"icc_profile": profile(CURVES[1]), "mode": "L"},
        {"icc_profile": profile(CURVES[1])[:200]},
        {"icc_profile": b"junk"},
    ],
)
def test_serving_passes_over_the_profiles_that_sharding_passes_over(options):
    original = textured((90, 70), **options)
    np.testing.assert_array_equal(as_served(original), through_shards(original))


@settings(max_examples=25)
@given(st.integers(5, 50), st.integers(5, 50), st.integers(0, 999))
def test_the_graph_s_jpeg_round_trip_is_libjpeg_s_to_the_last_bit(height, width, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    expected = crops.decode(simplejpeg.encode_jpeg(pixels, 90, "RGB", "420", fastdct=True))
    np.testing.assert_array_equal(storing_in_graph.through_jpeg(tf.constant(pixels)), expected)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from([b"", b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08"]), st.binary(max_size=60))
def test_junk_exif_stops_neither(start, junk):
    data = helpers.encode(scene((90, 80)), "JPEG", exif=b"Exif\0\0" + start + junk)
    assert as_served(data).shape == through_shards(data).shape == (64, 64, 3)


@pytest.mark.slow
def test_a_fresh_process_with_tensorflow_alone_answers_as_through_the_shards(root, tmp_path):
    helpers.train(root)
    original = helpers.put(tmp_path / "original.jpg", striped())
    prepared = decoding.prepare(original.read_bytes(), models.load(str(root)).preprocessing)
    stored = helpers.put(tmp_path / "stored", prepared.encoded)
    answer = helpers.serve(root, [original, stored])
    assert answer["classes"] == [["blue", "green", "red"]] * 2
    assert answer["label"] == [answer["classes"][0][np.argmax(answer["probabilities"][1])]] * 2
    np.testing.assert_allclose(*answer["probabilities"], atol=0.03)

"""What a camera or an editor wrote into a file stays out of the root."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from shardline.base import pages
from shardline.datasets import dataset as datasets
from shardline.datasets import shards, worker
from shardline.imaging import decoding, resizing
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from shardline.steps import maintaining
from shardline.storage import tfrecord
from tests import helpers
from tests.helpers import COLOURS, encode, picture, put

SECRET = b"12 Acacia Avenue"
DEFAULT = Preprocessing.from_settings(Data())
PHOTO = Image.open(io.BytesIO(picture(1, size=(96, 80))))
PLAIN = encode(PHOTO, "JPEG")
AS_THEY_ARE = {"data.image_size": 32}


def located():
    block = Image.Exif()
    block.get_ifd(0x8825)[0x1C] = SECRET
    return block.tobytes()


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def png_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", SECRET.decode())
    return info


JPEGS = {
    "EXIF": encode(PHOTO, "JPEG", exif=located()),
    "XMP": encode(PHOTO, "JPEG", xmp=SECRET),
    "comment": encode(PHOTO, "JPEG", comment=SECRET),
    "profile": encode(PHOTO, "JPEG", icc_profile=SECRET),
    "IPTC": PLAIN[:20] + segment(0xED, b"Photoshop 3.0\0" + SECRET) + PLAIN[20:],
    "thumbnail": PLAIN[:2] + segment(0xE0, PLAIN[6:18] + b"\6\1" + SECRET + b"..") + PLAIN[20:],
    "after the scan": PLAIN[:-2] + segment(0xFE, SECRET) + PLAIN[-2:],
    "after the end": PLAIN + SECRET,
    "second frame": encode(PHOTO, "MPO", save_all=True, append_images=[PHOTO], comment=SECRET),
    "grey": encode(PHOTO.convert("L"), "JPEG", exif=located()),
    "RGB planes": encode(PHOTO, "JPEG", keep_rgb=True, exif=located()),
    "restarts": encode(PHOTO, "JPEG", restart_marker_blocks=2, exif=located()),
}
OTHERS = {
    "progressive": encode(PHOTO, "JPEG", progressive=True, exif=located()),
    "PNG": encode(PHOTO, pnginfo=png_text(), exif=located()),
    "after a PNG's end": encode(PHOTO) + SECRET,
    "WebP": encode(PHOTO, "WEBP", exif=located()),
}


@pytest.mark.parametrize("kind", JPEGS | OTHERS)
def test_a_stored_image_has_no_metadata(kind):
    data = (JPEGS | OTHERS)[kind]
    assert SECRET in data
    assert SECRET not in decoding.prepare(data, DEFAULT).encoded


@pytest.mark.parametrize("kind", JPEGS)
def test_a_small_jpeg_keeps_its_pixels(kind):
    stored = decoding.prepare(JPEGS[kind], DEFAULT).encoded
    np.testing.assert_array_equal(resizing.decode(stored), resizing.decode(JPEGS[kind]))


@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize("kind", ["EXIF", "XMP", "comment", "profile"])
def test_a_thumbnail_has_no_metadata(kind, side):
    shown = Image.open(
        io.BytesIO(base64.b64decode(pages.thumbnail(JPEGS[kind], side).partition(",")[2]))
    )
    assert not shown.info.keys() & {"exif", "xmp", "comment", "icc_profile"}


@pytest.fixture
def photos(tmp_path):
    for name, colour in COLOURS.items():
        for number in range(8):
            data = picture((name, number), colour, format="JPEG", exif=located())
            put(tmp_path / f"photos/{name}/{number}.jpg", data)
    return tmp_path / "photos"


@pytest.fixture
def earlier_root(photos, tmp_path, root):
    """As earlier releases left it, whose records held the whole of a small JPEG file."""
    helpers.shard(photos, first := tmp_path / "first", AS_THEY_ARE)
    dataset = datasets.load(str(first))
    index = {example.id: example for example in dataset.index()}
    for shard in dataset.shards():
        records = [
            record._replace(encoded=(photos / index[record.id].path).read_bytes())
            for record in shards.read(str(first), shard)
        ]
        contents = ((worker.index_row(index[r.id], r, 32), tfrecord.serialize(r)) for r in records)
        shards.write(str(root), dataset.preprocessing, contents)
    assert helpers.shard(photos, root, AS_THEY_ARE)["decoded"] == 0
    return root


def with_secret(root):
    return [record.id for record in helpers.records(root) if SECRET in record.encoded]


def lose_a_shard(root):
    file = root / datasets.load(str(root)).shards()[0].path
    content = file.read_bytes()
    file.unlink()
    return file, content


def test_shards_hold_no_metadata_and_a_repair_brings_none(photos, root):
    helpers.shard(photos, root, AS_THEY_ARE)
    lose_a_shard(root)
    assert maintaining.repair(str(root)).ok
    assert [path for path, data in helpers.contents(root).items() if SECRET in data] == []


def test_records_that_are_copied_from_an_earlier_shard_lose_their_metadata(earlier_root, photos):
    assert len(with_secret(earlier_root)) == 24
    for file in list(photos.glob("*/*")):
        file.rename(file.with_suffix(".jpeg"))
    assert helpers.shard(photos, earlier_root, AS_THEY_ARE)["decoded"] == 0
    assert with_secret(earlier_root) == []


def test_a_repair_restores_an_earlier_shard_as_it_was(earlier_root):
    file, content = lose_a_shard(earlier_root)
    assert maintaining.repair(str(earlier_root)).ok
    assert file.read_bytes() == content


def test_sharding_again_restores_an_earlier_shard_as_it_was(earlier_root, photos):
    file, content = lose_a_shard(earlier_root)
    helpers.shard(photos, earlier_root, AS_THEY_ARE)
    assert file.read_bytes() == content

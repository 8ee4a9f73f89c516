"""The images that a root keeps whole have no metadata, and feedback cannot fill the disk."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from shardline.datasets.decision_log import Decisions
from shardline.imaging import decoding, metadata
from shardline.records.datasets import Preprocessing
from shardline.review import deciding
from shardline.review.embedder import files_at
from shardline.review.items import Item
from shardline.review.session import ReviewSession
from shardline.settings import Data
from shardline.table.examples import content_id, md5_of, with_id
from tests import helpers
from tests.erasing.traces import NAME, planted
from tests.serving.server import serving

PREPROCESSING = Preprocessing.from_settings(Data())


def with_metadata(format, orientation=1, seed=0):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({ExifTags.Base.Artist: NAME, ExifTags.Base.Orientation: orientation})
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = f"{NAME}'s home"
    text.add_text("Author", NAME)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = {"exif": exif.tobytes(), "xmp": NAME.encode(), "comment": NAME, "pnginfo": text}
    image = Image.open(io.BytesIO(helpers.picture(seed, (250, 250, 0), (96, 80))))
    return helpers.encode(image, format, icc_profile=profile, **options)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "GIF"])
def test_a_copy_has_the_same_id_and_picture_and_nothing_else(format, orientation):
    data = with_metadata(format, orientation)
    assert NAME.encode() in data
    copy = metadata.private_copy(data, md5_of(data), PREPROCESSING)
    assert NAME.encode() not in copy
    assert content_id(copy) == md5_of(data)
    assert metadata.private_copy(copy, md5_of(data), PREPROCESSING) == copy
    ours, theirs = (
        helpers.decode(decoding.prepare(d, PREPROCESSING).encoded) for d in (copy, data)
    )
    assert np.abs(ours - theirs).mean() <= (0 if format in ("JPEG", "PNG") else 2)
    assert content_id(copy[:40] + b"?" + copy[41:]) != md5_of(data), "damage still shows"


def test_captures_feedback_and_reviewed_images_lose_their_metadata(used, tmp_path):
    sent = with_metadata("JPEG", seed="sent")
    with serving("--root", used.root, "--capture") as client:
        (answer,) = client.post("/predict", content=sent).json()["predictions"]
        assert client.post("/feedback", json={"id": answer["id"], "label": "red"}).is_success
        forged = with_id(planted("forged"), md5_of(sent))
        assert client.post("/predict", content=forged).json()["predictions"][0]["id"][
            :32
        ] == md5_of(forged)
    local = helpers.put(tmp_path / "new.png", with_metadata("PNG", seed="local"))
    (file,), _ = files_at(str(local), str(used.root))
    deciding.save(
        ReviewSession(str(used.root)), "Ada", [(Item(file, "unlabelled", [], 0), ["red"])]
    )
    ids = md5_of(sent), file.example.id
    kept = [path for id in ids for path in used.root.glob(f"review/*/{id}.[jp][pn]*g")]
    assert len(kept) == 3
    assert not any(NAME.encode() in path.read_bytes() for path in kept)
    assert helpers.shard(used.source, used.root)["unavailable"] == 0
    assert set(ids) <= {image.id for image in helpers.index(used.root).values()}


def test_feedback_is_refused_once_its_images_fill_the_room(used):
    with serving("--root", used.root, "--capture", "--capture-mb", 0.01) as client:
        replies = []
        for seed in range(12):
            (answer,) = client.post("/predict", content=planted(seed + 100)).json()["predictions"]
            replies.append(client.post("/feedback", json={"id": answer["id"], "label": "red"}))
    assert (replies[0].status_code, replies[-1].status_code) == (200, 507)
    assert "a larger --capture-mb" in replies[-1].json()["error"]
    assert sum(path.stat().st_size for path in used.root.glob("review/images/*")) <= 10_000
    assert len(Decisions(str(used.root)).feedback()) == 1 + sum(r.is_success for r in replies)

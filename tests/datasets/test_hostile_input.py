"""Input that is too large, or whose names mean something to another program."""

import gzip
import os
import struct
import subprocess
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardline import InputError
from shardline.base import placeholders
from shardline.imaging import colour
from shardline.records.datasets import Preprocessing
from shardline.settings import Data
from shardline.storage import tfrecord
from tests import helpers
from tests.helpers import QUICK, SMALL, cli, cli_json, flags, picture, put

ON_GREY = Preprocessing.from_settings(Data(background="grey"))


def blank_png(width, height, colour_type=6):
    """Written a row at a time, so that the test itself needs no memory."""
    packer, row = zlib.compressobj(1), bytes(1 + width * {0: 1, 6: 4}[colour_type])
    body = b"".join([*(packer.compress(row) for _ in range(height)), packer.flush()])
    return helpers.png_around(body, width, height, colour_type)


def test_a_sparse_tar_is_refused_by_what_it_expands_to_and_leaves_nothing(tmp_path, root):
    for name in ("cat/1.png", "dog/1.png"):
        os.truncate(put(tmp_path / name, picture(name)), 700_000_000)
    subprocess.run(["tar", "--sparse", "-cf", "photos.tar", "cat", "dog"], cwd=tmp_path, check=True)
    assert (tmp_path / "photos.tar").stat().st_size < 30_000
    with pytest.raises(InputError, match="expands past the limit of 1,073,741,824 bytes"):
        helpers.shard(tmp_path / "photos.tar", root)
    assert list(root.glob("unpacked/*")) == []


def test_a_record_that_claims_gigabytes_is_refused_unread(tmp_path, root):
    length = struct.pack("<Q", 5 << 30)
    header = length + tfrecord.frame(length)[-4:]
    with pytest.raises(InputError, match="record 1 is too large"):
        helpers.shard(put(tmp_path / "a.tfrecord.gz", gzip.compress(header + bytes(999))), root)


def test_images_that_are_too_large_to_decode_or_store_are_rejected_by_name(source, root):
    put(source / "red/huge.png", blank_png(15_800, 15_800))
    put(source / "red/thin.png", blank_png(20_000_000, 1, colour_type=0))
    assert helpers.shard(source, root)["counts"]["written"] == 120
    index = helpers.index(root)
    assert "15,800 × 15,800 pixels are over the memory budget" in index["red/huge.png"].reason
    assert "20,000,000 × 1 pixels is too long and thin" in index["red/thin.png"].reason


def test_the_budget_that_a_rejection_names_is_enough(source, root):
    put(source / "red/large.png", blank_png(1000, 900))
    tight = {"data.decode_memory_mb": 2}
    (skipped,) = helpers.shard(source, root, tight)["skipped"]
    assert helpers.shard(source, root, tight)["decoded"] == 0
    key, _, value = skipped["reason"].split()[-1].partition("=")
    result = helpers.shard(source, root, {key: value})
    assert result["decoded"] == 1
    assert result["counts"]["written"] == 121


@pytest.mark.parametrize("mode", ["RGBA", "P", "L", "I;16", "CMYK"])
def test_converting_in_strips_gives_the_pixels_of_converting_at_once(mode):
    tile = Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 1500, 4), np.uint8))
    tile = tile.convert("L").convert(mode) if mode == "I;16" else tile.convert(mode)
    tall = tile.crop((0, 0, 1500, 2000))
    tall.paste(tile, (0, 1300))
    pixels, _ = colour.to_pixels(tall, ON_GREY)
    np.testing.assert_array_equal(pixels[1300:1800], colour.to_pixels(tile, ON_GREY)[0])


TEXT = st.lists(
    st.sampled_from(
        ["{{$.inputs}}", "$(HOME)", "%41", "shardline-quoted:", "\udce9", "é", "{", "/"]
    )
).map("".join)


@given(st.dictionaries(TEXT, TEXT | st.lists(TEXT) | st.integers()))
def test_any_text_survives_quoting_and_holds_no_placeholder_meanwhile(settings):
    quoted = placeholders.quote(settings)
    assert placeholders.unquote(quoted) == settings
    assert not any(sign in str(list(quoted.items())) for sign in ("{{", "$(", "\\udce9"))


@pytest.mark.slow
def test_placeholders_misencoded_names_and_control_characters_stay_text(tmp_path):
    folder, root = (
        tmp_path / os.fsdecode(b"caf\xe9 {{$.inputs}}"),
        tmp_path / "{{$.pipeline_job_name}}",
    )
    labels = dict(zip(["nu\0l", "a\x1b[31mloud", "{{$.inputs}}"], helpers.COLOURS, strict=True))
    helpers.make_source(folder)
    rows = [
        f"{f.relative_to(folder)},{k}" for k, v in labels.items() for f in folder.glob(f"{v}/*")
    ]
    put(folder / "labels.csv", "\n".join(["path,{{$.inputs}}", *rows]).encode())
    settings = SMALL | QUICK
    (config := tmp_path / "settings.yaml").write_text("data.label_column: '{{$.inputs}}'")
    done = cli("run", folder / "labels.csv", "--root", root, "--config", config, *flags(settings))
    assert "Promoted" in done.stdout
    assert (done.stdout + done.stderr).count("Control characters are part") == 1
    assert r"Control characters are part of these labels: 'a\x1b[31mloud', 'nu\x00l'" in done.stderr
    assert not {"\x1b", "\0"} & set(done.stdout + done.stderr)
    assert {path.name for path in tmp_path.iterdir()} == {folder.name, root.name, config.name}
    answers = cli_json("predict", folder / "blue", "--root", root)
    assert {answer["label"] for answer in answers} == {"nu\0l"}


def test_a_root_whose_name_is_not_utf_8_is_refused_in_plain_words(source, tmp_path):
    done = cli("run", source, "--root", tmp_path / os.fsdecode(b"caf\xe9"), status=2)
    assert "caf\\xe9, is not UTF-8" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["source"]

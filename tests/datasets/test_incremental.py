import collections
import csv
import io
import itertools
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardline import InputError, ShardlineError
from shardline.datasets import dataset as datasets
from shardline.datasets import shards
from shardline.steps.maintaining import verify
from tests import helpers
from tests.helpers import SMALL, flags, picture, put

LOOSE = {"data.allow_shrink": True, "data.max_rejected": 1}
CHANGE = st.tuples(
    st.sampled_from(["add", "delete", "rename", "relabel", "copy", "corrupt"]),
    st.integers(0, 999),
    st.sampled_from(["amber", "blue", "green", "red"]),
)


def contents(root):
    stored = {
        split: sorted(helpers.records(root, split)) for split in ("train", "validation", "test")
    }
    return stored, {path: (e.outcome, e.reason, e.phash) for path, e in helpers.index(root).items()}


def paths(root):
    return {shard.path for shard in datasets.load(str(root)).shards()}


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.lists(CHANGE, min_size=1, max_size=6), min_size=1, max_size=3))
def test_an_incremental_dataset_equals_one_made_from_scratch(runs):
    with tempfile.TemporaryDirectory() as scratch:
        source, root, names = (
            helpers.make_source(Path(scratch, "source"), each=20),
            Path(scratch, "root"),
            itertools.count(),
        )
        helpers.shard(source, root)
        first = datasets.load(str(root))
        for changes in runs:
            fresh = 0
            for kind, pick, label in changes:
                files = sorted(source.glob("*/*"))
                file, new = files[pick % len(files)], source / label / f"new {next(names)}.png"
                new.parent.mkdir(exist_ok=True)
                fresh += kind in ("add", "corrupt")
                if kind == "add":
                    put(new, picture(new.name))
                elif kind == "corrupt":
                    file.write_bytes(new.name.encode())
                elif kind == "copy":
                    shutil.copy(file, new)
                elif kind == "delete":
                    file.unlink()
                else:
                    file.rename(new if kind == "relabel" else file.with_name(new.name))
            result = helpers.shard(source, root, LOOSE)
            found, *outcomes = result["counts"].values()
            assert found == sum(outcomes) == len(list(source.glob("*/*")))
            # An image that was only ever in a label conflict has been checked, but never stored.
            assert result["decoded"] <= fresh + sum(
                kind == "copy" for run in runs for kind, *_ in run
            )
        helpers.shard(source, Path(scratch, "from scratch"), LOOSE)
        assert contents(root) == contents(Path(scratch, "from scratch"))
        assert sum(1 for shard in first.shards() for _ in shards.read(str(root), shard)) == 60


def test_an_addition_decodes_only_itself_and_shares_the_other_shards(source, root):
    helpers.make_source(source, each=100, start=40)
    first, before = helpers.shard(source, root), paths(root)
    again = helpers.shard(source, root)
    assert again["id"] == first["id"]
    assert again["decoded"] == 0
    put(source / "red/new.png", picture("new"))
    assert helpers.shard(source, root)["decoded"] == 1
    assert len(before - paths(root)) == 1
    (source / "red/0.png").rename(source / "red/renamed.png")
    (source / "red/2.png").rename(source / "blue/relabelled.png")
    (source / "red/4.png").unlink()
    result = helpers.shard(source, root)
    assert result["decoded"] == 0
    assert result["changes"] == {
        "added": 0,
        "removed": 1,
        "relabelled": 1,
        "renamed": 1,
        "moved": 0,
    }


def test_a_new_first_class_renumbers_the_labels_without_decoding(tmp_path, root):
    colours = dict(zip(["1", "2", "10"], helpers.COLOURS.values(), strict=True))
    source = helpers.make_source(tmp_path / "source/train", 10, colours).parent
    helpers.make_source(source / "test", 3, {name: colours[name] for name in ("1", "10")})
    helpers.shard(source, root)
    assert {(r.texts[0], r.labels[0]) for r in helpers.records(root, "test")} == {
        ("1", 0),
        ("10", 1),
    }
    helpers.make_source(source / "train", 10, {"0": (9, 9, 9)})
    assert helpers.shard(source, root)["decoded"] == 10
    assert {(r.texts[0], r.labels[0]) for r in helpers.records(root)} == {
        ("0", 0),
        ("1", 1),
        ("10", 2),
        ("2", 3),
    }


@pytest.mark.slow
def test_repeated_one_class_additions_leave_no_tiny_or_one_class_shards(source, root):
    helpers.make_source(source, each=40, start=40)
    start = 100
    for count in (0, *[3] * 12, 60, *[3] * 4):
        helpers.make_source(source, count, {"red": helpers.COLOURS["red"]}, start)
        start += count
        helpers.shard(source, root)
    train = datasets.load(str(root)).shards("train")
    assert 5 <= len(train) <= 12
    for shard in train:
        labels = collections.Counter(record.texts[0] for record in shards.read(str(root), shard))
        assert shard.records >= 12
        assert labels["red"] < 0.85 * shard.records


def test_a_half_synced_source_stops_the_step_unless_allowed(source, root):
    first = helpers.shard(source, root)["id"]
    for file in sorted(source.glob("red/*"))[:25]:
        file.unlink()
    with pytest.raises(InputError, match="shrunk from 120 images to 95"):
        helpers.shard(source, root)
    helpers.make_source(source, each=20, start=40)
    shutil.rmtree(source / "green")
    with pytest.raises(InputError, match="vanished: 'green'"):
        helpers.shard(source, root)
    assert datasets.load(str(root)).id == first
    assert helpers.shard(source, root, {"data.allow_shrink": True})["classes"] == ["blue", "red"]


def test_a_re_encoded_copy_across_splits_is_in_the_findings(tmp_path, root):
    source = helpers.make_source(tmp_path / "source/train", size=(200, 160)).parent
    copy = Image.open(source / "train/red/0.png").resize((150, 120))
    put(source / "test/red/copy.jpg", helpers.encode(copy, "JPEG", quality=80))
    put(source / "test/red/other.png", picture("other"))
    result = helpers.shard(source, root, {"data.image_size": 64})
    rows = csv.DictReader(io.StringIO((root / result["findings"]).read_text()))
    (row,) = (row for row in rows if row["finding"] == "near duplicate")
    assert row["path"] == "test/red/copy.jpg"
    assert row["detail"].split()[2] == "train/red/0.png"


def test_damage_is_named_before_training_and_by_verify_and_shard_repairs_it(source, root):
    first = helpers.shard(source, root)["id"]
    cut, boundary, flipped, gone = (
        root / shard.path for shard in datasets.load(str(root)).shards()[:4]
    )
    os.truncate(cut, 1000)
    os.truncate(
        boundary,
        shards.read_index(str(root), str(boundary.relative_to(root)))["offset"][3].as_py(),
    )
    data = flipped.read_bytes()
    flipped.write_bytes(data[:500] + bytes([data[500] ^ 1]) + data[501:])
    gone.unlink()

    with pytest.raises(
        ShardlineError, match=f"(?s)4 damaged shards.*{flipped.name} fails its checksum"
    ):
        helpers.train(root)
    result = helpers.cli_json("verify", "--root", root, status=1)
    assert [root / file["path"] for file in result["damaged"]] == [cut, boundary, flipped, gone]
    repaired = helpers.shard(source, root)
    assert repaired["id"] == first
    assert verify(str(root)).ok
    assert 0 < repaired["decoded"] < 120


@pytest.mark.slow
def test_kill_9_at_random_moments_keeps_the_previous_dataset_and_the_finished_shards(source, root):
    previous = helpers.shard(source, root)["id"]
    helpers.make_source(source, each=400, start=40, size=(300, 300))
    rng, command = (
        random.Random(0),
        helpers.command_line("shard", source, "--root", root, *flags(SMALL)),
    )
    for pattern in (
        "scans/*/*",
        "work/*/*",
        "shards/*/*.parquet",
        "shards/*/*.tfrecord",
        "shards/*/*.parquet",
    ):
        before = helpers.matching(root, pattern)
        with subprocess.Popen(
            command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and helpers.matching(root, pattern) <= before:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
        assert verify(str(root)).ok
    assert datasets.load(str(root)).id == previous
    result = helpers.shard(source, root)
    assert result["counts"]["written"] == 1320
    assert len({record.id for record in helpers.records(root)}) == 1320
    assert 0 < result["decoded"] < 1200


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small tmpfs needs the superuser on Linux")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("free", [0, 60_000, 200_000])
def test_a_full_disk_leaves_the_previous_dataset_whole_and_a_rerun_finishes(
    source, small_disk, free
):
    root = small_disk / "root"
    previous = helpers.shard(source, root)["id"]
    helpers.make_source(source, each=100, start=40)
    filler = put(small_disk / "filler", bytes(shutil.disk_usage(small_disk).free - free))
    done = helpers.cli("shard", source, "--root", root, *flags(SMALL), status=1)
    assert "No space left" in done.stderr
    assert datasets.load(str(root)).id == previous
    assert verify(str(root)).ok
    filler.unlink()
    assert helpers.shard(source, root)["counts"]["written"] == 420


@pytest.mark.parametrize("free", [0, 4096, 12_288, 60_000])
def test_a_whole_run_on_a_full_disk_says_so(source, small_disk, free):
    put(small_disk / "filler", bytes(shutil.disk_usage(small_disk).free - free))
    done = helpers.cli("run", source, "--root", small_disk / "root", *flags(SMALL), status=1)
    assert "No space left" in done.stderr
    assert "memory" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["", "--direct_num_workers=2 --direct_running_mode=multi_processing"]
)
def test_a_disk_that_fills_up_inside_beam_is_named_in_plain_words(tmp_path, small_disk, options):
    source = helpers.make_source(tmp_path / "source", size=(700, 700))
    settings = flags({"data.image_size": 600, "beam.options": options})
    done = helpers.cli("shard", source, "--root", small_disk / "root", *settings, status=1)
    (error,) = (line for line in done.stderr.splitlines() if line.startswith("Error"))
    assert re.fullmatch(r"Error: No space left on device(: /[\w/.-]+)?", error)


@pytest.mark.slow
def test_adding_15_photos_to_the_flowers_decodes_15(real_data, tmp_path, root):
    held_back = [
        f"roses/{file.name}" for file in sorted((real_data / "flowers/roses").iterdir())[-15:]
    ]

    def link(wanted):
        for file in (real_data / "flowers").glob("*/*.jpg"):
            if wanted(name := f"{file.parent.name}/{file.name}"):
                (tmp_path / "flowers" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "flowers" / name).symlink_to(file)
        return helpers.shard(tmp_path / "flowers", root, {"data.image_size": 224})

    assert link(lambda name: name not in held_back)["decoded"] == 1430
    assert link(lambda name: name in held_back)["decoded"] == 15

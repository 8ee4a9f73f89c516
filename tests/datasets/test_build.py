import collections
import json
import os
import shutil
import time

import pytest

from shardline import InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.datasets import shards
from shardline.steps.scanning import scan
from shardline.steps.sharding import shard
from shardline.table.examples import Examples
from tests import helpers


def test_every_file_is_accounted_for_in_order_of_precedence(source, root):
    shutil.copy(source / "red/0.png", source / "red/copy.png")
    shutil.copy(source / "red/2.png", source / "blue/copy.png")
    for path in ("red/bad.jpg", "blue/bad.jpg", "red/.bad.jpg", "red/notes.txt"):
        helpers.put(source / path, b"not a picture")
    result = helpers.shard(source, root)

    assert result["counts"] == {
        "found": 126, "written": 119, "duplicate": 1, "rejected": 4, "ignored": 2,
    }  # fmt: skip
    index = helpers.index(root)
    assert index["red/copy.png"].reason == "same image as red/0.png"
    assert index["red/2.png"].reason == "label conflict: same image as blue/copy.png (blue)"
    assert index["blue/copy.png"].outcome == "rejected"
    assert index["red/bad.jpg"].reason == index["blue/bad.jpg"].reason
    assert index["red/bad.jpg"].reason.startswith("unreadable: not an image")
    assert all(bool(entry.reason) != bool(entry.shard) for entry in index.values())
    assert sum(result["splits"].values()) == len(helpers.records(root)) == 119


def test_an_image_in_both_train_and_test_is_kept_out_of_training(tmp_path, root):
    source = helpers.make_source(tmp_path / "source/train").parent
    helpers.put(source / "test/red/leak.png", (source / "train/red/0.png").read_bytes())
    helpers.shard(source, root)
    assert [record.filename for record in helpers.records(root, "test")] == ["test/red/leak.png"]
    assert helpers.index(root)["train/red/0.png"].reason == "same image as test/red/leak.png"


def test_plain_tensorflow_reads_the_shards_of_a_moved_root(tmp_path, root):
    import tensorflow as tf

    source = helpers.make_source(tmp_path / "source", size=(200, 150))
    result = helpers.shard(source, root, {"data.image_size": 70})
    moved = shutil.move(root, tmp_path / "moved")
    manifest = json.loads((moved / result["manifest"]).read_text())
    assert manifest["format"] == 1
    assert manifest["classes"] == ["blue", "green", "red"]
    for listed in manifest["shards"]:
        assert (moved / listed["path"]).stat().st_size == listed["bytes"]
        payloads = list(tf.data.TFRecordDataset(str(moved / listed["path"])).as_numpy_iterator())
        assert len(payloads) == listed["records"]
        for payload in payloads:
            value = {
                key.removeprefix("image/"): getattr(feature, feature.WhichOneof("kind")).value[0]
                for key, feature in tf.train.Example.FromString(payload).features.feature.items()
            }
            assert tf.io.decode_jpeg(value["encoded"]).shape == (80, 107, 3)
            assert value["height"] == 80
            assert value["width"] == 107
            assert value["format"] == b"jpeg"
            assert manifest["classes"][value["class/label"]] == value["class/text"].decode()
            assert value["filename"].startswith(value["class/text"] + b"/")
            assert len(value["id"]) == 32


def test_classes_are_mixed_across_and_within_shards(tmp_path, root):
    helpers.shard(helpers.make_source(tmp_path / "source", each=150), root)
    train = datasets.load(str(root)).shards("train")
    assert len(train) == 8
    for stored in train:
        labels = [record.labels[0] for record in shards.read(str(root), stored)]
        assert min(collections.Counter(labels)[label] for label in range(3)) > len(labels) / 5
        assert labels != sorted(labels)


def test_a_class_that_is_wholly_unreadable_leaves_no_gap_in_the_labels(source, root):
    helpers.put(source / "amber/bad.jpg", b"")
    result = helpers.shard(source, root)
    assert result["classes"] == ["blue", "green", "red"]
    assert result["decoded"] == 121
    numbers = {(record.texts[0], record.labels[0]) for record in helpers.records(root)}
    assert numbers == {("blue", 0), ("green", 1), ("red", 2)}


def test_too_many_unreadable_files_fail_the_step_and_publish_nothing(source, root):
    for number in range(10):
        helpers.put(source / f"red/bad{number}.jpg", bytes([number]))
    with pytest.raises(InputError, match=r"(?s)10 of 130 .*max_rejected.*red/bad0\.jpg"):
        helpers.shard(source, root)
    assert datasets.previous(str(root)) is None
    assert helpers.shard(source, root, {"data.max_rejected": 0.1})["decoded"] == 0


def test_shard_rechecks_the_id_of_what_it_reads(source, root):
    run = helpers.start(root, "shard", source)
    scan(run)
    helpers.put(source / "red/0.png", helpers.picture("other"))
    (source / "red/2.png").unlink()
    helpers.put(source / "red/late.png", helpers.picture("late"))
    assert shard(run).counts.written == 118
    index = helpers.index(root)
    assert index["red/0.png"].reason == "unreadable: it changed after the scan"
    assert index["red/2.png"].reason == "unreadable: No such file or directory"
    assert helpers.shard(source, root)["decoded"] == 2


def test_files_that_keep_their_stamp_are_trusted_and_all_others_hashed_again(source, root):
    for number in range(3):
        helpers.put(source / f"red/{number}.bmp", helpers.picture(f"red {number}", format="BMP"))
    helpers.put(source / "blue/a.bmp", helpers.picture("blue", format="BMP"))
    shutil.copytree(source / "blue", swapped := source.parent / "swapped")
    helpers.put(swapped / "a.bmp", helpers.picture("swapped", format="BMP"))
    time.sleep(2.1)  # A younger file gets no stamp.
    run = helpers.start(root, "shard", source)
    listing = listings.load(str(root), scan(run).listing)

    stamps = listings.stamps_of(listing, str(root))
    stamped = listing.examples.take(listing.images.rows).with_column("stamp", stamps)
    for file in Examples.read("", "", stamped.encode()):
        assert file._replace(id="not looked at").read_original(listing.base, str(root))

    before = (source / "red/0.bmp").stat()
    helpers.put(source / "red/0.bmp", helpers.picture("other", format="BMP"))
    os.utime(source / "red/0.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    (source / "red/1.bmp").touch()
    (source / "blue").rename(source.parent / "earlier")
    swapped.rename(source / "blue")
    time.sleep(2.1)
    shard(run)
    changed = {
        path for path, file in helpers.index(root).items() if "after the scan" in file.reason
    }
    assert changed == {"red/0.bmp", "blue/a.bmp"}


def test_a_replacement_with_the_same_size_and_modification_time_is_noticed(source, root):
    file = helpers.put(source / "red/a.bmp", helpers.picture(1, format="BMP"))
    helpers.shard(source, root)
    helpers.shard(source, root)  # By now the files are old enough for their ids to be remembered.
    before = file.stat()
    file.write_bytes(helpers.picture(2, format="BMP"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert helpers.shard(source, root)["decoded"] == 1


@pytest.mark.slow
def test_worker_processes_write_the_same_dataset_as_threads(source, tmp_path):
    options = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    by_processes = helpers.shard(source, tmp_path / "a", {"beam.options": options})
    assert by_processes["id"] == helpers.shard(source, tmp_path / "b")["id"]


def test_a_root_inside_the_source_is_no_class(source):
    first = helpers.shard(source, source / "shardline-root")
    assert helpers.shard(source, source / "shardline-root")["id"] == first["id"]

"""Folders, globs, archives and TFRecords."""

import gzip
import io
import os
import shutil
import tarfile
import unicodedata
import zipfile

import pytest

from shardline import InputError
from shardline.datasets import listing as listings
from shardline.settings import Data
from tests import helpers
from tests.helpers import picture, put


def tree(folder, *paths):
    for path in paths:
        put(folder / path, picture(path))
    return folder


def scanned(source, root, **settings):
    """Each file's label and given split, or why it is left out."""
    found = listings.scan(str(source), str(root), Data(validation=0, test=0, **settings))
    return {e.path: e.reason if e.outcome else (e.label, e.split) for e in found.examples}


@pytest.mark.parametrize(
    "names",
    [
        ("Training", "VAL", "Testing"),
        ("train", "valid", "test"),
        ("seg_train/seg_train", "seg_val", "seg_test/seg_test"),
    ],
)
def test_split_folders_go_by_their_usual_names(tmp_path, root, names):
    expected = {
        f"{name}/{label}/2024/1.png": (label, split)
        for name, split in zip(names, ("train", "validation", "test"), strict=True)
        for label in ("cat", "dog")
    }
    assert scanned(tree(tmp_path / "source", *expected), root) == expected


def test_a_class_may_be_called_train(tmp_path, root):
    source = tree(tmp_path / "source", "train/1.png", "train/steam/2.png", "bus/1.png")
    assert {value[0] for value in scanned(source, root).values()} == {"train", "bus"}


def test_unlabelled_test_images_are_ignored_and_pointed_out(tmp_path, root):
    source = helpers.make_source(tmp_path / "source/train").parent
    result = helpers.shard(tree(source, "test/1.png", "test/2.png"), root)
    assert result["counts"]["ignored"] == 2
    assert result["splits"]["test"] > 10
    assert "2 images have no label" in result["notes"][0]


def test_junk_is_ignored_and_counted_also_under_a_hidden_folder(tmp_path):
    junk = [
        ".ipynb_checkpoints/a.png",
        "__MACOSX/cat/._a.png",
        "cat/._x.jpg",
        "cat/Thumbs.db",
        "cat/.DS_Store",
    ]
    source = tree(helpers.make_source(tmp_path / ".cache/source"), *junk)
    result = helpers.shard(source, tmp_path / ".cache/root")
    assert result["classes"] == list(helpers.COLOURS)
    assert result["counts"]["ignored"] == 5
    assert result["counts"]["rejected"] == 0


def test_content_decides_what_is_an_image(source, root):
    for name, format in {
        "a.jpg": "PNG",
        "b.jpg": "BMP",
        "c.jpg": "WEBP",
        "d.JPG": "JPEG",
        "e.jfif": "JPEG",
        "f": "HEIF",
        "g.dat": "AVIF",
    }.items():
        put(source / "red" / name, picture(name, format=format))
    put(source / "red/h.dat", b"something else entirely")
    counts = helpers.shard(source, root)["counts"]
    assert counts["written"] == 127
    assert counts["ignored"] == 1
    assert counts["rejected"] == 0


def test_names_are_literal_and_both_unicode_forms_are_one_class(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    names = [
        "cat/a[1].jpg",
        "cat/why?.png",
        "cat/#1 100%.png",
        f"{composed}/1.png",
        f"{decomposed}/2.png",
    ]
    source = tree(tmp_path / "data [v2]", *names)
    put(source / os.fsdecode(b"cat/caf\xe9.png"), picture("misencoded"))
    root = tmp_path / "out [*]"
    assert helpers.shard(source, root, {"data.test": 0})["classes"] == [composed, "cat"]
    assert {record.filename for record in helpers.records(root)} == {*names, "cat/caf\\xe9.png"}


def test_links_are_followed_and_loops_and_broken_ones_are_named(tmp_path, root):
    source, elsewhere = (
        tree(tmp_path / "source", "cat/1.png"),
        tree(tmp_path / "elsewhere", "1.png"),
    )
    (source / "dog").symlink_to(elsewhere)
    (source / "cat/loop").symlink_to(source)
    (source / "cat/gone.png").symlink_to("nowhere")
    (source / "bird").symlink_to("unmounted")
    os.mkfifo(source / "cat/pipe.png")
    assert scanned(source, root) == {
        "cat/1.png": ("cat", "train"),
        "dog/1.png": ("dog", "train"),
        "cat/gone.png": "unreadable: a broken link",
        "bird": "unreadable: a broken link",
        "cat/loop": "unreadable: a link back to a folder above it",
        "cat/pipe.png": "unreadable: not a regular file",
    }


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["1.png", "2.png"], "no class folders"),
        (["train/1.png", "test/1.png", "labels.csv"], "labels.csv"),
    ],
)
def test_a_wrong_layout_is_named(tmp_path, root, paths, message):
    with pytest.raises(InputError, match=message):
        scanned(tree(tmp_path / "source", *paths), root)


def test_globs_choose_files(tmp_path, root, gcs):
    source = tree(tmp_path / "data [v2]", "cat/1.jpg", "cat/2.png", "cat/old/3.jpg", "dog/1.JPG")
    for base in (source, gcs.upload(source, "data [v2]")):
        assert scanned(f"{base}/*/*.jpg", root).keys() == {"cat/1.jpg", "dog/1.JPG"}
    assert len(scanned(f"{source}/**/*.jpg", root)) == 3
    with pytest.raises(InputError, match="matches nothing"):
        scanned(f"{source}/*/*.tiff", root)


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_the_dataset_of_its_folder(source, tmp_path, format):
    put(source / "README.txt", b"about")
    archive = shutil.make_archive(tmp_path / "photos", format, tmp_path, "source")
    result = helpers.shard(archive, tmp_path / "a")
    assert result["counts"] == helpers.shard(source, tmp_path / "b")["counts"]
    packed, loose = (
        {(r.id, r.texts[0], r.encoded) for r in helpers.records(tmp_path / name)} for name in "ab"
    )
    assert packed == loose
    (pack,) = tmp_path.glob("a/unpacked/*.pack")
    written = pack.stat().st_mtime_ns
    assert helpers.shard(archive, tmp_path / "a")["id"] == result["id"]
    assert pack.stat().st_mtime_ns == written


def test_no_entry_or_label_writes_outside_the_root(tmp_path):
    work = tmp_path / "a/b"
    work.mkdir(parents=True)
    names = ["cat/1.png", "dog/1.png", "../../escape.png", f"{tmp_path}/absolute.png"]
    with tarfile.open(work / "photos.tar", "w") as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size = len(picture(name))
            archive.addfile(info, io.BytesIO(picture(name)))
        for name, target in (("cat/outside.png", "/etc/hostname"), ("cat/same.png", "1.png")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    settings = {"data.test": 0, "data.validation": 0, "data.max_rejected": 1}
    helpers.shard(work / "photos.tar", work / "root", settings)
    outcomes = {path: entry.outcome for path, entry in helpers.index(work / "root").items()}
    assert [outcomes[name] for name in (*names, "cat/outside.png", "cat/same.png")] == [
        "written", "written", "ignored", "ignored", "rejected", "duplicate",
    ]  # fmt: skip
    put(
        tree(work, "1.png", "2.png") / "labels.csv",
        b"path,label\n1.png,../../../up\n2.png,/tmp/x\n",
    )
    assert helpers.shard(work / "labels.csv", work / "second", settings)["classes"] == [
        "../../../up",
        "/tmp/x",
    ]
    assert [path.name for path in (*tmp_path.iterdir(), *(tmp_path / "a").iterdir())] == ["a", "b"]


def test_an_archive_that_would_expand_too_far_is_refused_from_its_directory(tmp_path, root):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("cat/1.png", b"x")
        archive.filelist[0].file_size = 3 << 30
    with pytest.raises(InputError, match="expands past the limit"):
        scanned(tmp_path / "bomb.zip", root)


@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
def test_half_an_archive_is_refused(source, tmp_path, root, format):
    archive = shutil.make_archive(tmp_path / "photos", format, source)
    if format == "tar":  # Exactly between two members.
        with tarfile.open(archive) as whole:
            keep = whole.getmembers()[90].offset
    else:
        keep = os.path.getsize(archive) // 2
    os.truncate(archive, keep)
    with pytest.raises(InputError, match="cut short"):
        scanned(archive, root)


def write_records(path, *examples, compression=""):
    import tensorflow as tf

    def feature(value):
        values = value if isinstance(value, list) else [value]
        kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(values[0])]
        return {kind: {"value": values}}

    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for example in examples:
            features = {"feature": {key: feature(value) for key, value in example.items()}}
            writer.write(tf.train.Example(features=features).SerializeToString())


def test_tfrecords_in_each_usual_form(tmp_path, root):
    source = tmp_path / "records"
    write_records(
        source / "train-00000-of-00001",
        {"image": picture(1), "class": 0},
        {"image": picture(2), "label": 1},
    )
    write_records(
        source / "val.tfrec.gz",
        {"image/encoded": picture(3), "image/class/label": 1},
        compression="GZIP",
    )
    write_records(
        source / "test/00.bin",
        {"image/encoded": picture(4), "image/class/label": 7, "image/class/text": b"cat"},
        {"image": picture(5), "label": [0, 1]},
        {"image": picture(6)},
    )
    put(source / "labels.txt", b"\xef\xbb\xbfcat\r\ndog\r\n\r\n")
    expected = {
        "labels.txt": "not a TFRecord file",
        "train-00000-of-00001#1": ("cat", "train"),
        "train-00000-of-00001#2": ("dog", "train"),
        "val.tfrec.gz#1": ("dog", "validation"),
        "test/00.bin#1": ("cat", "test"),
        "test/00.bin#2": "multi-label: 'cat', 'dog'",
        "test/00.bin#3": "no label",
    }
    assert scanned(source, root, multi_label=False) == expected
    assert scanned(source, root)["test/00.bin#2"] == ('["cat", "dog"]', "test")
    assert helpers.shard(source, root, {"data.max_rejected": 0.5})["counts"]["written"] == 4

    put(source / "labels.txt", b"cat\n")
    with pytest.raises(InputError, match=r"has label 1, and labels\.txt names 1"):
        scanned(source, root)
    (source / "labels.txt").unlink()
    assert [label for label, _ in scanned(source / "train-*", root).values()] == ["0", "1"]


@pytest.mark.parametrize(
    "example", [{"image_floats": [0.5] * 784}, {"image": [7] * 784}, {"image_raw": bytes(784)}]
)
def test_raw_pixels_are_refused_by_name(tmp_path, root, example):
    write_records(tmp_path / "mnist.tfrecord", {**example, "label": 1})
    with pytest.raises(InputError, match=r"mnist\.tfrecord seems to hold raw pixels"):
        scanned(tmp_path / "mnist.tfrecord", root)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_tfrecord_file_is_refused(tmp_path, root, pack):
    write_records(
        file := tmp_path / "a.tfrecord", *({"image": picture(n), "label": n % 2} for n in range(9))
    )
    file.write_bytes(pack(file.read_bytes())[:-300])
    with pytest.raises(InputError, match="not a whole file"):
        scanned(file, root)


def test_a_split_of_records_without_labels_is_set_aside_and_not_rejected(tmp_path, root):
    source = tmp_path / "records"
    write_records(
        source / "train.tfrec", *({"image": picture(n), "class": n % 2} for n in range(30))
    )
    write_records(source / "test.tfrec", *({"image": picture(-n)} for n in range(1, 9)))
    result = helpers.shard(source, root)
    assert [result["counts"][n] for n in ("written", "ignored", "rejected")] == [30, 8, 0]
    assert result["splits"]["test"]


def test_real_tfrecords(real_data, root):
    result = helpers.shard(real_data / "tfrecords/tfx_cifar10", root)
    assert result["classes"][0] == "airplane"
    assert result["splits"]["test"] == 128
    assert result["counts"]["written"] == 256
    with pytest.raises(InputError, match="raw pixels"):
        helpers.shard(real_data / "tfrecords/tfx_mnist", root)

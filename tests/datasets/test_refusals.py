"""Sources with no safe reading: the message names the cause, and its advice works."""

import json

import pytest

from shardline import InputError
from tests import helpers
from tests.datasets.downloads import (
    HALVES,
    Read,
    after_following_the_advice,
    images,
    mask,
    pet,
    table,
)
from tests.helpers import picture, put

COCO = {"images": [], "categories": [], "annotations": [{"bbox": [0, 0, 5, 5]}]}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"cat/1.dcm": b"x", "dog/1.dcm": b"y"}, "DICOM files.*\n.*dcmj2pnm"),
        ({"cat/IM01": bytes(128) + b"DICM"}, "DICOM"),
        ({"cat/1.nii.gz": b"x"}, "NIfTI"),
        ({"train/images/1.jpg": picture(1), "train/labels/1.txt": b"0 .5 .5 .1 .1"}, "YOLO"),
        ({"JPEGImages/1.jpg": picture(1), "Annotations/1.xml": b"<a/>"}, "Pascal VOC"),
        ({"train/1.jpg": picture(1), "train/a.json": json.dumps(COCO).encode()}, "COCO"),
        ({"images/1.png": picture(1), "masks/1.png": mask(1)}, "images and their masks"),
    ],
)
def test_what_is_not_read_is_named(folder, files, words):
    for path, data in files.items():
        put(folder / path, data)
    with pytest.raises(InputError, match=words):
        Read(folder)


@pytest.mark.parametrize(
    ("path_of", "words"),
    [
        (lambda n: f"photos/{pet(n)}/{n}.jpg", "one level too high"),
        (lambda n: f"v1/{('train', 'test')[n < 12]}/{pet(n)}/{n}.jpg", "one level too high"),
        (lambda n: f"{pet(n)}/{('train', 'test')[n < 12]}/{n}.jpg", "splits inside its classes"),
        (lambda n: f"{'train' if n % 2 == 0 < n else 'test'}/{pet(n)}/{n}.jpg", "anomaly"),
    ],
)
def test_a_refusal_ends_with_a_command_that_works(folder, root, path_of, words):
    images(folder, path_of)
    assert after_following_the_advice(folder, root, words).class_counts == HALVES


@pytest.mark.parametrize(
    ("header", "row_of", "words", "classes"),
    [
        ("file,animal", lambda n: [pet(n)], "no label column", 2),
        ("file,label,set", lambda n: [pet(n), n % 5], "is not a split", 2),
        ("file,label", lambda n: [pet(n) * (n > 9)], "no label", 2),
        ("file,label,split", lambda n: [n // 10, ("train", "test")[n // 20]], "barely overlap", 4),
    ],
)
def test_so_does_that_of_a_label_file(folder, root, header, row_of, words, classes):
    images(folder, lambda n: f"upload_{n % 3}/{n}.jpg")
    table(folder / "l.csv", header, lambda n: (f"{n}.jpg", *row_of(n)))
    for source in (folder, folder / "l.csv"):
        assert len(after_following_the_advice(source, root, words).classes) == classes


def test_tables_that_disagree_are_refused_and_ones_that_agree_are_not(folder, root):
    images(folder, lambda n: f"{n}.jpg")
    table(folder / "a.csv", "file,label", lambda n: (f"{n}.jpg", pet(n)))
    table(folder / "b.csv", "file,cat,dog", lambda n: (f"{n}.jpg", 1 - n % 2, n % 2))
    assert Read(folder).classes == HALVES
    table(folder / "b.csv", "file,label", lambda n: (f"{n}.jpg", n % 3))
    assert after_following_the_advice(folder, root, "different labels").class_counts == HALVES


def test_skipping_is_advised_for_a_few_bad_files_and_not_for_most(folder, root):
    file = table(folder / "l.csv", "file,label", lambda n: (f"{n}.jpg", pet(n)))
    images(folder, lambda n: f"{n}.jpg", 10)
    with pytest.raises(InputError, match=r"download is whole.*start\.$"):
        helpers.shard(file, root)
    images(folder, lambda n: f"{n}.jpg", 36)
    assert after_following_the_advice(file, root, "go on without them").left_out == {
        "no such file": 4
    }

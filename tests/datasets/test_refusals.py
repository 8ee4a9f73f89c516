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
        ({"cat/1.NEF": picture(1, format="TIFF")}, "camera RAW"),
        ({"jpg/1.jpg": picture(1), "imagelabels.mat": b"MATLAB"}, "'imagelabels.mat' may hold"),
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
        (lambda n: f"test/{pet(n)}/{n}.jpg", "no training images"),
        (
            lambda n: f"{f'test/{pet(n).title()}s' if n < 12 else f'train/{pet(n)}'}/{n}.jpg",
            "spell",
        ),
        (lambda n: f"{'test/test_' if n < 12 else 'train/'}{pet(n)}/{n}.jpg", "other spellings"),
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


@pytest.mark.parametrize("held_out", [("0", "1"), ("Katze", "Hund")])
def test_classes_that_may_be_the_same_under_other_names_are_never_pooled(folder, root, held_out):
    images(folder, lambda n: f"train/{pet(n)}/{n}.jpg")
    images(folder, lambda n: f"test/{held_out[n % 2]}/{n}.jpg", 12)
    assert after_following_the_advice(folder, root, "barely overlap").class_counts == HALVES
    with pytest.raises(InputError, match="barely overlap"):
        helpers.shard(folder, root)


@pytest.mark.parametrize("inside", ["train", "train/images"])
def test_pooling_is_not_advised_where_the_training_images_only_lack_their_labels(folder, inside):
    images(folder, lambda n: f"{inside}/{n}.jpg")
    images(folder, lambda n: f"val/{pet(n)}/{n}.jpg", 12)
    with pytest.raises(InputError, match=r"training images, such as train/.*CSV file\.$"):
        Read(folder)


def test_a_source_one_level_too_high_is_read_beside_masks(folder):
    images(folder, lambda n: f"photos/{pet(n)}/{n}.jpg")
    for number in range(40):
        put(folder / f"photos/{pet(number)}/{number}_mask.png", mask(number))
    assert Read(folder).classes == HALVES


def test_one_mistyped_split_is_to_be_corrected_and_not_done_without(folder):
    images(folder, lambda n: f"{n}.jpg")
    rows = lambda n: (f"{n}.jpg", pet(n), "tset" if n == 7 else "train")  # noqa: E731
    with pytest.raises(InputError, match=r"row 9: 'tset' is not a split.*nothing\.$"):
        Read(table(folder / "l.csv", "file,label,split", rows))


@pytest.mark.parametrize(
    ("header", "row_of", "words", "classes"),
    [
        ("file,sex,finding", lambda n: ("MF"[n < 9], pet(n)), "'finding'", HALVES),
        (
            "file,mood,cat,dog",
            lambda n: ("ab"[n < 9], int(n < 20), int(n > 20)),
            "columns of 0 and 1",
            {"cat": 20, "dog": 19},
        ),
    ],
)
def test_the_advised_column_gives_the_labels(folder, root, header, row_of, words, classes):
    images(folder, lambda n: f"{n}.jpg")
    table(folder / "l.csv", header, lambda n: (f"{n}.jpg", *row_of(n)))
    assert after_following_the_advice(folder, root, words).class_counts == classes


def test_the_advised_folder_has_the_images(folder, root):
    for name in ("large", "small"):
        images(folder, lambda n, name=name: f"{name}/{n}.jpg")
    file = table(folder / "l.csv", "file,label", lambda n: (f"{n}.jpg", pet(n)))
    assert after_following_the_advice(file, root, "could be in").class_counts == HALVES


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


def test_numbered_exposures_in_file_names_are_no_classes_but_numbered_classes_are(tmp_path):
    images(tmp_path / "good", lambda n: f"exp{n % 6 + 1}_num_{n}.jpg")
    with pytest.raises(InputError, match="If this is one class's folder"):
        Read(tmp_path / "good")
    images(tmp_path / "named", lambda n: f"class{n % 2}_img_{n}.jpg")
    assert Read(tmp_path / "named").classes == {"class0_img": 20, "class1_img": 20}

"""Folders and tables in the shapes that people download: what is read, and what is warned of."""

import contextlib
import csv
import io
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardline import InputError
from shardline.settings import Data, parsing
from shardline.sources.found import globs_matching
from shardline.steps import scanning
from tests import helpers
from tests.datasets.downloads import (
    HALVES,
    Read,
    images,
    mask,
    pet,
    table,
)
from tests.helpers import picture, put


@pytest.mark.parametrize("part", ["upload_{}", "2025-0{}-01/images", "site{}"])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_table_that_covers_the_images_wins_over_their_folders(folder, part, zipped):
    images(folder, lambda n: f"{part.format(1 + n // 20)}/x{n}.jpg")
    table(folder / "meta.csv", "image_id,dx,age", lambda n: (f"x{n}", pet(n), n))
    if zipped:
        shutil.make_archive(folder, "zip", folder)
    read = Read(folder.with_suffix(".zip") if zipped else folder)
    assert read.classes == HALVES
    assert read.columns == ["age"]
    assert "meta.csv" in read.overview.layout


def test_a_competition_s_test_images_and_sample_answers_are_set_aside(folder):
    images(folder, lambda n: f"train_images/{n}.jpg")
    images(folder, lambda n: f"test_images/{n}.jpg", 12)
    for name in ("sample_submission.csv", "test.csv"):
        table(folder / name, "id,label", lambda n: (n, "cat"), range(12))
    table(folder / "train.csv", "id,label", lambda n: (n, pet(n)))
    read = Read(folder)
    assert read.classes == HALVES
    assert {path.split("/")[0] for path in read.images} == {"train_images"}
    assert "12 images are not in 'train.csv'" in read.notes
    (folder / "train_images/3.jpg").unlink()
    assert "test_images/3.jpg" not in Read(folder).images


def test_a_table_in_each_split_s_folder_gives_that_split(folder):
    for split, count in (("train", 30), ("test", 10)):
        images(folder / split, lambda n, split=split: f"{split}{n}.jpg", count)
        rows = ({"file_name": f"{split}{n}.jpg", "label": pet(n)} for n in range(count))
        put(folder / split / "metadata.jsonl", "\n".join(map(json.dumps, rows)).encode())
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.splits["test"] == 10
    assert read.overview.splits_from == {
        "train": "as given",
        "validation": "drawn by content from the given train",
        "test": "as given",
    }


def test_a_table_labels_a_flat_split_beside_class_folders(folder):
    images(folder, lambda n: f"train/{pet(n)}/images/{n}.jpg", 30)
    images(folder, lambda n: f"val/images/v{n}.jpg", 10)
    put(
        folder / "val/notes.txt",
        "".join(f"v{n}.jpg\t{pet(n)}\t0\t0\t9\t9\n" for n in range(10)).encode(),
    )
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.splits["validation"] == 10


@pytest.mark.parametrize(
    ("header", "row_of"),
    [
        ("file,licence,author", lambda n: (("CC0", "CC BY")[n < 9], f"author {n % 3}")),
        ("file,label", lambda n: [n % 2]),
        ("file,animal", lambda n: [pet(n)]),
        ("md5,file", lambda n: [f"{n:032x}"]),
    ],
)
def test_class_folders_stay_the_labels_beside_a_table_that_says_nothing_else(
    folder, header, row_of
):
    images(folder, lambda n: f"{pet(n)}/{n}.jpg")
    order = -1 if header.endswith("file") else 1
    rows = lambda n: (f"{pet(n)}/{n}.jpg", *row_of(n))[::order]  # noqa: E731
    table(folder / "about.csv", header, rows, range(2, 44))
    put(folder / "LICENSE.txt", "".join(f"{pet(n)}/{n}.jpg CC0\n" for n in range(40)).encode())
    read = Read(folder)
    assert read.classes == HALVES
    assert "about.csv" in read.notes + read.overview.layout
    assert set(read.overview.left_out) == {"not an image"}


def test_rows_find_their_files_anywhere_below_but_never_a_namesake(folder):
    images(folder, lambda n: f"part{n % 3}/images/{n}.jpg")
    file = table(folder / "labels.csv", "image,label", lambda n: (f"{n}.jpg", pet(n)))
    assert Read(file).classes == HALVES

    shutil.rmtree(folder)
    images(folder, lambda n: f"{pet(n)}/{n // 2}.jpg", 30)
    images(folder, lambda n: f"thumbs/{n}.jpg")
    table(file, "image,label", lambda n: (f"{pet(n)}/{n // 2}.jpg", pet(n)))
    assert Read(file).overview.left_out == {"no such file": 10}


@pytest.mark.parametrize(
    "path_of",
    [
        lambda n: f"train/{pet(n)}.{n}.jpg",
        lambda n: f"images/{pet(n)}_{n}.jpg",
        lambda n: f"{n:03}-{pet(n)}.jpg",
        lambda n: f"fold_{n % 3}/{pet(n)}/{n}.jpg",
        lambda n: f"train/Batch {'AB'[n < 9]}/{pet(n)}/{n}.jpg",
        lambda n: f"train_images/{pet(n)}/{n}.jpg",
    ],
)
def test_labels_in_names_and_below_folds_are_found_and_test_images_set_aside(folder, path_of):
    images(folder, path_of)
    if "train" in path_of(0):
        images(folder, lambda n: f"test1/{n}.jpg", 7)
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.left_out.get("label conflict") is None
    assert all(image.label in path for path, image in read.images.items())


def test_a_camera_s_names_are_no_labels_and_a_pattern_says_what_is(folder):
    images(folder, lambda n: f"{('IMG', 'DSC')[n % 2]}_{n // 4}_{n}.jpg")
    with pytest.raises(InputError, match=r"no class folders(.|\n)*data\.pattern"):
        Read(folder)
    read = Read(folder, pattern=r"(?P<label>[A-Z]+)_(?P<group>[1-9])_", test=0.4)
    assert read.classes == {"DSC": 18, "IMG": 18}
    assert read.overview.left_out == {"does not match data.pattern": 4}
    assert {len(s) for s in read.splits_by(lambda path: path.split("_")[1]).values()} == {1}


@pytest.mark.parametrize("names", [("colour", "greyscale"), ("large", "small")])
def test_variants_above_the_classes_stay_together(folder, names):
    for number in range(20):
        original = Image.open(io.BytesIO(picture(number)))
        for name, image in zip(names, (original, original.convert("L")), strict=True):
            put(folder / f"{name}/{pet(number)}/{number}.png", helpers.encode(image))
    read = Read(folder, test=0.4)
    assert read.classes == HALVES
    assert {len(s) for s in read.splits_by(lambda path: path.partition("/")[2]).values()} == {1}


def test_one_folder_in_the_test_split_is_no_class(folder):
    images(folder, lambda n: f"train/{pet(n)}/{n}.jpg")
    images(folder, lambda n: f"test/whatever/{n}.jpg", 9)
    read = Read(folder)
    assert read.classes == HALVES
    assert "9 images have no label" in read.notes


@pytest.mark.parametrize(
    ("image", "its_mask"),
    [
        ("{}/{}.jpg", "{}/{}_mask.png"),
        ("{}/{}.jpg", "{}/seg_{}.png"),
        ("{}/images/{}.jpg", "{}/masks/{}.png"),
        ("{}/{}.jpg", "ground_truth/{}/{}.png"),
        ("{}/Imgs/x{}.jpg", "{}/Imgs/x{}.png"),
        ("{}/{}-001.jpg", "{}/{}-001-d.bmp"),
        ("{}/{}.jpg", "{}/{}m.png"),
        ("{}/image_{}.jpg", "{}/mask_{}.png"),
        ("{}/images/{}.jpg", "{}/regions/{}.png"),
        ("{}/{}.jpg", "regions/{}/{}.png"),
        ("{}/{}.jpg", "trimaps/{1}.png"),
        ("{}/{}.jpg", "silhouettes/{1}.png"),
        ("{}/scans/{}.png", "{}/contours/{}.png"),
        ("{}/{}_training.tif", "{}/{}_manual1.gif"),
        ("{0}/c{1}/c{1}_photo/c{1}.bmp", "{0}/c{1}/c{1}_lesion/c{1}_lesion.bmp"),
    ],
)
def test_masks_are_set_aside(folder, image, its_mask):
    images(folder, lambda n: image.format(pet(n), n))
    for number in range(40):
        put(folder / its_mask.format(pet(number), number), mask(number))
    read = Read(folder)
    assert read.classes == HALVES
    assert read.overview.left_out == {"a mask of another image": 40}


def test_flat_pictures_that_are_a_class_and_a_photo_s_second_view_are_no_masks(folder):
    images(folder, lambda n: f"paintings/{n}.jpg", 20)
    images(folder, lambda n: f"paintings/{n}-b.png", 20)
    for number in range(20):
        put(folder / f"drawings/{number}.png", mask(number))
    assert Read(folder).classes == {"drawings": 20, "paintings": 40}


def test_the_magnetic_tiles_as_they_are_downloaded(real_data, folder):
    for row in csv.DictReader((real_data / "tiles/labels.csv").read_text().splitlines()):
        photo, place = real_data / "tiles" / row["path"], folder / row["label"] / "Imgs"
        place.mkdir(parents=True, exist_ok=True)
        (place / photo.name).symlink_to(photo)
        if (its_mask := real_data / "tile_masks" / f"{photo.stem}.png").exists():
            (place / its_mask.name).symlink_to(its_mask)
    read = Read(folder)
    assert {path[-4:] for path in read.images} == {".jpg"}
    assert len(read.images) == 1344


def test_photos_that_are_only_named_as_masks_stay_and_can_be_excluded(folder):
    images(folder, lambda n: f"{('gloves', 'masks')[n % 2]}/{n // 2}.jpg")
    assert Read(folder).classes == {"gloves": 20, "masks": 20}
    assert Read(folder).notes == ""
    images(folder, lambda n: f"gloves/{n}_mask.jpg", 5)
    assert "data.exclude='*_mask*'" in Read(folder).notes
    assert Read(folder, exclude="*_mask*").overview.left_out == {"matches data.exclude": 5}


@pytest.mark.parametrize(
    "glob", ["old", "old/", "*/old/*", "**/old/**", "cat/old", "*.PNG", "cat\\old\\*", "a[1].png"]
)
def test_a_glob_excludes_files_and_folders_at_any_depth(glob):
    assert globs_matching("cat/old/a[1].png", Data(exclude=[glob]))
    assert not globs_matching("cat/golden/a1.jpg", Data(exclude=[glob]))


@pytest.mark.parametrize(
    "copy", ["{}_jpg.rf.{:032x}", "{}_aug{}", "{}_flipped_rot{}", "aug{1}_{0}"]
)
def test_augmented_copies_stay_in_one_split(folder, copy):
    def path_of(number):
        return f"{pet(number // 3)}/{copy.format(f'p{number // 3}', number)}.jpg"

    images(folder, path_of, 90)
    original = {path_of(number): number // 3 for number in range(90)}
    splits = Read(folder, test=0.3).splits_by(original.get)
    assert {len(s) for s in splits.values()} == {1}
    assert len(set.union(*splits.values())) == 3


def test_pictures_that_all_had_one_name_are_not_one_group(folder):
    images(folder, lambda n: f"{pet(n)}/image_jpg.rf.{n:032x}.jpg")
    assert not any(image.group for image in Read(folder).images.values())


def test_a_group_column_is_used_or_suggested_and_a_lopsided_split_is_pointed_out(folder):
    images(folder, lambda n: f"{n}.jpg", 60)

    def read(title, group_of, **settings):
        rows = lambda n: (f"{n}.jpg", pet(n), group_of(n))  # noqa: E731
        return Read(table(folder / "l.csv", f"img,class,{title}", rows, range(60)), **settings)

    assert read("Subject", lambda n: n // 4).images["9.jpg"].group == "2"
    assert read("Subject", pet).images["9.jpg"].group == ""
    found = read("sender_id", lambda n: n // 4)
    assert found.images["9.jpg"].group == "2"
    assert found.columns == ["sender_id"]
    assert read("sender_id", lambda n: n // 4, group_column="none").images["9.jpg"].group == ""
    for title, each in (("sender_id", 10), ("camera_id", 4)):
        suggested = read(title, lambda n, each=each: n // each)
        assert suggested.images["9.jpg"].group == ""
        assert f"data.group_column={title}" in suggested.notes
    notes = [
        read(
            "sender_id", lambda n, big=big: big if n < 30 else n, group_column="sender_id", test=0.4
        ).notes
        for big in "abcde"
    ]
    assert any(" has 30 of the " in note for note in notes)


def test_images_that_new_groups_move_are_counted_in_a_note(folder, root):
    images(folder, lambda n: f"{n}.jpg")
    file = table(folder / "l.csv", "img,class,farm", lambda n: (f"{n}.jpg", pet(n), n // 4))
    helpers.shard(file, root)
    result = helpers.shard(file, root, {"data.group_column": "farm"})
    assert f"{result['changes']['moved']} images moved to another split" in result["notes"][-1]


WORDS = ["train", "test", "images", "masks", "fold_1", "cat", "dog", "color", "unknown", "2024"]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.sampled_from(WORDS), max_size=4), min_size=1, max_size=8),
    st.sampled_from(["", "1.png,cat\n2.png,dog", "id,label\n1,a\n2,b;a\n3,", "a,b\n1,2", "[1]"]),
)
def test_any_tree_is_read_with_every_file_accounted_for_or_is_refused(
    tmp_path_factory, folders, rows
):
    folder = tmp_path_factory.mktemp("tree") / "source"
    for at, parts in enumerate(folders):
        images(folder, lambda n, at=at, parts=parts: "/".join([*parts, f"{at + n}.png"]), 2)
    put(folder / "labels.csv", rows.encode())
    with contextlib.suppress(InputError):
        read = Read(folder)
        assert read.overview.found >= len(list(folder.rglob("*.*")))
        assert all(image.label and image.split for image in read.images.values())


def test_a_dry_run_says_what_was_understood_and_writes_nothing(source, root, tmp_path):
    archive = shutil.make_archive(tmp_path / "photos", "zip", source)
    before = set(tmp_path.rglob("*"))
    shown = helpers.cli("run", archive, "--root", root, "--dry-run").stdout
    assert "120 images; class folders" in shown
    assert "3: blue (40), green (40), red (40)" in shown
    assert "test; drawn by content" in shown
    assert set(tmp_path.rglob("*")) == before


def test_the_real_label_files(real_data, root):
    def preview(name, **changes):
        return scanning.preview(str(real_data / name), str(root), parsing.build({"data": changes}))

    lists, marks, both = map(preview, ("scenes/lists.csv", "scenes/one_hot.csv", "scenes"))
    assert lists.task == "multi_label"
    assert lists.classes == ["desert", "mountains", "sea", "sunset", "trees"]
    assert lists.class_counts == marks.class_counts == both.class_counts
    assert "share a 'sender_id' are treated as a group" in " ".join(preview("clothing").notes)
    grouped = preview(
        "clothing/images.csv", group_column="sender_id", ignore_labels="Not sure,Skip"
    )
    assert len(grouped.classes) == 18
    assert grouped.splits_from["test"] == "drawn by group"

"""Copies and relatives are one unit."""

import collections
import io

import pytest
from PIL import Image

from shardline.base.errors import NeedsChoice
from shardline.datasets import dataset as datasets
from shardline.imaging import likeness
from shardline.table import images as distinct
from tests import helpers
from tests.datasets.downloads import HALVES, Read, images, pet
from tests.evaluation import patterns
from tests.helpers import put

SIZE = {"data.image_size": 40, "data.test": 0.2}


def with_copies(source, qualities, each=20):
    for name in ("cat", "dog"):
        for number in range(each):
            for quality in qualities:
                data = patterns.picture(name, number, "JPEG", quality=quality)
                put(source / name / f"{number}x{quality}.jpg", data)
    return source


def splits_by(root, name_of):
    found = collections.defaultdict(set)
    for path, image in helpers.index(root).items():
        if image.outcome == "written":
            found[name_of(path)].add(image.split)
    return found


def picture_of(path):
    return path.partition("x")[0]


def splits(root):
    return {path: image.split for path, image in helpers.index(root).items()}


@pytest.mark.parametrize("qualities", [(60, 75, 90), range(60, 100, 5)])
def test_the_copies_of_a_picture_share_a_split_a_fold_and_a_group(tmp_path, root, qualities):
    result = helpers.shard(with_copies(tmp_path / "source", qualities), root, SIZE)
    assert {len(found) for found in splits_by(root, picture_of).values()} == {1}
    assert result["near_duplicates"] == 0
    assert result["decoded"] == 40 * len(qualities)
    assert f"{40 * len(qualities)} images have a copy" in " ".join(result["notes"])
    written = datasets.load(str(root)).images("train", "validation", "test")
    assert len(set(written.values("group"))) == 40
    assert len(set(distinct.fold_hashes(written))) == 40


@pytest.mark.slow
def test_the_score_counts_pictures_and_the_next_run_is_not_locked_out(tmp_path, root):
    source, settings = with_copies(tmp_path / "source", (60, 75, 90), 30), patterns.SETTINGS | SIZE
    evaluation = helpers.run(source, root, settings)["evaluation"]
    assert evaluation["groups"] == evaluation["count"] / 3
    assert helpers.run(source, root, settings)["status"] == "unchanged"
    with_copies(source, (60, 75, 90), 33)
    ended = helpers.run(source, root, settings)
    assert ended["status"] == "promoted"
    assert ended["evaluation"]["comparisons"][0]["count"] == ended["evaluation"]["count"]


def test_a_new_copy_joins_the_old_image_which_stays_also_when_the_other_has_gone(tmp_path, root):
    source = with_copies(tmp_path / "source", [90])
    helpers.shard(source, root, SIZE)
    before = splits(root)
    for path in before:
        smaller = Image.open(io.BytesIO((source / path).read_bytes())).resize((36, 36))
        put(source / path.replace("x90.jpg", "xsmall.png"), helpers.encode(smaller))
    assert helpers.shard(source, root, SIZE)["changes"]["moved"] == 0
    assert {len(found) for found in splits_by(root, picture_of).values()} == {1}
    for path in before:
        (source / path).unlink()
    assert helpers.shard(source, root, SIZE | {"data.allow_shrink": True})["changes"]["moved"] == 0


def test_every_leak_across_given_splits_is_found_however_many_copies(tmp_path, root):
    source = with_copies(tmp_path / "source/train", range(60, 95, 5)).parent
    with_copies(source / "test", [95])
    assert helpers.shard(source, root, SIZE)["near_duplicates"] >= 40


def test_known_copies_are_no_crowd():
    assert likeness.find_copies([7], [7] * 8) == {}
    assert list(likeness.find_copies([7], [7] * 8, ["one picture"] * 8)) == [0]


@pytest.mark.parametrize("each", [15, 60])
def test_parts_that_all_look_alike_are_not_one_unit(tmp_path, root, each):
    for name in ("good", "bad"):
        for number in range(each):
            data = patterns.picture(name, 0, "JPEG", quality=95, comment=str(number))
            put(tmp_path / "source" / name / f"{number}.jpg", data)
    helpers.shard(tmp_path / "source", root, SIZE)
    assert not any(image.group for image in helpers.index(root).values())


def in_folders(source, folder, groups=4, start=0):
    for at, name in enumerate(("ill", "well")):
        for number in range(start, start + 5 * groups):
            inner = folder.format(100 * at + number % groups)
            put(source / name / inner / f"{number}.png", helpers.picture((name, number)))
    return source


@pytest.mark.parametrize(("folder", "groups"), [("patient_{}", 4), ("P{:03}", 8), ("7{}", 20)])
def test_a_folder_for_each_patient_is_a_group_and_each_class_is_in_each_split(
    tmp_path, root, folder, groups
):
    result = helpers.shard(
        in_folders(tmp_path / "source", folder, groups), root, {"data.test": 0.1}
    )
    assert {len(found) for found in splits_by(root, lambda p: p.split("/")[1]).values()} == {1}
    assert [len(found) for found in splits_by(root, lambda p: p.split("/")[0]).values()] == [3, 3]
    assert "treated as a group" in result["notes"][0]


@pytest.mark.parametrize(("folder", "groups"), [("batch_{}", 12), ("P{}", 3), ("patient_{}", 2)])
def test_folders_that_only_pack_or_are_too_few_are_no_groups(tmp_path, root, folder, groups):
    helpers.shard(in_folders(tmp_path / "source", folder, groups), root)
    assert not any(image.group for image in helpers.index(root).values())


def test_groups_that_are_found_later_move_no_image_and_say_so(tmp_path, root):
    source = in_folders(tmp_path / "source", "patient_{}", 8)
    helpers.shard(source, root, {"data.group_column": "none"})
    before = splits(root)
    result = helpers.shard(in_folders(source, "patient_{}", 8, start=1000), root)
    assert before.items() <= splits(root).items()
    assert "a new --root places whole groups" in " ".join(result["notes"])
    assert all(image.group for image in helpers.index(root).values())


def test_new_patients_move_no_old_one(tmp_path, root):
    source = in_folders(tmp_path / "source", "patient_{}", 3)
    helpers.shard(source, root)
    result = helpers.shard(in_folders(source, "patient_{}", 20, start=1000), root)
    assert result["changes"]["moved"] == 0
    assert {len(found) for found in splits_by(root, lambda p: p.split("/")[1]).values()} == {1}


@pytest.mark.parametrize(
    ("name", "is_group"),
    [
        ("video{group:02}_frame{number:04}", True),
        ("walk-{letter}_frame_{number}", True),
        ("xray_patient{group}_{number}_front", True),
        ("P{group:03}_view{number}", True),
        ("{group}_eye{number}", True),
        ("walk-{letter}/frame{number}", True),
        ("CNV-10{group}-{number}", True),
        ("IMG_202401{group:02}_{number:06}", False),
        ("cam{group}_{number}", False),
        ("img_{group}{number}", False),
    ],
)
def test_a_patient_or_a_clip_in_the_name_is_a_group(folder, name, is_group):
    def path_of(number):
        group = number // 4
        stem = name.format(group=group + 1, letter=chr(97 + group), number=number)
        return f"{pet(group)}/{stem}.jpg"

    images(folder, path_of, 96)
    read = Read(folder)
    groups = [read.images[path_of(number)].group for number in range(96)]
    assert len(set(groups)) == (24 if is_group else 1)
    assert groups[::4] == groups[3::4]


@pytest.mark.parametrize("outer", ["patient_{}", "88{:02}"])
def test_classes_inside_patients(folder, root, outer):
    images(folder, lambda n: f"{outer.format(n // 4)}/{pet(n)}/{n}.jpg")
    if outer.startswith("patient"):
        read = Read(folder).overview
    else:
        with pytest.raises(NeedsChoice, match="several ways") as asked:
            Read(folder)
        read = Read(folder, pattern=asked.value.ways[0]["data.pattern"]).overview
    assert read.class_counts == HALVES
    assert read.splits_from["test"] == "drawn by group"

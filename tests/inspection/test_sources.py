"""The layouts in which good parts come."""

import pytest

from shardline import InputError
from shardline.settings import parsing
from shardline.steps import scanning
from tests.datasets.downloads import mask
from tests.helpers import picture, put


def read(folder, paths, settings=None):
    for path in paths:
        is_mask = "mask" in path.lower() or "ground_truth" in path
        put(folder / "source" / path, mask(path) if is_mask else picture(path))
    return scanning.preview(
        str(folder / "source"), str(folder / "root"), parsing.build(settings or {})
    )


def numbered(*patterns, count=40):
    return [pattern.format(number) for pattern in patterns for number in range(count)]


@pytest.mark.parametrize(
    ("paths", "settings", "counts"),
    [
        (numbered("Free/{}.jpg"), {}, {"Free": 40}),
        (numbered("good/monday/{}.jpg", "good/tuesday/{}.jpg"), {}, {"good": 80}),
        (numbered("{}.jpg"), {"review.normal": "ok"}, {"ok": 40}),
        (numbered("images/{}.jpg"), {"review.normal": "ok"}, {"ok": 40}),
        (numbered("left_{}.jpg", "right_{}.jpg"), {"review.normal": "ok"}, {"ok": 80}),
        (numbered("train/good/{}.jpg", "test/unknown/{}.jpg"), {}, {"good": 40}),
        (
            numbered(
                "train/good/{}.png",
                "test/good/{}.png",
                "test/cut/{}.png",
                "test/hole/{}.png",
                "ground_truth/cut/{}_mask.png",
            ),
            {},
            {"cut": 40, "good": 80, "hole": 40},
        ),
    ],
    ids=["one class", "batches", "flat", "images", "cameras", "unlabelled test", "MVTec AD"],
)
def test_good_parts_are_read_with_a_note(tmp_path, paths, settings, counts):
    found = read(tmp_path, paths, settings)
    assert found.class_counts == counts
    assert "taken for good parts" in found.notes[-1]


@pytest.mark.parametrize("below", ["", "Data/Images"])
def test_visa_as_it_is_published(tmp_path, below):
    good = numbered("Data/Images/Normal/{:04}.JPG", count=60)
    bad, masks = (
        numbered(f"Data/{p}", count=20)
        for p in ("Images/Anomaly/{:03}.JPG", "Masks/Anomaly/{:03}.png")
    )
    kinds = ["melded", '"chunk missing,foreign particles"']
    rows = [f"source/{path},normal," for path in good]
    rows += [
        f"source/{p},{kinds[n % 2]},source/{m}"
        for n, (p, m) in enumerate(zip(bad, masks, strict=True))
    ]
    put(tmp_path / "source/image_anno.csv", "\n".join(["image,label,mask", *rows]).encode())
    for path in good + bad + masks:
        put(tmp_path / "source" / path, mask(path) if path in masks else picture(path))
    found = scanning.preview(
        str(tmp_path / "source" / below), str(tmp_path / "root"), parsing.build({})
    )
    counts = {name.lower(): count for name, count in found.class_counts.items()}
    assert (found.task, counts.pop("normal"), sum(counts.values())) == ("single_label", 60, 20)
    assert "taken for the normal class" in found.notes[-1]
    if not below:
        assert "data.label_column=any" in str(found.notes)
        kinds = parsing.build({"data.label_column": "any"})
        found = scanning.preview(str(tmp_path / "source"), str(tmp_path / "root"), kinds)
        assert found.class_counts["melded"] == 10


def test_names_that_give_the_normal_class_and_others_are_still_labels(tmp_path):
    found = read(tmp_path, numbered("ok_{}.jpg", "dent_{}.jpg"), {"review.normal": "ok"})
    assert found.class_counts == {"dent": 40, "ok": 40}


def test_two_classes_that_both_sound_normal_leave_it_open(tmp_path):
    assert not read(tmp_path, numbered("good/{}.jpg", "normal/{}.jpg", "poor/{}.jpg")).notes


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (numbered("{}.jpg"), "all good parts, set review.normal=good"),
        (numbered("images/{}.jpg"), "review.normal=good"),
        (numbered("train/good/{}.jpg", "test/OK/{}.jpg", "test/cut/{}.jpg"), "'OK' would count as"),
    ],
)
def test_what_may_not_be_good_parts_is_not_taken_for_them(tmp_path, paths, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, paths)

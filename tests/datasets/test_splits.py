import collections
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline.datasets import splits
from shardline.records.datasets import SPLITS
from shardline.settings import Data
from shardline.table.examples import Example, Examples, content_id
from shardline.table.images import Images
from tests import helpers


def by_hash(key, validation, test):
    return SPLITS[splits.by_position(np.array(splits.position(key)), validation, test)]


def test_the_rule_is_pinned_because_changing_it_would_move_users_images():
    assert splits.position("shardline") == 0.26133065683672074
    chosen = [by_hash(content_id(bytes([number])), 0.25, 0.25) for number in range(24)]
    assert (
        "".join(name[:2] for name in chosen) == "trvatrtrtetrvatrtevatetevavatrvatetetevatrvatrte"
    )


def test_fractions_hold_over_many_images():
    counts = collections.Counter(by_hash(str(number), 0.1, 0.2) for number in range(20_000))
    assert counts["test"] == pytest.approx(4000, rel=0.05)
    assert counts["validation"] == pytest.approx(2000, rel=0.05)


@given(st.text(), st.floats(0, 0.45), st.floats(0, 0.45), st.floats(0, 0.45))
def test_changing_one_fraction_leaves_the_other_split_alone(key, fixed, before, after):
    assert len({by_hash(key, share, fixed) == "test" for share in (before, after)}) == 1
    assert len({by_hash(key, fixed, share) == "validation" for share in (before, after)}) == 1


@given(st.permutations(["train", "validation", "test"]), st.integers(2, 3))
def test_an_image_given_in_two_splits_stays_in_test_or_else_validation(order, copies):
    given = Examples.collect(
        Example(f"{split}/a.jpg", content_id(b"same"), "cat", given_split=split)
        for split in order[:copies]
    )
    distinct = Images.among(given)
    images = list(splits.assign_splits(given, distinct, Data(validation=0.45, test=0.45))[0])
    expected = "test" if "test" in order[:copies] else "validation"
    assert {image.split for image in images} == {expected}
    assert images[distinct.rows[0]].path == f"{expected}/a.jpg"


def test_no_image_changes_split_when_data_is_added_renamed_and_moved(tmp_path):
    source = helpers.make_source(tmp_path / "source", each=167)
    helpers.shard(source, tmp_path / "first")
    before = {entry.id: entry.split for entry in helpers.index(tmp_path / "first").values()}
    helpers.make_source(source, each=34, start=167)
    moved = shutil.move(source, tmp_path / "elsewhere")
    (moved / "red/0.png").rename(moved / "red/renamed.png")
    helpers.shard(moved, tmp_path / "second")
    after = {entry.id: entry.split for entry in helpers.index(tmp_path / "second").values()}
    assert len(before) == 501
    assert len(after) == 603
    assert before.items() <= after.items()


def test_training_images_supply_only_the_splits_that_were_not_given(tmp_path, root):
    helpers.make_source(tmp_path / "source/train")
    helpers.make_source(tmp_path / "source/test", each=3)
    result = helpers.shard(tmp_path / "source", root)
    placed = {(path.split("/")[0], entry.split) for path, entry in helpers.index(root).items()}
    assert placed == {("train", "train"), ("train", "validation"), ("test", "test")}
    assert "Taken from the training images, as none was given: validation (10%)." in result["notes"]


def test_images_that_a_new_fraction_moves_are_reported(source, root):
    before = helpers.shard(source, root)["splits"]["test"]
    result = helpers.shard(source, root, {"data.test": 0.5})
    moved = result["splits"]["test"] - before
    assert any(note.startswith(f"{moved} images moved") for note in result["notes"])
    assert result["decoded"] == 0

"""The champion, scored on this week's images."""

import csv
import shutil
from pathlib import Path

import pytest

from shardline import InputError
from shardline.registry import journal
from shardline.steps import evaluating
from tests import helpers
from tests.helpers import COLOURS, make_source


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weekly")
    source = make_source(folder / "source", size=(48, 40))
    helpers.run(source, folder / "root", helpers.QUICK | {"data.rename_labels": {"rot": "red"}})
    helpers.train(folder / "root", helpers.LINEAR | {"train.learning_rate": 1e-9})
    return source, folder / "root"


def scored(root, source):
    return evaluating.evaluate_source(helpers.start(root, "evaluate", source))


def test_only_new_images_count_every_file_is_accounted_for_and_the_root_stays(trained, tmp_path):
    source, root = trained
    week = make_source(tmp_path / "week", 5, COLOURS | {"grey": (99, 99, 99)}, size=(48, 40))
    (week / "red").rename(week / "rot")
    seen = [path for path, image in helpers.index(root).items() if image.split == "train"]
    shutil.copy(source / seen[0], week / "blue/seen.png")
    again = helpers.encode(helpers.decode((source / seen[1]).read_bytes()).astype("uint8"), "BMP")
    helpers.put(week / "blue/again.bmp", again)
    helpers.put(week / "green/broken.jpg", b"junk")
    before = helpers.contents(root)

    result = helpers.cli_json("evaluate", week, "--root", root)
    assert result["count"] == 20
    assert result["accuracy"] == 0.75
    assert result["seen"] == 0
    assert result["source"]["left_out"] == {"other_classes": 0, "seen": 1, "similar": 1}
    assert "does not know 'grey'" in result["source"]["notes"][-1]
    assert result["model"] == helpers.cli_json("status", "--root", root)["champion"]
    (broken,) = csv.DictReader(Path(result["findings"]).read_text().splitlines())
    assert broken["finding"] == "rejected"
    assert broken["path"] == "green/broken.jpg"
    assert "Scored on new images" in Path(result["report"]).read_text()
    after = helpers.contents(root)
    assert {p: after[p] for p in after if p.parent != Path(result["report"]).parent} == before
    assert journal.last_evaluation(str(root), result["model"]).count != 20


def test_one_class_is_enough_and_a_drop_brings_advice(trained, tmp_path):
    week = make_source(tmp_path / "week", 12, {"red": COLOURS["blue"]})
    result = scored(trained[1], week)
    assert result.count == 12
    assert result.accuracy == 0
    assert result.next_steps[0].command.startswith(f"shardline run {trained[0]} --root")


def test_a_source_that_could_say_nothing_is_refused(trained, tmp_path):
    source, root = trained
    for path, image in helpers.index(root).items():
        if image.split == "train":
            helpers.put(tmp_path / "old" / path, (source / path).read_bytes())
    with pytest.raises(InputError, match="was trained or validated on all"):
        scored(root, tmp_path / "old")
    with pytest.raises(InputError, match=r"has the labels 'cat'.*data\.rename_labels"):
        scored(root, make_source(tmp_path / "cats", 2, {"cat": (9, 9, 9)}))

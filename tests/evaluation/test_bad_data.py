"""Whatever happens to the data, what is served after the next run is no worse."""

import csv
import shlex
import shutil

import pytest

from shardline import InputError
from shardline.registry import champion
from shardline.steps import evaluating, promoting, training
from tests import helpers
from tests.evaluation import patterns
from tests.evaluation.patterns import SETTINGS, add, files, move, served_recall

CLASSES = ("one", "two", "three", "four", "five", "six")
UNTRAINED = {**helpers.LINEAR, "train.learning_rate": 1e-9}


class Plant:
    """A source of six classes, and a root whose champion was trained on it."""

    def __init__(self, folder, each):
        self.source, self.root, self.each = folder / "source", folder / "root", each

    def run(self, settings=None):
        return helpers.run(self.source, self.root, SETTINGS | (settings or {}))

    def refusal(self):
        before = helpers.stored_files(self.root)
        with pytest.raises(InputError, match="changed suspiciously") as caught:
            self.run()
        assert helpers.stored_files(self.root) == before, "nothing was sharded or trained"
        return caught.value

    def least_recall(self):
        return min(served_recall(self.root, name) for name in CLASSES)

    def remove(self, name, share):
        for path in files(self.source / name, share):
            path.unlink()

    def swap(self, share=1.0):
        ones, twos = (files(self.source / name, share) for name in CLASSES[:2])
        move(ones, self.source / "two")
        move(twos, self.source / "one")


def larger(size):
    return pytest.param(size, marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=[40, larger(150)])
def first_run(request, tmp_path_factory):
    plant = Plant(tmp_path_factory.mktemp("plant"), request.param)
    for name in CLASSES:
        add(plant.source / name, name, range(plant.each))
    assert plant.run()["status"] == "promoted"
    assert plant.least_recall() >= 0.9
    return plant


@pytest.fixture
def plant(first_run, tmp_path):
    shutil.copytree(first_run.root.parent, tmp_path / "plant")
    return Plant(tmp_path / "plant", first_run.each)


def test_a_class_that_failed_to_copy(plant):
    plant.remove("three", 1 - 3 / plant.each)
    expected = f"'three' had {plant.each} images: {plant.each - 3} are missing, such as 'three/"
    assert expected in str(plant.refusal())


def test_a_fifth_missing_on_each_of_four_runs(plant):
    for _ in range(4):
        for name in CLASSES:
            plant.remove(name, 0.19)
        assert "missing" in str(plant.refusal())


def test_two_swapped_folders(plant):
    plant.swap()
    assert f"'one' had {plant.each} images: {plant.each} are now 'two'" in str(plant.refusal())
    plant.swap()
    add(plant.source / "six", "six", [1000])
    assert plant.run()["status"] == "promoted", "a refusal leaves nothing behind"
    assert plant.least_recall() >= 0.9


@pytest.mark.parametrize("name", ["Three", "three (1)", "threes", "three_new"])
@pytest.mark.parametrize("are_new", [False, True])
def test_half_a_class_in_a_folder_with_a_like_name(plant, name, are_new):
    if are_new:
        add(plant.source / name, "three", range(1000, 1000 + plant.each))
    else:
        move(files(plant.source / "three", 0.5), plant.source / name)
    assert f"The new class {name!r}" in str(plant.refusal())


def test_a_new_class_that_takes_nearly_half_of_each_old_one(plant):
    for name in CLASSES:
        move(files(plant.source / name, 0.45), plant.source / "misc")
    assert "are now 'misc'" in str(plant.refusal())


@pytest.mark.slow
def test_a_new_class_of_new_images_that_look_like_the_old_ones(plant):
    for name in CLASSES:
        add(plant.source / "misc", name, range(1000, 1000 + plant.each))
    unweighted = plant.run({"train.class_weights": "none"})
    assert unweighted["status"] == "kept"
    assert "now that it can also answer 'misc'" in unweighted["reason"]
    plant.run()
    assert plant.least_recall() >= 0.9


def test_new_images_in_swapped_folders_that_outnumber_the_old(plant):
    for kind, name in (("one", "two"), ("two", "one")):
        add(plant.source / name, kind, range(1000, 1000 + 3 * plant.each))
    ended = plant.run()
    assert ended["evaluation"]["comparisons"][0]["difference"] > 0, "by the new data it is better"
    assert ended["status"] == "kept"
    assert "that the champion was accepted on" in ended["reason"]
    assert plant.least_recall() >= 0.9


def test_a_few_percent_lost_each_run_are_stopped_once_they_add_up(plant):
    statuses = []
    with pytest.raises(InputError, match=r"'three' has lost .* over several runs"):  # noqa: PT012
        for _ in range(4):
            plant.remove("three", 0.085)
            statuses.append(plant.run()["status"])
    assert statuses == ["promoted", "promoted"]


def test_images_added_and_a_few_removed_and_corrected_still_promote(plant):
    for name in CLASSES:
        plant.remove(name, 0.03)
        add(plant.source / name, name, range(1000, 1000 + plant.each // 5))
    plant.swap(0.03)
    ended = plant.run()
    assert ended["status"] == "promoted", ended["reason"]
    assert plant.least_recall() >= 0.9


def test_a_real_new_class_still_promotes(plant):
    add(plant.source / "seven", "seven", range(plant.each))
    ended = plant.run()
    assert ended["status"] == "promoted", ended["reason"]
    assert served_recall(plant.root, "seven") >= 0.9


def test_the_printed_command_accepts_that_change_and_no_other(plant):
    plant.swap()
    accepting = patterns.advised_settings(plant.refusal())
    add(plant.source / "six", "six", range(1000, 1003))
    assert helpers.run(plant.source, plant.root, accepting)["status"] == "promoted"
    assert served_recall(plant.root, "two", ["one"]) >= 0.9

    plant.remove("three", 0.5)
    with pytest.raises(InputError, match="'three' had"):
        helpers.run(plant.source, plant.root, accepting)


@pytest.mark.parametrize("first_run", [40], indirect=True)
def test_an_accepted_change_stays_accepted_until_the_champion_changes(plant):
    first = champion.current(str(plant.root)).model
    plant.remove("three", 0.5)
    accepting = patterns.advised_settings(plant.refusal()) | UNTRAINED
    assert helpers.run(plant.source, plant.root, accepting)["status"] == "kept"
    assert plant.run()["status"] == "promoted"
    assert promoting.rollback(str(plant.root)).champion == first
    add(plant.source / "six", "six", [1000])
    plant.refusal()


def test_allowing_losses_does_not_allow_relabelling(plant):
    plant.swap()
    with pytest.raises(InputError, match="are now 'two'"):
        plant.run({"data.allow_shrink": True})


@pytest.mark.slow
def test_the_steps_alone_do_not_get_round_the_guard(tmp_path):
    plant = Plant(tmp_path, 40)
    for name in CLASSES[:3]:
        add(plant.source / name, name, range(plant.each))
    helpers.shard(plant.source, plant.root, SETTINGS)
    good = helpers.train(plant.root, SETTINGS)["model"]
    plant.swap()
    helpers.shard(plant.source, plant.root, SETTINGS)
    promoting.promote_by_hand(str(plant.root), good)
    training.train(helpers.start(plant.root, "train", settings=SETTINGS))
    verdict = evaluating.evaluate(helpers.start(plant.root, "evaluate", settings=SETTINGS)).verdict
    assert not verdict.promote
    assert "40 are now 'two'" in verdict.reason
    helpers.cli(*shlex.split(verdict.reason.split("`")[1])[1:])
    assert served_recall(plant.root, "two", ["one"]) >= 0.9


GIVEN = SETTINGS | {"data.validation": 0}
TRAINED = GIVEN | {
    "model.name": "user_models:centred",
    "train.epochs": 6,
    "train.batch_size": 16,
    "train.augment": "none",
}
"""With no cross-validation, there are no held-out images to make up for missing test images."""


@pytest.mark.parametrize("common", [30, larger(300)])
def test_a_rare_class_that_loses_a_few_test_images_each_run(tmp_path, root, common):
    source, kinds = tmp_path / "source", [f"defect{number}" for number in range(5)]
    add(source / "train/good", "good", range(60))
    add(source / "test/good", "good", range(1000, 1000 + common))
    for kind in kinds:
        add(source / "train/bad", kind, range(10))
        add(source / "test/bad", kind, range(1000, 1002))
    helpers.run(source, root, GIVEN)
    assert served_recall(root, "bad", kinds) >= 0.9
    for kind in kinds[:3]:
        add(source / "train/good", kind, range(2000, 2100))
        ended = helpers.run(source, root, GIVEN)
    assert ended["status"] == "kept"
    assert served_recall(root, "bad", kinds) >= 0.75


@pytest.mark.parametrize("tested", [2, larger(10)])
def test_defects_whose_test_images_are_all_left_out_as_copies(tmp_path, root, tested):
    source, defects = tmp_path / "source", ("crack", "dent")
    add(source / "test/good", "good", range(1000, 1010))
    for name in ("good", *defects):
        add(source / "train" / name, name, range(30))
    for name in defects:
        for number in range(tested):
            copy = patterns.picture(name, number, "JPEG", quality=95)
            helpers.put(source / "test" / name / f"{number}.jpg", copy)
    helpers.run(source, root, TRAINED)
    for name in defects:
        add(source / "train/good", name, range(2000, 2150))
    ended = helpers.run(source, root, TRAINED)
    assert ended["status"] == "kept"
    assert "Every test image of 'crack', 'dent' was left out" in ended["reason"]
    assert min(served_recall(root, name) for name in defects) >= 0.9


def test_a_class_with_no_test_images_is_named_and_may_not_collapse(tmp_path, root):
    source = tmp_path / "source"
    for name in ("good", "dent", "crack"):
        add(source / "train" / name, name, range(30))
    for name in ("good", "dent"):
        add(source / "test" / name, name, range(1000, 1010))
    helpers.run(source, root, TRAINED)
    passed = helpers.run(source, root, TRAINED | {"train.seed": 1})
    assert passed["evaluation"]["verdict"]["not_compared"] == ["crack"]
    assert "leave 'crack' not compared" in passed["reason"]
    add(source / "train/good", "crack", range(2000, 2300))
    assert helpers.run(source, root, TRAINED | {"train.class_weights": "none"})["status"] == "kept"
    assert served_recall(root, "crack") >= 0.9


@pytest.mark.parametrize("by_day", [100, larger(600)])
def test_a_slice_that_falls_while_the_whole_gets_better(tmp_path, root, by_day):
    source, rows = tmp_path / "source", [("path", "label", "split", "light")]

    def listed(label, kind, light, split, numbers):
        add(source, kind, numbers)
        rows.extend((f"{kind}-{number}.png", label, split, light) for number in numbers)
        with open(source / "labels.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)

    for label in ("good", "bad"):
        listed(label, label, "day", "train", range(30))
        listed(label, label, "day", "test", range(1000, 1000 + by_day // 2))
        listed(label, f"dark-{label}", "night", "train", range(15))
        listed(label, f"dark-{label}", "night", "test", range(1000, 1006))
        listed(label, f"new-{label}", "day", "test", range(1000, 1030))
    helpers.run(source, root, GIVEN)
    for label, other in (("good", "bad"), ("bad", "good")):
        listed(label, f"new-{label}", "day", "train", range(30))
        listed(other, f"dark-{label}", "night", "train", range(2000, 2090))
    ended = helpers.run(source, root, GIVEN)
    assert ended["status"] == "kept"
    assert "where light='night' fell" in ended["reason"]
    assert served_recall(root, "bad", ["dark-bad"]) >= 0.9

"""The gate with real trained models, whose faults come from what they were trained on."""

import io
import shutil

import pytest
from PIL import Image

from shardline import InputError, ShardlineError
from shardline.datasets import dataset as datasets
from shardline.evaluation.assessment import ImageSet, answers_on
from shardline.exports.saved_model import SavedModel
from shardline.registry import champion, models
from shardline.settings import Settings
from shardline.steps import exporting
from shardline.tasks import single_label_metrics as metrics
from tests import helpers
from tests.evaluation.patterns import advised_settings
from tests.helpers import picture, put

COLOURS = {**helpers.COLOURS, "yellow": (220, 220, 40)}
SETTINGS = {
    **helpers.QUICK,
    "data.validation": 0,
    "data.allow_shrink": True,
    "gate.beat_guessing": False,
}
TRAINED = {**helpers.LINEAR, "train.epochs": 12}
UNTRAINED = {**TRAINED, "train.learning_rate": 1e-9}


@pytest.fixture
def run(tmp_path, root):
    """Runs with these test images per class. A class that it is `blind` to is learnt as red."""
    source = tmp_path / "source"

    def run(test, blind=(), settings=None):
        shutil.rmtree(source / "train", ignore_errors=True)
        for name, count in test.items():
            helpers.make_source(source / "test", count, {name: COLOURS[name]}, size=(48, 40))
            for number in range(20):
                data = picture((name, number), COLOURS[name], (48, 40))
                is_stray = len(blind) > 1 and name == blind[-1] and not number  # For two classes.
                label = "red" if name in blind and not is_stray else name
                put(source / "train" / label / f"{name}{number}.png", data)
        settings = SETTINGS | (settings or {})
        for _ in range(2):
            try:
                return helpers.run(source, root, settings)
            except InputError as refusal:  # The change is accepted, so that the gate gets to judge.
                settings = advised_settings(refusal)
        return helpers.run(source, root, settings)

    run.source = source
    return run


THREE = {"red": 12, "green": 13, "blue": 12}


@pytest.mark.slow
def test_a_better_challenger_is_promoted_and_a_worse_one_is_kept_out(run, root):
    assert run(THREE, settings=UNTRAINED)["status"] == "promoted"
    better = run(THREE)
    (against,) = better["evaluation"]["comparisons"]
    assert better["status"] == "promoted"
    assert against["challenger_score"] == 1
    assert against["lost"] == 0
    assert against["p_value"] < 0.001
    assert 0 < against["difference_interval"][0] < against["difference"]
    worse = run(THREE, blind=["green"])
    assert worse["status"] == "kept"
    assert "gate.margin" in worse["reason"]
    assert champion.current(str(root)).model == better["training"]["model"]

    model, test_set = models.load(str(root)), ImageSet(datasets.load(str(root)), Settings())
    answers = answers_on(model, test_set, test_set.examples)
    matrix = metrics.confusion(list(answers.values()), model.classes).rows
    assert matrix == [[12, 0, 0], [0, 0, 13], [0, 0, 12]]
    exporting.unpack(model)
    saved = SavedModel(model.path(models.SAVED_MODEL), model.description)
    served = saved.classify(test_set.images(model.preprocessing, answers))
    labels = {image.id: model.classes[output.probabilities.argmax()] for image, output in served}
    assert labels == {id: answer.predicted for id, answer in answers.items()}


def test_one_that_is_better_overall_but_collapses_a_class_is_kept_out(run):
    test = {"red": 30, "green": 40, "blue": 10}
    first, second = run(test, blind=["green"]), run(test, blind=["blue"])
    assert second["evaluation"]["accuracy"] > first["evaluation"]["accuracy"] + 0.3
    assert second["status"] == "kept"
    assert "'blue' fell from 100.0% to 0.0%" in second["reason"]


@pytest.mark.slow
def test_small_losses_do_not_add_up(run):
    test = {"red": 46, "green": 2, "blue": 2}
    best = run(test)["training"]["model"]
    assert run(test, ["green"])["status"] == "promoted"
    put(run.source / "test/red/extra.png", picture("extra", COLOURS["red"]))
    assert run(test, ["green"])["evaluation"]["verdict"]["best"] == best
    third = run(test, ["green", "blue"])
    assert third["status"] == "kept"
    assert third["evaluation"]["comparisons"][0]["lost"] == 2


def test_after_a_class_is_added_models_are_compared_by_name_on_the_classes_both_know(run):
    run({"red": 12, "green": 13})
    added = run(THREE)  # Blue sorts first, so every class's number changes.
    (against,) = added["evaluation"]["comparisons"]
    assert added["status"] == "promoted"
    assert added["evaluation"]["count"] == 37
    assert against["count"] == 25
    assert against["score"] == 1
    assert against["difference"] == 0
    assert against["new_classes"] == ["blue"]
    assert against["left_out"]["other_classes"] == 12
    assert "it adds 'blue'" in added["reason"]


@pytest.mark.slow
def test_a_new_class_that_swallows_an_old_one_is_kept_out(run, root):
    run(THREE)
    helpers.make_source(run.source / "train", 90, {"lime": COLOURS["green"]})
    ended = helpers.run(run.source, root, SETTINGS | {"train.class_weights": "none"})
    assert ended["status"] == "kept"
    assert "'green' fell" in ended["reason"]
    assert "can also answer 'lime'" in ended["reason"]


@pytest.mark.slow
def test_seen_images_and_their_copies_are_left_out_and_each_model_gets_its_own_size(run, root):
    run(THREE, settings={"data.image_size": 32})
    train, test = run.source / "train/red", run.source / "test/red"
    (train / "red0.png").rename(test / "moved.png")
    copy = Image.open(io.BytesIO((train / "red1.png").read_bytes()))
    put(test / "copy.jpg", helpers.encode(copy, "JPEG", quality=95))
    (train / "red1.png").unlink()  # Only the champion has seen these two.
    (against,) = helpers.run(run.source, root, {**SETTINGS, "data.image_size": 24})["evaluation"][
        "comparisons"
    ]
    assert against["left_out"] == {"other_classes": 0, "seen": 1, "similar": 1}
    assert against["count"] == 37
    assert against["score"] == 1


def test_an_unreadable_champion_is_an_error_and_never_a_free_pass(run, root):
    first = run(THREE)["training"]["model"]
    (root / "models" / first / "head.npz").write_bytes(b"junk")
    with pytest.raises(ShardlineError, match=r"head\.npz fails its checksum"):
        run(THREE, settings={"train.seed": 1})
    shutil.rmtree(root / "models" / first)
    with pytest.raises(ShardlineError, match="is missing"):
        run(THREE, settings={"train.seed": 1})
    assert champion.current(str(root)).number == 1


def test_a_warm_start_keeps_what_the_champion_knew_and_saw_when_a_class_is_added(run, root):
    parent = run({"red": 12, "green": 13}, settings=TRAINED | {"train.warm_start": True})[
        "training"
    ]
    assert (
        run({"red": 12, "green": 13}, settings=TRAINED | {"train.warm_start": True})["status"]
        == "unchanged"
    )
    forgotten = helpers.index(root)["train/red/red0.png"].id
    (run.source / "train/red/red0.png").unlink()
    helpers.make_source(run.source / "train", 20, {"blue": COLOURS["blue"]})
    child = helpers.run(run.source, root, {**SETTINGS, **UNTRAINED, "train.warm_start": True})
    assert parent["parent"] is None
    assert child["training"]["parent"] == parent["model"]
    assert child["evaluation"]["comparisons"][0]["challenger_score"] == 1, (
        "it learnt nothing itself"
    )
    assert forgotten in models.load(str(root)).seen()["id"].to_pylist()

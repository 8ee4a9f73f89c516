"""Rare classes count: in training, in the headline and on the floor."""

import numpy as np
import pytest

from shardline import Classifier
from shardline.datasets import dataset as datasets
from shardline.recipes import recipe as recipes
from shardline.records.datasets import Manifest
from shardline.registry import models
from tests import helpers


def part(is_bad, number):
    """Bad parts are redder, but not by more than parts vary."""
    red = np.random.default_rng([number, is_bad]).normal(110 + 30 * is_bad, 12)
    return helpers.picture((is_bad, number), (int(red), 128, 128))


def found_share(root):
    answers = Classifier.load(root).predict([part(True, n) for n in range(5000, 5200)])
    return np.mean([answer.label == "bad" for answer in answers])


def test_with_one_bad_part_in_twenty_most_are_found_and_the_headline_says_how_many(
    tmp_path, tiny_dinov2
):
    for number in range(600):
        is_bad = number % 20 == 0
        name = "bad" if is_bad else "good"
        helpers.put(tmp_path / "source" / name / f"{number}.png", part(is_bad, number))
    settings = tiny_dinov2 | {
        "data.test": 0.1,
        "gate.beat_guessing": False,
        "review.normal": "none",
    }
    ended = helpers.run(tmp_path / "source", tmp_path / "auto", settings)
    helpers.run(tmp_path / "source", tmp_path / "none", settings | {"train.class_weights": "none"})
    assert found_share(tmp_path / "auto") > found_share(tmp_path / "none") + 0.15

    evaluation, bad = ended["evaluation"], ended["evaluation"]["per_class"]["bad"]
    recalls = [row["recall"] for row in evaluation["per_class"].values()]
    assert evaluation["mean_recall"] == pytest.approx(np.mean(recalls))
    assert f"mean recall is {evaluation['mean_recall']:.1%}" in ended["reason"]
    assert bad["with_held_out"]["count"] == 30
    assert np.ptp(bad["with_held_out"]["interval"]) < np.ptp(bad["interval"])
    assert helpers.run(tmp_path / "source", tmp_path / "auto", settings)["status"] == "unchanged"
    assert models.load(str(tmp_path / "auto")).card.recipe.class_weights == "auto"


def weights(*counts):
    manifest = Manifest.model_construct(class_counts={"train": list(counts)}, task="single_label")
    return recipes.class_weights(datasets.Dataset("", manifest), "auto")


@pytest.mark.parametrize(
    ("counts", "ratio"), [((100, 60), 1), ((400, 100), 2), ((950, 50), 19), ((1000, 1), 100)]
)
def test_the_weights_rise_gradually_with_the_imbalance(counts, ratio):
    common, rare = weights(*counts)
    assert rare / common == pytest.approx(ratio)

"""When a model marks its answer for review."""

import csv
import shutil

import numpy as np
import pytest

from shardline.inference import out_of_distribution
from shardline.records.thresholds import UNFAMILIAR, UNSURE
from shardline.registry import models
from shardline.steps import predicting
from shardline.tasks import statistics
from tests import helpers
from tests.helpers import picture, put


@pytest.mark.parametrize(("count", "least_share"), [(150, 0.05), (1500, 0.35)])
def test_new_answers_above_the_threshold_meet_the_target_on_average(count, least_share):
    rng, precisions, shares = np.random.default_rng(count), [], []
    for _ in range(100):
        held_out, new = rng.beta(4, 1, count), rng.beta(4, 1, 5000)
        curve = statistics.coverage_curve(held_out, rng.random(count) < held_out)
        answered = new[new >= (statistics.least_confidence(curve, 0.9) or 2)]
        precisions += [answered.mean()] if len(answered) else []
        shares.append(len(answered) / len(new))
    assert 0.9 <= np.mean(precisions) < 0.96
    assert np.mean(shares) > least_share


@pytest.mark.parametrize(("count", "is_shown"), [(100, False), (298, False), (299, True)])
def test_faultless_answers_show_a_target_only_if_they_are_enough(count, is_shown):
    curve = statistics.coverage_curve(np.linspace(1, 0.9, count), [1] * count)
    assert (statistics.least_confidence(curve, 0.99) is not None) == is_shown
    assert statistics.least_confidence(curve, 0.99, worth_each=0.5) is None


def test_a_target_that_only_a_lucky_few_meet_is_out_of_reach():
    curve = statistics.coverage_curve(np.linspace(1, 0.5, 100), [1] * 5 + [0, 1] * 47 + [0])
    assert statistics.least_confidence(curve, 0.95) is None
    assert statistics.least_confidence(curve, 0) == 0
    assert (
        statistics.least_confidence(statistics.coverage_curve([1.0] * 40, [1] * 30 + [0] * 10), 0.9)
        is None
    )


@pytest.mark.parametrize("held_out", [15, 1000])
def test_the_distance_limit_lets_ordinary_features_pass_and_stops_others(held_out):
    rng, alarms = np.random.default_rng(0), []
    mixing = rng.normal(size=(6, 32))
    distance_model = out_of_distribution.DistanceModel.fit(
        np.float32(rng.normal(size=(500, 6)) @ mixing)
    )
    for _ in range(50):
        distances = distance_model.distances(rng.normal(size=(held_out + 200, 6)) @ mixing)
        alarms.append(
            (
                distances[held_out:] > (limit := out_of_distribution.limit(distances[:held_out]))
            ).mean()
        )
    assert np.mean(alarms) < 1.5 * out_of_distribution.FALSE_ALARMS
    assert (distance_model.distances(rng.normal(0, 2, size=(100, 32))) > limit).all()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two of its three classes look alike, so it is sure only of the third."""
    folder = tmp_path_factory.mktemp("review")
    colours = {"red": (200, 40, 40), "teal": (40, 160, 160), "turquoise": (40, 160, 160)}
    source = helpers.make_source(folder / "source", 80, colours)
    helpers.run(source, folder / "root", SETTINGS)
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    files = [put(folder / f"{name}.png", picture(name, colours[name])) for name in ("red", "teal")]
    return source, folder / "root", [*files, put(folder / "noise.png", helpers.encode(noise))]


SETTINGS = {
    **helpers.TRAINED,
    "data.validation": 0.3,
    "review.precision": 0.8,
    "gate.beat_guessing": False,
}


@pytest.mark.slow
def test_predict_and_the_saved_model_mark_the_same_answers(trained, tmp_path):
    _, root, files = trained
    answers = helpers.cli_json("predict", *files, "--root", root, "--csv", tmp_path / "out.csv")
    multi_hot = [(answer["needs_review"], answer.get("reason", "")) for answer in answers]
    assert multi_hot == [(False, ""), (True, UNSURE), (True, UNFAMILIAR)]
    served = helpers.serve(root, files)
    assert list(zip(served["needs_review"], served["reason"], strict=True)) == multi_hot
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [(row["needs_review"] == "1", row["reason"]) for row in rows] == multi_hot


def test_another_target_needs_no_training_and_no_pass_through_the_network(trained, tmp_path):
    source, root, files = trained
    root = shutil.copytree(root, tmp_path / "root")
    first, features = models.load(str(root)), helpers.contents(root / "features")
    settings = SETTINGS | {"review.precision": 0, "gate.only_if_better": True}
    ended = helpers.run(source, root, settings)
    assert ended["status"] == "promoted"
    assert ended["training"]["reused"]
    assert ended["training"]["model"] != first.id
    assert helpers.contents(root / "features") == features
    reasons = [answer.reason for answer in predicting.predict(str(root), list(map(str, files)))]
    assert reasons == [None, None, UNFAMILIAR]
    assert helpers.run(source, root, settings)["status"] == "unchanged"
    assert helpers.train(root, SETTINGS)["model"] == first.id
    assert helpers.cli_json("verify", "--root", root)["ok"]


def test_out_of_reach_every_answer_is_marked_and_the_report_says_so(tmp_path):
    """The model is subclassed, so its logits stand in for its features."""
    source = helpers.make_source(tmp_path / "alike", 60, {"a": (9, 99, 9), "b": (9, 99, 9)})
    settings = SETTINGS | {"model.name": "user_models:Subclassed", "train.epochs": 1}
    evaluation = helpers.run(source, tmp_path / "new", settings)["evaluation"]
    assert evaluation["review"]["least_confidence"] is None
    assert evaluation["review"]["answered"] == 0
    with open(evaluation["report"]) as page:
        assert "review.precision=0.8 is out of reach" in page.read()
    image, model = min(source.glob("a/*")), evaluation["model"]
    done = helpers.cli("predict", image, "--root", tmp_path / "new", "--model", model)
    assert "[review: low confidence]" in done.stdout
    assert "do not show a precision of 80% at any confidence" in done.stderr

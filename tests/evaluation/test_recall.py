"""`review.recall`: the promise in simulation, and on every route."""

import numpy as np
import pytest
from scipy import special

import shardline
from shardline.evaluation import gate, weaknesses
from shardline.records.evaluations import Metrics
from shardline.records.thresholds import MAY_MISS
from shardline.registry import models
from shardline.settings import Gate, parsing
from shardline.steps import exporting
from shardline.tasks import recall
from tests import helpers
from tests.helpers import put


@pytest.mark.parametrize(
    ("target", "groups", "each"), [(0.99, 300, 1), (0.99, 1500, 1), (0.9, 80, 1), (0.9, 60, 6)]
)
def test_a_promised_recall_is_met_nine_times_in_ten(target, groups, each):
    rng, reached = np.random.default_rng(0), []
    for _ in range(400):
        logits = rng.normal(0, 0.96, (groups, 1)) + rng.normal(0, 0.28, (groups, each))
        recall_target = recall.fit_threshold(
            ["a"], target, special.expit(logits).ravel(), np.arange(groups).repeat(each)
        )
        assert recall_target.held_out >= recall_target.held_out_needed
        reached.append(special.ndtr(-special.logit(recall_target.least_probability)))
    assert np.mean(np.array(reached) >= target) >= 0.9
    assert np.median(reached) < 1 - (1 - target) / 6, "and it is not needlessly careful"


@pytest.fixture(scope="module")
def plant(tmp_path_factory, tiny_weights):
    """Good and cracked parts overlap, so a plain answer misses many cracks."""
    folder = tmp_path_factory.mktemp("plant")
    rng = np.random.default_rng(0)
    for name, red in (("good", 100), ("crack", 130), ("dent", 250)):
        for number in range(150):
            colour = (int(rng.normal(red, 14)), 100, 100)
            put(folder / f"source/{name}/{number}.png", helpers.picture((name, number), colour))
    settings = tiny_weights | {"review.precision": 0}
    helpers.run(folder / "source", folder / "root", settings)
    ended = helpers.run(
        folder / "source", folder / "root", settings | {"review.recall": {"crack": 0.95}}
    )
    return folder, settings, ended


def test_it_takes_no_new_training_and_the_summary_gives_its_price(plant):
    *_, ended = plant
    assert (ended["status"], ended["training"]["reused"]) == ("promoted", True)
    (recall_target,) = ended["evaluation"]["review"]["watches"]
    plain = ended["evaluation"]["per_class"]["crack"]["recall"]
    assert recall_target["found"] / recall_target["images"] >= max(0.93, plain + 0.03)
    line = weaknesses.lines(Metrics.model_validate(ended["evaluation"]))["Recall"]
    assert (
        f"{recall_target['false_alarms']} false alarms among {recall_target['others']} other"
        in line
    )
    assert "not promised" not in line


@pytest.mark.slow
def test_every_route_marks_the_same_answers(plant, tmp_path):
    folder, *_ = plant
    root, files = folder / "root", sorted((folder / "source/good").iterdir())[:40]
    ours = [answer.reason or "" for answer in shardline.Classifier.load(root).predict(files)]
    assert 0 < ours.count(MAY_MISS) < 40
    file = exporting.export(str(root), str(tmp_path / "a.tflite"), "litert", bits=32).path
    assert [a.reason or "" for a in shardline.Classifier.load(file).predict(files)] == ours
    assert helpers.serve(root, files)["reason"] == ours


def test_one_figure_covers_all_but_the_normal_class_and_too_few_are_said_to_be(plant):
    folder, settings, _ = plant
    asked = settings | {"review.recall": 0.999, "review.normal": "good"}
    ended = helpers.run(folder / "source", folder / "root", asked)
    assert models.load(str(folder / "root")).card.review.recall_targets[0].classes == [
        "crack",
        "dent",
    ]
    line = weaknesses.lines(Metrics.model_validate(ended["evaluation"]))["Recall"]
    assert "is not promised: that takes 2,995 held-out examples" in line


def test_the_gate_keeps_out_a_model_that_clearly_misses_it(plant):
    metrics = Metrics.model_validate(plant[2]["evaluation"])
    (recall_target,) = models.load(str(plant[0] / "root")).card.review.recall_targets
    for missed, passes in ((0, True), (10, False)):
        score = recall.score(
            recall_target, np.arange(60) >= missed, np.ones(60, bool), np.arange(60)
        )
        scored = metrics.replace(review=metrics.review.replace(recall_targets=[score]))
        assert gate.decide(scored, [], Gate()).promote == passes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{craack: 0.9}", "'craack', which is no class"),
        ("0.9", "needs review.normal"),
        ("{no: 0.9}", "'no', which"),
    ],
)
def test_a_wrong_name_is_refused_by_the_scan(source, root, given, message):
    with pytest.raises(shardline.InputError, match=message):
        helpers.run(source, root, parsing.assignment(f"review.recall={given}"))
    assert not (root / "shards").exists()

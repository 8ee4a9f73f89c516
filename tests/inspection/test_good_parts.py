"""A line from its first day, with good parts alone, to a model that knows its defects."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardline import Classifier, InputError
from shardline.evaluation import weaknesses
from shardline.records.evaluations import Metrics
from shardline.registry import models
from shardline.steps import evaluating
from tests import helpers
from tests.inspection.parts import SPOTS, add, held_up, part, spot_of


def lines(ended):
    return weaknesses.lines(Metrics.model_validate(ended["evaluation"]))


def test_good_parts_alone_make_a_model_that_the_test_defects_score(first_day):
    folder, ended = first_day
    result, model = ended["evaluation"], Classifier.load(f"{folder}/root")
    assert (ended["status"], model.classes) == ("promoted", ["anomaly", "good"])
    answers = model.predict(f"{folder}/source/test")
    good = [answer for answer in answers if "/good/" in answer.source]
    defects = [answer for answer in answers if answer not in good]
    assert {(a.label, a.reason) for a in defects} == {("anomaly", "unlike the good parts")}
    assert min(a.anomaly_score for a in defects) > max(a.anomaly_score for a in good)
    assert (result["escapes"]["count"], result["escapes"]["total"]) == (0, 30)
    assert result["escapes"]["interval"] == pytest.approx([0, 0.116], abs=1e-3)
    assert (result["false_rejects"]["count"], result["false_rejects"]["total"]) == (
        sum(held_up(good)),
        60,
    )
    assert result["inspection"]["auroc"] == 1
    assert "lets 0 of 30 defects pass" in ended["reason"]
    assert "Escapes against false rejects" in Path(result["report"]).read_text()
    rows = list(csv.DictReader(Path(result["predictions"]).read_text().splitlines()))
    assert {(r["label"], r["correct"]) for r in rows if r["label"] != "good"} == {
        (k, "1") for k in SPOTS
    }


def test_new_good_parts_are_held_up_about_as_often_as_asked_with_no_new_training(line):
    _, root, run = line
    new = [part(number) for number in range(1000, 1300)]
    assert 0 < np.mean(held_up(Classifier.load(root).predict(new))) < 0.1
    ended = run({"review.false_rejects": 0.3})
    assert (ended["status"], ended["training"]["reused"]) == ("promoted", True)
    assert 0.15 < np.mean(held_up(Classifier.load(root).predict(new))) < 0.4


def test_the_heat_map_peaks_on_the_defect(first_day):
    explained = Classifier.load(f"{first_day[0]}/root").explain([part(n, "ink") for n in range(8)])
    for number, why in enumerate(explained):
        assert np.abs(why.peak - (spot_of(number) + 10)).max() <= 10 + 14, "within a patch of it"


def test_it_stays_on_as_defects_are_labelled_and_an_unseen_kind_does_not_pass(line):
    source, root, run = line
    for count in (3, 40):
        add(source / "train/rust", "rust", range(count))
        ended = run()
        assert ended["status"] == "promoted", ended["reason"]
        assert ended["training"]["embedded"] <= count, "the good parts' features are stored"
        assert ended["evaluation"]["escapes"]["count"] == 0
    model = Classifier.load(root)
    assert {a.label for a in model.predict([part(n, "rust") for n in range(200, 220)])} == {"rust"}
    assert all(a.needs_review for a in model.predict([part(n, "ink") for n in range(200, 220)]))
    assert run()["status"] == "unchanged"


def test_the_gate_keeps_out_a_model_that_lets_more_defects_pass(line):
    source, _, run = line
    for kind in SPOTS:
        add(source / "train/good", kind, range(15))
    ended = run()
    assert ended["status"] == "kept"
    assert "share of defects held up fell from 100.0%" in ended["reason"]


def test_a_few_defects_among_the_good_parts_are_shown_and_do_not_blind_it(line):
    source, root, run = line
    hidden = add(source / "train/good", "mould", range(5))
    ended = run()
    assert ended["evaluation"]["inspection"]["escapes_by_class"]["mould"]["count"] == 0
    suspects = helpers.cli_json("audit", "--root", root)["suspects"]
    assert {Path(s["path"]).name for s in suspects[:5]} == {file.name for file in hidden}
    assert {(s["suggested"], s["likely"]) for s in suspects[:5]} == {("anomaly", True)}


def test_drift_sees_new_lighting_and_reviewed_good_parts_repair_it(line, tmp_path):
    _, root, run = line
    warm = {"tint": (25, 10, -20)}
    files = add(tmp_path / "today", "good", range(500, 520), **warm)
    good, defects = ([part(n, k, **warm) for n in range(600, 660)] for k in ("good", "ink"))
    assert all(held_up(Classifier.load(root).predict(good)))
    assert helpers.cli_json("drift", tmp_path / "today", "--root", root)["drifted"]

    helpers.cli(
        "review", tmp_path / "today", "--root", root, "--export", table := tmp_path / "a.csv"
    )
    assert table.read_text().count("Possible new class 1") == 20
    table.write_text("path,label\n" + "".join(f"{file},good\n" for file in files))
    helpers.cli("review", "--root", root, "--apply", table)
    assert run()["status"] == "promoted"
    assert np.mean(held_up(Classifier.load(root).predict(good))) < 0.25
    assert all(held_up(Classifier.load(root).predict(defects)))


def test_with_no_defect_it_promises_nothing_and_any_name_stays_the_normal_class(line, tmp_path):
    source, root, run = line
    shutil.rmtree(source)
    shutil.rmtree(root)
    add(source / "Free", "good", range(80))
    ended = run()
    assert ended["status"] == "promoted"
    assert ended["evaluation"]["escapes"] == {"count": 0, "total": 0, "interval": [0, 1]}
    assert "nothing can be promised" in lines(ended)["Escapes"]

    add(source / "rust", "rust", range(8))
    ended = run()
    assert models.load(str(root)).card.review.inspection.normal == "Free"
    assert "too few to promise anything" in lines(ended)["Escapes"]

    add(tmp_path / "week/ink", "ink", range(12))
    started = helpers.start(root, "evaluate", tmp_path / "week", {"data.image_size": 112})
    scored = evaluating.evaluate_source(started)
    assert (scored.escapes.count, scored.escapes.total) == (0, 12)


def test_a_recall_target_lowers_the_threshold_on_the_anomaly_score(line):
    source, root, run = line
    add(source / "train/rust", "rust", range(30))
    add(source / "train/rust", "good", range(900, 910))  # Defects that cannot be seen.
    run()
    new = [part(number) for number in range(1000, 1100)]
    before = sum(held_up(Classifier.load(root, models.load(str(root)).id).predict(new)))
    ended = run({"review.recall": 0.9})
    answers = Classifier.load(root, ended["training"]["model"]).predict(new)
    assert before < 15 < 50 < sum(held_up(answers))
    scores = [
        [a.anomaly_score for a in answers if a.needs_review is is_held] for is_held in (False, True)
    ]
    assert max(scores[0], default=0) < min(scores[1])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"model.name": "convnet", "model.weights": "auto"}, "no pretrained weights"),
        ({"model.size": "small"}, "Leave out model.size=small"),
        ({"review.normal": "none"}, "leave out review.normal=none"),
        ({"review.normal": "rust"}, "no class of the training images"),
    ],
)
def test_what_cannot_learn_from_good_parts_is_refused(line, more, words):
    with pytest.raises(InputError, match=words):
        line[2](more)


def test_review_normal_none_gives_a_plain_classifier(line):
    source, root, run = line
    for kind in SPOTS:
        add(source / f"train/{kind}", kind, range(5))
    ended = run({"review.normal": "none"})
    assert "escapes" not in ended["evaluation"]
    assert (
        Classifier.load(root, ended["training"]["model"]).predict(part(0))[0].anomaly_score is None
    )

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kfp import dsl
from scipy import stats
from sklearn import calibration
from sklearn import metrics as sk

from shardline.evaluation import gate
from shardline.evaluation.comparison import Comparison
from shardline.records.evaluations import ClassScore, LeftOut, Metrics
from shardline.settings import Gate
from shardline.steps import component_api
from shardline.table.examples import Example
from shardline.tasks import SINGLE_LABEL as TASK
from shardline.tasks import statistics
from shardline.tasks.answers import Answers
from shardline.tasks.paired import Paired, Tally
from tests.fakes import vertex_rules


def metrics_of(answers, classes):
    return TASK.metrics(Answers({a.image.id: a for a in answers}, classes), classes)


def answers_from(probabilities, truth, classes):
    images = (Example("", str(number), classes[true]) for number, true in enumerate(truth))
    return list(TASK.answers(zip(images, probabilities, strict=True), classes).values())


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_are_scikit_learn_s(seed):
    rng, classes = np.random.default_rng(seed), list("abcdefgh")
    truth = rng.integers(0, 7, 300)  # "h" is never true, and "a" is never predicted.
    logits = rng.normal(size=(300, 8)) + 2 * np.eye(8)[truth] - [9, 0, 0, 0, 0, 0, 0, 0]
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    predicted, confidence = probabilities.argmax(1), probabilities.max(1)
    ours = metrics_of(answers_from(probabilities, truth, classes), classes).model_dump()

    json.dumps(ours, allow_nan=False)
    assert ours["accuracy"] == sk.accuracy_score(truth, predicted)
    recalls = sk.recall_score(truth, predicted, labels=range(7), average=None)
    assert ours["mean_recall"] == pytest.approx(recalls.mean())
    assert ours["top_k_accuracy"] == sk.top_k_accuracy_score(
        truth, probabilities, k=5, labels=range(8)
    )
    assert ours["macro_f1"] == pytest.approx(
        sk.f1_score(truth, predicted, average="macro", zero_division=0)
    )
    assert ours["log_loss"] == pytest.approx(sk.log_loss(truth, probabilities, labels=range(8)))
    assert (
        ours["confusion"]["rows"] == sk.confusion_matrix(truth, predicted, labels=range(8)).tolist()
    )
    assert ours["per_class"]["a"] == {
        "precision": 0,
        "recall": 0,
        "f1": 0,
        "count": (count := np.sum(truth == 0)),
        "worth": count,
        "interval": pytest.approx(stats.binomtest(0, count).proportion_ci()),
    }
    accuracy, mean = calibration.calibration_curve(predicted == truth, confidence, n_bins=10)
    counts = np.histogram(confidence, 10, (0, 1))[0]
    assert ours["calibration_error"] == pytest.approx(
        np.average(abs(accuracy - mean), weights=counts[counts > 0])
    )


@given(st.integers(0, 300), st.integers(1, 300))
def test_the_exact_tests_are_scipy_s(gained, lost):
    assert statistics.mcnemar(gained, lost) == pytest.approx(
        stats.binomtest(gained, gained + lost).pvalue
    )
    expected = stats.binomtest(gained, gained + lost, alternative="less").pvalue
    assert statistics.mcnemar_one_sided(gained, lost) == pytest.approx(expected)


@given(st.integers(0, 300), st.integers(0, 300))
def test_the_interval_of_a_share_is_scipy_s(right, wrong):
    expected = stats.binomtest(right, right + wrong + 1).proportion_ci()
    assert statistics.proportion_interval(right, right + wrong + 1) == pytest.approx(expected)


def test_known_values():
    assert statistics.mcnemar(0, 0) == 1
    assert statistics.holm([0.01, 0.04, 0.03, 0.5]) == pytest.approx([0.04, 0.09, 0.09, 0.5])


@pytest.mark.parametrize(
    ("gained", "lost", "count"), [(40, 20, 1000), (15, 30, 400), (100, 100, 5000)]
)
def test_the_paired_interval_agrees_with_scipy_s(gained, lost, count):
    differences = np.repeat([1, -1, 0], [gained, lost, count - gained - lost])
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert statistics.difference_interval(gained, lost, count) == pytest.approx(expected, abs=1e-3)


def test_with_a_thousand_long_named_classes_the_metadata_fits_vertex_ai():
    rng, classes = np.random.default_rng(0), [f"{'猫' * 200}{number}" for number in range(1000)]
    result = metrics_of(
        answers_from(rng.dirichlet([0.1] * 1000, 3000), np.arange(3000) % 1000, classes), classes
    )
    figures, confusion = dsl.Metrics(), dsl.ClassificationMetrics()
    component_api.fill_metrics(figures, confusion, result)
    written = {
        name: {"artifacts": [{"metadata": a.metadata}]}
        for name, a in (("m", figures), ("c", confusion))
    }
    vertex_rules.check_outputs(json.dumps({"artifacts": written}))
    assert sum(sum(row["row"]) for row in confusion.metadata["confusionMatrix"]["rows"]) == 3000
    assert len(result.per_class) == 1000


def verdict(tallies, **rules):
    """For classes given as (images, right by the champion, gained, lost)."""
    by_class = {f"c{number}": Tally(*tally) for number, tally in enumerate(tallies)}
    overall = Tally(*map(sum, zip(*map(dataclasses.astuple, by_class.values()), strict=True)))
    figures = Metrics.model_construct(
        count=overall.images,
        accuracy=overall.challenger,
        per_class={
            name: ClassScore(precision=0, recall=t.challenger, f1=0, count=t.images)
            for name, t in by_class.items()
        },
    )
    return gate.decide(
        figures,
        [Comparison("old", "test", [], [], LeftOut(), Paired(overall, by_class))],
        Gate(**rules),
    )


@pytest.mark.parametrize(
    ("tallies", "rules", "promote", "words"),
    [
        ([(50, 45, 0, 1), (50, 45, 0, 1)], {}, True, "88.0% against the champion's 90.0%"),
        ([(50, 45, 0, 2), (50, 45, 0, 1)], {}, False, "gate.margin"),
        ([(50, 45, 0, 1), (50, 45, 0, 0)], {"margin": 0}, False, "gate.margin"),
        ([(5000, 4500, 0, 45), (5000, 4500, 0, 45)], {}, True, "89.1% against"),
        ([(5000, 4500, 0, 55), (5000, 4500, 0, 55)], {}, False, "gate.margin"),
        ([(500, 490, 0, 0), (12, 12, 0, 3)], {}, False, "'c1' fell from 100.0% to 75.0%"),
        ([(50, 45, 0, 9), (50, 30, 15, 0)], {}, False, "'c0' fell from 90.0% to 72.0%"),
        ([(50, 45, 0, 6), *[(50, 30, 3, 3)] * 99], {}, True, "no class fell"),
        ([(50, 45, 0, 0), (2, 2, 0, 0)], {}, True, "leave 'c1' not compared"),
        (
            [(50, 45, 0, 2), (50, 30, 9, 0)],
            {"max_recall_drop": 0.03},
            False,
            "gate.max_recall_drop",
        ),
        ([(50, 45, 0, 0), (50, 30, 3, 0)], {"min_recall": 0.7}, False, "66.0% for 'c1'"),
        ([(50, 45, 0, 0), (50, 30, 3, 0)], {"min_accuracy": 0.8}, False, "gate.min_accuracy"),
        (
            [(50, 45, 0, 0), (50, 30, 3, 0)],
            {"only_if_better": True},
            False,
            "not significantly better",
        ),
        ([(50, 45, 0, 0), (50, 30, 9, 0)], {"only_if_better": True}, True, "84.0% against"),
        ([(4, 0, 4, 0), (5, 0, 5, 0)], {}, False, "Only 9 test images"),
    ],
)
def test_each_rule_decides_and_gives_one_sentence(tallies, rules, promote, words):
    decided = verdict(tallies, **rules)
    assert decided.promote == promote, decided.reason
    assert words in decided.reason, decided.reason
    assert decided.reason.endswith(".")
    assert ". " not in decided.reason


@given(st.integers(0, 3_000_000), st.integers(-4000, 4000))
def test_the_exact_test_is_scipy_s_at_any_size(gained, more):
    lost = max(0, gained + more)
    expected = stats.binom.cdf(gained, gained + lost, 0.5)
    assert statistics.mcnemar_one_sided(gained, lost) == pytest.approx(expected, rel=1e-6)

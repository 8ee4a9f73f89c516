import numpy as np

from shardline.evaluation import weaknesses
from shardline.table.examples import Example
from shardline.tasks import SINGLE_LABEL
from shardline.tasks.answers import Answers


def metrics_of(counts):
    """From how often each true class was answered with each class."""
    classes = sorted({name for pair in counts for name in pair})
    pairs = [pair for pair, count in counts.items() for _ in range(count)]
    scored = [
        (Example("", str(number), true), np.eye(len(classes))[classes.index(said)])
        for number, (true, said) in enumerate(pairs)
    ]
    return SINGLE_LABEL.metrics(Answers(SINGLE_LABEL.answers(scored, classes), classes), classes)


def test_the_classes_that_fail_on_most_evidence_come_first_with_the_commonest_mistake():
    counts = {("paper", "paper"): 40, ("card", "paper"): 1, ("glass", "metal"): 9}
    counts |= {("glass", "paper"): 3, ("metal", "metal"): 4, ("metal", "never tested"): 4}
    assert weaknesses.lines(metrics_of(counts)) == {
        "Weakest": "'glass' 0 right of 12 (0% to 26%), 'metal' 4 right of 8 (16% to 84%), "
        "'card' 0 right of 1 (0% to 98%)",
        "Untested": "too few images to score 'card', 'never tested'",
        "Confused": "'glass' was taken for 'metal' 9 times",
    }


def test_a_faultless_model_has_no_weakness_and_one_mistake_is_no_pattern():
    counts = {("a", "a"): 5, ("b", "b"): 5}
    assert weaknesses.lines(metrics_of(counts)) == {}
    assert weaknesses.lines(metrics_of(counts | {("a", "b"): 1})) == {
        "Weakest": "'a' 5 right of 6 (36% to 100%)"
    }


def test_the_rest_of_a_large_matrix_is_not_named_as_a_class():
    counts = {(f"c{n}", f"c{n + 1}"): 1 for n in range(200)} | {("c7", "c3"): 2}
    assert weaknesses.lines(metrics_of(counts))["Confused"] == "'c7' was taken for 'c3' 2 times"


def test_a_class_that_fails_its_test_images_is_named_though_it_does_well_on_held_out_ones():
    metrics = metrics_of({("a", "a"): 3, ("a", "b"): 3, ("b", "b"): 30, ("b", "a"): 2})
    pooled = metrics_of({("a", "a"): 57, ("a", "b"): 3}).per_class["a"]
    rows = metrics.per_class | {"a": metrics.per_class["a"].replace(with_held_out=pooled)}
    assert weaknesses.lines(metrics.replace(per_class=rows))["Weakest"] == (
        "'a' 3 right of 6 (12% to 88%) and 57 right of 60 (86% to 99%) with held-out images"
    )

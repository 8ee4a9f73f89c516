"""Advice follows from the evidence, and from nothing else."""

from types import SimpleNamespace as Fields

import numpy as np
import pytest

from shardline.base.errors import set_flags
from shardline.evaluation import next_steps
from shardline.records.evaluations import AuditSummary, ClassScore, CurvePoint, Metrics
from shardline.records.models import Epoch
from shardline.records.thresholds import Review
from shardline.settings import catalog
from shardline.tasks import statistics
from shardline.tasks.statistics import proportion_interval

COMMANDS = next_steps.Commands("audit", lambda changed: f"run{set_flags(changed)}", "{}={}".format)


def advised(
    wrong=0, right=20, trained=100, scores=(0.99, 0.99), margin=0.01, mode="frozen", misses=()
):
    """`scores` are those of the curve's last points; or else on training and validation images.

    `misses` are the places of wrong answers among 120 held-out ones, from the surest.
    """
    curve = statistics.coverage_curve(np.linspace(1, 0.6, 120), ~np.isin(range(120), misses))
    review = Review(precision=0, least_confidence=0, most_distance=None, held_out=curve)
    epoch = Epoch.model_construct(accuracy=scores[0], validation_accuracy=scores[1])
    card = Fields(
        training=Fields(mode=mode, best_epoch=1),
        recipe=Fields(model="dinov2_small", epochs=5),
        backbones=[catalog.BUILT_IN["dinov2_small"]],
        review=statistics.review_aimed_at(review, 0.95),
        history={"model": [epoch]},
    )
    dataset = Fields(
        classes=["glass", "trash"], manifest=Fields(class_counts={"train": [100, trained]})
    )
    per_class = {
        name: ClassScore(
            precision=1,
            recall=hits / count,
            f1=1,
            count=count,
            interval=proportion_interval(hits, count),
        )
        for name, hits, count in (("glass", 80, 80), ("trash", right, 20))
    }
    metrics = Metrics.model_construct(accuracy=(80 + right) / 100, per_class=per_class)
    curve = [CurvePoint(images=1, score=score, margin=margin) for score in scores]
    audit = AuditSummary(
        images=200, likely_wrong=wrong, outlier_count=0, copy_count=0, learning_curve=curve
    )
    steps = next_steps.suggest(Fields(card=card), dataset, metrics, audit, COMMANDS)
    return [(step.advice.partition(":")[0], step.command) for step in steps]


MORE = ("More images would help", "run")


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        ({}, []),
        ({"right": 19, "trained": 10}, []),
        ({"right": 0}, []),
        ({"scores": (0.8, 0.84), "margin": 0.06}, []),
        (
            {"wrong": 3, "right": 0, "trained": 10, "scores": (0.8, 0.84)},
            [("Check the labels", "audit"), ("Add images of 'trash'", "run"), MORE],
        ),
        (
            {"scores": (0.8, 0.802)},
            [("More of the same images would help little", "model.name=dinov2_small,dinov2_base")],
        ),
        (
            {"right": 0, "trained": 10, "scores": (0.8, 0.802)},
            [
                ("Add images of 'trash'", "run"),
                ("A stronger backbone may help too", "model.name=dinov2_small,dinov2_base"),
            ],
        ),
        ({"mode": "scratch", "scores": (0.99, 0.7)}, [MORE]),
        (
            {"mode": "scratch", "scores": (0.7, 0.7)},
            [("Longer training may help", "train.epochs=5,15")],
        ),
    ],
)
def test_each_step_needs_its_evidence(evidence, expected):
    assert advised(**evidence) == expected


def test_where_every_answer_needs_review_the_highest_target_that_can_be_shown_is_advised():
    assert advised(misses=[100, 110]) == []
    lower = "Aim at a precision of 90%", "run --set review.precision=0.9"
    assert advised(misses=[40, 85, 100, 110]) == [lower]
    assert advised(misses=range(0, 120, 2)) == []

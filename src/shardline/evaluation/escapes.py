"""Scores a model with a normal class by what a plant goes by: escapes and false rejects."""

import collections
import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from shardline.records.evaluations import InspectionScore
from shardline.records.thresholds import Inspection, Rate
from shardline.tasks import statistics
from shardline.tasks.answers import Answer, Answers
from shardline.tasks.inspection import ANOMALY

_POINTS = 100


def passes(answer: Answer, normal: str) -> bool:
    """Returns whether an image passes as good with no review."""
    return answer.predicted == normal and not answer.review


def _rate(answers: Collection[Answer], counts: list[bool]) -> Rate:
    if not answers:
        return Rate(count=0, total=0, interval=[0.0, 1.0])
    worth = statistics.effective_count(counts, statistics.group_numbers(answers))
    interval = statistics.proportion_interval(worth * sum(counts) / len(counts), worth)
    return Rate(count=sum(counts), total=len(counts), interval=interval)


def measure(
    rule: Inspection,
    tested: Mapping[str, Answer],
    held_out: Mapping[str, Answer],
    kinds: Mapping[str, str],
) -> dict[str, object]:
    """Returns the fields of `Metrics` that a model with a normal class has.

    The defects of `held_out` stand in if `tested` has none. `kinds` has each test image's label.
    """

    def defects_among(answers: Mapping[str, Answer]) -> list[Answer]:
        return [answer for answer in answers.values() if answer.image.label != rule.normal]

    def escapes(defects: list[Answer]) -> Rate:
        return _rate(defects, [passes(answer, rule.normal) for answer in defects])

    good = [answer for answer in tested.values() if answer.image.label == rule.normal]
    defects, by_class = (
        defects_among(tested) or defects_among(held_out),
        collections.defaultdict(list),
    )
    for answer in defects:
        by_class[kinds.get(answer.image.id, answer.image.label)].append(answer)
    scores = np.array([answer.anomaly_score for answer in good + defects], np.float32)
    is_defect = np.arange(len(scores)) >= len(good)
    return {
        "escapes": escapes(defects),
        "false_rejects": _rate(good, [not passes(answer, rule.normal) for answer in good]),
        "inspection": InspectionScore(
            normal=rule.normal,
            knows_defects=rule.knows_defects,
            target=rule.false_rejects,
            auroc=statistics.auroc(scores, is_defect) if good and defects else None,
            escapes_by_class={name: escapes(by_class[name]) for name in sorted(by_class)},
            uses_held_out=bool(defects and not defects_among(tested)),
        ),
    }


def passed_or_held(answers: Mapping[str, Answer], normal: str, threshold: float) -> Answers:
    """Returns the answers as those of two classes: `normal`, or `anomaly` above the threshold."""

    def binary(answer: Answer) -> Answer:
        true = normal if answer.image.label == normal else ANOMALY
        said = ANOMALY if (answer.anomaly_score or 0) > threshold else normal
        return dataclasses.replace(
            answer, image=answer.image._replace(label=true), predicted=said, correct=said == true
        )

    return Answers({id: binary(a) for id, a in answers.items()}, sorted([ANOMALY, normal]))


def trade_off(answers: Collection[Answer], normal: str) -> list[tuple[float, float]]:
    """Returns the shares of false rejects and of escapes at each of many thresholds."""
    good, defects = (
        np.sort([a.anomaly_score or 0 for a in answers if (a.image.label == normal) is is_good])
        for is_good in (True, False)
    )
    if not (len(good) and len(defects)):
        return []
    thresholds = np.unique(np.quantile(good, np.linspace(0, 1, _POINTS + 1), method="lower"))[::-1]
    held = 1 - np.searchsorted(good, thresholds, "right") / len(good)
    escaped = np.searchsorted(defects, thresholds, "right") / len(defects)
    return list(zip(held.tolist(), escaped.tolist(), strict=True))

"""How often answers are right when only the surest are given."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardline.records.review import Coverage, Review
from shardline.tasks import statistics

_POINTS = 200
_EVEN = 0.5
_RISK = 0.05
"""That a threshold does not meet its target."""
_MOST_STARTS = 4


def curve(confidences: npt.ArrayLike, is_right: npt.ArrayLike) -> list[Coverage]:
    """From the surest answers to all of them. Equally sure ones are never parted."""
    order = np.argsort(-np.asarray(confidences), kind="stable")
    ranked, right = np.asarray(confidences)[order], np.cumsum(np.asarray(is_right)[order])
    ends = np.flatnonzero(np.diff(ranked, append=-1))
    if len(ends) > _POINTS:
        ends = ends[np.linspace(0, len(ends) - 1, _POINTS).round().astype(int)]
    return [
        Coverage(confidence=float(ranked[end]), answered=int(end) + 1, right=int(right[end]))
        for end in ends
    ]


def aimed_at(review: Review, precision: float) -> Review:
    """With this target, and the threshold for it."""
    threshold = least_confidence(review.held_out, precision, review.worth_each)
    return review.replace(precision=precision, least_confidence=threshold)


def fewest_to_show(precision: float, risk: float = _RISK) -> int:
    """Fewer independent answers could all be right by luck, though this target is not met."""
    return math.ceil(math.log(risk) / math.log(precision))


def held_out_needed(review: Review) -> int:
    """Of images in such groups as the review's, for its target."""
    return (
        math.ceil(fewest_to_show(review.precision) / review.worth_each) if review.precision else 0
    )


def least_confidence(
    held_out: Sequence[Coverage], precision: float, worth_each: float = 1.0
) -> float | None:
    """A threshold that meets the target with 95% confidence; None if none can be shown to.

    The lowest of all thresholds that pass a test would be a lucky one. So from each of a few
    starts, which share the risk, it is lowered only until a test first fails.
    """
    if not held_out or not precision:
        return 0.0
    total = held_out[-1].answered
    starts = int(np.clip(total * worth_each // (2 * fewest_to_show(precision)), 1, _MOST_STARTS))
    risk = _RISK / starts
    fewest = fewest_to_show(precision, risk) / worth_each

    def passes(point: Coverage) -> bool:
        counts = point.right * worth_each, point.answered * worth_each
        return statistics.least_share(*counts, risk) >= precision

    passed: list[Coverage] = []
    for start in range(starts):
        first = max(fewest, total * (start + 0.5) / starts)
        passed += itertools.takewhile(passes, (p for p in held_out if p.answered >= first))
    if not passed:
        return None
    lowest = min(point.confidence for point in passed)
    return min(lowest, _EVEN) if held_out[-1] in passed else lowest

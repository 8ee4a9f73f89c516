"""How often answers are right when only the surest are given."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardline.records.review import Coverage, Review

_POINTS = 200
_FEWEST_ANSWERS = 10
"""So few can all be right by luck."""
_EVEN = 0.5
_STANDARD_ERRORS = 1.645
"""For 95% confidence, on one side."""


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
    threshold = least_confidence(review.held_out, precision)
    return review.replace(precision=precision, least_confidence=threshold)


def least_confidence(held_out: Sequence[Coverage], precision: float) -> float | None:
    """The threshold that answers most while it meets the target; None if none does.

    It must meet it with room to spare, since the lowest of many thresholds is a lucky one.
    """
    if not held_out or not precision:
        return 0.0
    for point in reversed(held_out):
        share = point.right / point.answered
        error = math.sqrt(share * (1 - share) / point.answered)
        is_enough = point.answered >= min(_FEWEST_ANSWERS, held_out[-1].answered)
        if is_enough and share - _STANDARD_ERRORS * error >= precision:
            return min(point.confidence, _EVEN) if point is held_out[-1] else point.confidence
    return None

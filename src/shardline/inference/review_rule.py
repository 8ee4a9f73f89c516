"""Decides which answers need review, in NumPy for serving and in the SavedModel's graph."""

import math
from collections.abc import Iterator

import numpy as np

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.models import Description
from shardline.records.thresholds import MAY_MISS, UNFAMILIAR, UNLIKE_GOOD, UNSURE
from shardline.tasks.task import Task

REASONS = ("", MAY_MISS, UNSURE, UNFAMILIAR, UNLIKE_GOOD)
"""The reasons for review. If several apply, the later one is given."""


def reason_numbers(
    model: Description,
    task: Task,
    probabilities: Array,
    distances: Array,
    anomaly_scores: Array = None,
    ops: Ops = NUMPY,
) -> Array:
    """Returns for each image the index of its reason in `REASONS`, where 0 needs no review.

    `probabilities` is images × classes, and `distances` has each image's out-of-distribution score.
    Only a model with a normal class has `anomaly_scores`.
    """
    least = math.inf if model.least_confidence is None else model.least_confidence
    most = math.inf if model.most_distance is None else model.most_distance
    applies = {UNSURE: task.confidence(probabilities, ops) < least, UNFAMILIAR: distances > most}
    if rule := model.inspection:
        is_normal = ops.equal(ops.argmax(probabilities, 1), model.classes.index(rule.normal))
        applies[UNFAMILIAR] &= ~is_normal  # The anomaly score decides on those.
        if not rule.needs_confidence:
            applies[UNSURE] &= ~is_normal
        applies[UNLIKE_GOOD] = (
            is_normal & (anomaly_scores > rule.threshold) if rule.knows_defects else ~is_normal
        )
    numbers = ops.zeros_like(distances, dtype="int32")
    for is_answered, is_likely in recall_alarms(model, task, probabilities, anomaly_scores, ops):
        numbers = ops.where(is_likely & ~is_answered, REASONS.index(MAY_MISS), numbers)
    for reason, is_marked in applies.items():
        numbers = ops.where(is_marked, REASONS.index(reason), numbers)
    return numbers


def recall_alarms(
    model: Description,
    task: Task,
    probabilities: Array,
    anomaly_scores: Array = None,
    ops: Ops = NUMPY,
) -> Iterator[tuple[Array, Array]]:
    """Yields two masks over the images for each recall target.

    The first is true where the answer has one of the target's classes. The second is true where
    their summed probability, or the anomaly score, reaches the target's threshold.
    """
    for target in model.recall_targets or ():
        is_targeted = np.isin(model.classes, target.classes)
        is_answered = ops.any(task.decided(probabilities, ops) & is_targeted, 1)
        if model.inspection and target.least_score is not None:
            yield is_answered, anomaly_scores > min(target.least_score, model.inspection.threshold)
        else:
            summed = ops.sum(probabilities * is_targeted.astype(np.float32), 1)
            yield is_answered, summed >= target.least_probability

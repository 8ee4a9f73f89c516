"""Decides which answers need review, in NumPy for serving and in the SavedModel's graph."""

import math
from collections.abc import Iterator

import numpy as np

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.models import Description
from shardline.records.thresholds import MAY_MISS, UNFAMILIAR, UNSURE
from shardline.tasks.task import Task

REASONS = ("", MAY_MISS, UNSURE, UNFAMILIAR)
"""The reasons for review. If several apply, the later one is given."""


def reason_numbers(
    model: Description, task: Task, probabilities: Array, distances: Array, ops: Ops = NUMPY
) -> Array:
    """Returns for each image the index of its reason in `REASONS`, where 0 needs no review.

    `probabilities` is images × classes, and `distances` has each image's out-of-distribution score.
    """
    numbers = ops.zeros_like(distances, dtype="int32")
    for is_answered, is_likely in recall_alarms(model, task, probabilities, ops):
        numbers = ops.where(is_likely & ~is_answered, REASONS.index(MAY_MISS), numbers)
    least = math.inf if model.least_confidence is None else model.least_confidence
    numbers = ops.where(task.confidence(probabilities, ops) < least, REASONS.index(UNSURE), numbers)
    most = math.inf if model.most_distance is None else model.most_distance
    return ops.where(distances > most, REASONS.index(UNFAMILIAR), numbers)


def recall_alarms(
    model: Description, task: Task, probabilities: Array, ops: Ops = NUMPY
) -> Iterator[tuple[Array, Array]]:
    """Yields two masks over the images for each recall target.

    The first is true where the answer has one of the target's classes. The second is true where
    their summed probability reaches the target's threshold.
    """
    for target in model.recall_targets or ():
        is_targeted = np.isin(model.classes, target.classes)
        is_answered = ops.any(task.decided(probabilities, ops) & is_targeted, 1)
        summed = ops.sum(probabilities * is_targeted.astype(np.float32), 1)
        yield is_answered, summed >= target.least_probability

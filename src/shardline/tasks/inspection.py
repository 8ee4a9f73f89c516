"""Scores how likely a part is to be defective, for a model that has a normal class.

The anomaly score adds two kinds of evidence: how far the image lies from the good parts, and how
unlikely the classifier finds the normal class. One threshold on it decides whether a part passes.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.thresholds import Inspection

ANOMALY = "anomaly"
"""The label for any defect, where the kind of defect is unknown or does not matter."""
DOUBTFUL, SUSPICIOUS = 3.0, 3.5
"""The deviations above which a part that is labelled as good may be, and is likely, defective."""

_NORMAL_NAME = re.compile(
    r"good|ok|okay|normal|nominal|(no|non)[ _-]?defect(s|ive)?|defect[ _-]?free", re.IGNORECASE
)
_LEAST_DISTANCE = 1e-4
_LEAST_PROBABILITY = 1e-5
_STEEPNESS = 2.0
"""The change in the log odds of the normal class for each unit of score below the threshold."""
_MOST_LOG_ODDS = 15.0


def plainly_normal(classes: Collection[str]) -> str | None:
    """Returns the class with a name such as `good` or `ok`, if exactly one has such a name."""
    found = [name for name in classes if _NORMAL_NAME.fullmatch(name)]
    return found[0] if len(found) == 1 else None


def log_distances(distances: Array, ops: Ops = NUMPY) -> Array:
    """Returns the logarithms of distances from the good parts, which are about normal."""
    return ops.log(ops.maximum(distances, _LEAST_DISTANCE))


def deviations(rule: Inspection, distances: Array, ops: Ops = NUMPY) -> Array:
    """Returns by how many robust standard deviations each distance exceeds a good part's."""
    return (log_distances(distances, ops) - rule.centre) / rule.scale


def scores(
    rule: Inspection,
    classes: Sequence[str],
    probabilities: Array,
    deviations: Array,
    ops: Ops = NUMPY,
) -> Array:
    """Returns each image's anomaly score, from the head's probabilities and from `deviations`.

    Both terms are positive, so that a usual look cannot excuse a defect that the head has seen.
    """
    softplus = ops.relu(deviations) + ops.log(1 + ops.exp(-ops.abs(deviations)))
    normal = ops.maximum(probabilities[:, classes.index(rule.normal)], _LEAST_PROBABILITY)
    return softplus - rule.head_weight * ops.log(normal)


def final_probabilities(
    rule: Inspection, classes: Sequence[str], probabilities: Array, scores: Array, ops: Ops = NUMPY
) -> Array:
    """Returns the head's probabilities, with the normal class the likeliest below the threshold.

    Otherwise a head that favours rare defects would reject more good parts than the rule allows.
    Above the threshold, the label is the head's.
    """
    is_normal = np.array([name == rule.normal for name in classes], np.float32)
    likeliest_defect = ops.max(probabilities * (1 - is_normal), 1)
    log_odds = ops.clip(_STEEPNESS * (rule.threshold - scores), -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    raised = ops.maximum(probabilities, (likeliest_defect * ops.exp(log_odds))[:, None] * is_normal)
    return raised / ops.sum(raised, 1, keepdims=True)


def apply(
    rule: Inspection,
    classes: Sequence[str],
    probabilities: Array,
    distances: Array,
    ops: Ops = NUMPY,
) -> tuple[Array, Array]:
    """Returns the final probabilities and the anomaly scores of some images.

    `probabilities` are the head's, as images × classes. `distances` are from the good parts.
    """
    found = scores(rule, classes, probabilities, deviations(rule, distances, ops), ops)
    return final_probabilities(rule, classes, probabilities, found, ops), found

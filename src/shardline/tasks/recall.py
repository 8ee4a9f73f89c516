"""Implements `review.recall`: alarm thresholds for the classes that must not be missed."""

import math
from collections.abc import Sequence

import numpy as np

from shardline.base.errors import InputError, first_few
from shardline.records.models import NormalClass
from shardline.records.thresholds import RecallTarget, RecallTargetScore
from shardline.settings.schema import Review
from shardline.table import filenames
from shardline.table.columnar import Mask, Rows
from shardline.tasks.answers import Probabilities
from shardline.tasks.task import Task

_RISK = 0.05
"""The accepted probability that a threshold does not meet its target."""
_ROUNDING = 0.999


def targets(
    settings: Review, classes: Sequence[str], task: Task, normal_class: NormalClass | None = None
) -> dict[tuple[str, ...], float]:
    """Returns the recall target of each set of classes that shares one.

    Raises InputError if the settings name an unknown class, or lack a needed `review.normal`.
    """
    named, wanted = filenames.class_name(settings.normal), settings.recall
    normal = "" if named == settings.NO_CLASS and named not in classes else named
    normal = normal_class.name if normal_class else normal
    if isinstance(wanted, dict):
        found: dict[tuple[str, ...], float]
        found = {(filenames.class_name(name),): recall for name, recall in wanted.items()}
    elif normal or task.is_multi_label:
        found = {tuple(name for name in classes if name != normal): wanted}
    else:
        raise InputError(
            f"review.recall={wanted} needs review.normal, the class that means nothing is wrong: "
            f"one of {first_few(classes)}."
        )
    if unknown := {normal, *(name for names in found for name in names)} - {"", *classes}:
        raise InputError(
            f"review.recall or review.normal names {first_few(sorted(unknown))}, which is no "
            f"class. The classes are {first_few(classes, 12)}."
        )
    return found


def fit_threshold(
    names: Sequence[str], recall: float, chances: Probabilities, groups: Rows
) -> RecallTarget:
    """Fits the alarm threshold at which the classes `names` reach this recall.

    `chances` has the summed probability of those classes, or another score from 0 up, for each
    held-out image that truly has one, and `groups` has those images' groups.

    The threshold misses as many of the images as it can while the target is still met with 95%
    confidence. With too few images to show that, it misses none. A group's images are assumed to be
    missed together.
    """
    from shardline.tasks import statistics  # It imports SciPy, which the serving install lacks.

    count = len(chances)
    worth = count / (np.unique(groups, return_counts=True)[1] ** 2).sum() if count else 1.0
    missed = 0
    while missed + 1 < count and (
        statistics.proportion_lower_bound((count - missed - 1) * worth, count * worth, _RISK)
        >= recall
    ):
        missed += 1
    return RecallTarget(
        classes=list(names),
        recall=recall,
        least_probability=_ROUNDING * float(np.sort(chances)[missed]) if count else 0.0,
        held_out=count,
        held_out_needed=math.ceil(statistics.fewest_to_show(recall, _RISK) / worth),
    )


def score(
    recall_target: RecallTarget, is_alarm: Mask, is_true: Mask, groups: Rows
) -> RecallTargetScore:
    """Scores a recall target on labelled images, and tests whether the recall is below it.

    The masks say for each image whether it raised the alarm, and whether it truly has one of the
    target's classes.
    """
    from shardline.tasks import statistics

    is_found = is_alarm[is_true]
    own = np.unique(groups[is_true], return_inverse=True)[1]
    worth = statistics.effective_count(is_found, own) if len(is_found) else 0
    found = round(float(is_found.mean()) * round(worth)) if worth else 0
    return RecallTargetScore(
        **dict(recall_target),
        images=len(is_found),
        found=int(is_found.sum()),
        others=int((~is_true).sum()),
        false_alarms=int(is_alarm[~is_true].sum()),
        p_value=float(statistics.binomial_at_most(found, round(worth), recall_target.recall)),
    )

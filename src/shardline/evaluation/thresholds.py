"""Fits a model's review thresholds to the settings' targets. Changing them needs no training."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from shardline import tasks
from shardline.datasets import splits
from shardline.datasets.dataset import Dataset
from shardline.records.models import ModelCard, NormalClass
from shardline.records.thresholds import Inspection, RecallTarget, Review
from shardline.registry.features import Vectors
from shardline.settings import schema
from shardline.table import columnar
from shardline.table.columnar import Digests, Mask
from shardline.table.examples import Examples
from shardline.table.images import fold_hashes
from shardline.tasks import inspection, recall, statistics

HeldOutAnswers = tuple[Digests, Vectors] | None
"""What `Model.held_out_table` returns."""

_HEAD_WEIGHTS = (1.0, 3.0, 10.0)
_FEWEST_TO_WEIGH = 10
"""With fewer groups of defects, held-out images cannot show that the head deserves more weight."""
_FEWEST_UNPICKED = 20


def review_rule_for(
    card: ModelCard, wanted: schema.Review, dataset: Dataset, answers: HeldOutAnswers
) -> Review:
    """Returns the review rule that the settings ask for, for a model of this dataset."""
    review, task, classes = card.review, tasks.named(card.task, card.thresholds), card.classes
    images = dataset.images("train", "validation").by_id()
    ids, table = answers or (np.empty(0, "S16"), np.empty((0, len(classes)), np.float32))
    images = images.take(columnar.positions(images.digests("id"), ids))
    truth = task.multi_hot(task.targets(images.coded("label"), classes), len(classes))
    chances, normal, rule, scores = table[:, : len(classes)], card.recipe.normal_class, None, None
    if normal and table.shape[1] > len(classes):
        held_out = _HeldOut(images, classes, chances, table[:, -1])
        rule = _inspection_rule(held_out, normal, wanted)
        chances, scores = inspection.apply(rule, classes, chances, held_out.distances)

    is_right, confidence = (task.decided(chances) == truth).all(1), task.confidence(chances)
    if rule and not rule.needs_confidence:  # Then it only decides whether to trust a defect's name.
        names_defect = chances.argmax(1) != classes.index(rule.normal)
        curve = statistics.coverage_curve(confidence[names_defect], is_right[names_defect])
        review = review.replace(held_out=curve, balanced=None)
    elif len(images):
        labels = images.values("label")
        review = review.replace(
            held_out=statistics.coverage_curve(confidence, is_right) if rule else review.held_out,
            balanced=statistics.balanced_coverage(confidence, is_right, labels, review.worth_each),
        )
    review = statistics.review_aimed_at(review, wanted.precision)
    if rule and wanted.precision and not review.held_out:
        review = review.replace(least_confidence=None)

    def recall_target(names: tuple[str, ...], target: float) -> RecallTarget:
        is_targeted = np.isin(classes, names)
        is_true = np.asarray(truth[:, is_targeted].any(1))
        groups = fold_hashes(images.take(is_true))
        if rule and scores is not None and {*names} == {*classes} - {rule.normal}:
            fitted = recall.fit_threshold(names, target, scores[is_true], groups)
            least = fitted.least_probability if fitted.held_out else rule.threshold
            return fitted.replace(least_probability=0.0, least_score=least)
        return recall.fit_threshold(names, target, chances[is_true][:, is_targeted].sum(1), groups)

    targets = recall.targets(wanted, classes, task, normal)
    recall_targets = list(itertools.starmap(recall_target, targets.items()))
    return review.replace(recall_targets=recall_targets or None, inspection=rule)


class _HeldOut(NamedTuple):
    images: Examples
    classes: list[str]
    probabilities: Vectors
    distances: Vectors


def _inspection_rule(held_out: _HeldOut, normal: NormalClass, wanted: schema.Review) -> Inspection:
    """Fits the anomaly score and its threshold.

    Good parts that were picked for review are mostly false rejects. They would raise the threshold
    with every review, so they count only where there are few others.
    """
    images, classes, probabilities, distances = held_out
    is_good = images.where("label", normal.name)
    is_typical = is_good & ~images.where("placed_by", splits.NEVER_TESTED)
    is_typical = is_typical if is_typical.sum() >= _FEWEST_UNPICKED else is_good
    centre, scale = statistics.robust_moments(inspection.log_distances(distances[is_typical]))
    rule = Inspection(
        normal=normal.name,
        knows_defects=not normal.is_alone,
        centre=centre,
        scale=scale,
        head_weight=0.0,
        false_rejects=wanted.false_rejects,
        threshold=0.0,
        needs_confidence=wanted.precision != schema.Review().precision,
    )
    deviations = inspection.deviations(rule, distances)
    if rule.knows_defects:
        rule = rule.replace(head_weight=_head_weight(rule, held_out, deviations, is_good))
    # A few defects among the good parts must not lift the threshold above their own kind.
    most = max(inspection.SUSPICIOUS, 2 * float(special.ndtri(1 - wanted.false_rejects)))
    scores = inspection.scores(rule, classes, probabilities, np.minimum(deviations, most))
    return rule.replace(threshold=_threshold(scores[is_typical], wanted.false_rejects))


def _head_weight(rule: Inspection, held_out: _HeldOut, deviations: Vectors, is_good: Mask) -> float:
    """Returns the least weight, unless a greater one halves the pairs that are ranked wrongly.

    That happens where the classes differ in the whole picture and not in a spot, as on some scans.
    A smaller gain is not worth what it costs on kinds of defect that the head has never seen.
    """
    images, classes, probabilities, _ = held_out
    if len(np.unique(fold_hashes(images)[~is_good])) < _FEWEST_TO_WEIGH:
        return _HEAD_WEIGHTS[0]

    def errors(weight: float) -> float:
        weighted = rule.replace(head_weight=weight)
        scores = inspection.scores(weighted, classes, probabilities, deviations)
        return 1 - statistics.auroc(scores, ~is_good)

    chosen = _HEAD_WEIGHTS[0]
    for weight in _HEAD_WEIGHTS[1:]:
        if errors(weight) < errors(chosen) / 2:
            chosen = weight
    return chosen


def _threshold(scores: Vectors, share: float) -> float:
    """Returns the score that at most this share of new good parts is expected to exceed.

    It is the conformal quantile of the held-out scores. Where those are too few to have one, it
    lies beyond them all.
    """
    rank = math.ceil((len(scores) + 1) * (1 - share))
    if rank <= len(scores):
        return float(np.sort(scores)[rank - 1]) + 1e-4
    return max(float(scores.max()), statistics.prediction_limit(scores, share)) + 1e-4

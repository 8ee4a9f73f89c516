"""Fits a model's thresholds, review rule and out-of-distribution model, using held-out images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline import tasks
from shardline.datasets.dataset import Dataset
from shardline.heads.choosing import balanced_sample
from shardline.heads.linear import MOST_HELD_OUT, HeldOut
from shardline.inference import out_of_distribution
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records.features import EARLIER_BLOCKS, POOLED
from shardline.records.models import Estimate, Recipe
from shardline.records.thresholds import Review
from shardline.registry.features import Features, Vectors
from shardline.table import images as distinct
from shardline.table.columnar import Digests, Mask, Rows
from shardline.table.examples import Examples
from shardline.tasks import statistics
from shardline.training import good_parts

_FEWEST_FOR_DISTANCE = 5
_USUAL_FOR_DISTANCE, _FOR_DISTANCE_PER_LABEL = 2000, 10
"""The number of images that the out-of-distribution model is fitted to, unless labels are many."""
_NEGLIGIBLE = 1e-5
"""A smaller probability is stored as 0, which compresses well."""


@dataclass(frozen=True)
class HeldOutFit:
    """The thresholds, review rule and score estimates of a model. None has seen the test split."""

    thresholds: list[float] | None
    review: Review
    distance_model: DistanceModel
    validation: Estimate | None
    overall: Estimate | None
    answers: tuple[Digests, Vectors] | None = None
    """The held-out images' ids and probabilities, as `Model.held_out_table` returns them."""


def on_validation(head: Any, features: Features) -> HeldOut:
    """Returns a Keras head's logits for the validation images, after gradient training."""
    rows = np.flatnonzero(features.images.where("split", "validation"))[:MOST_HELD_OUT]
    if not len(rows):
        return HeldOut(rows, np.empty((0, 0), np.float32))
    return HeldOut(rows, logits_of(head, features.whole(rows)))


def logits_of(head: Any, vectors: Vectors) -> Vectors:
    """Returns a Keras head's logits for rows of features, computed in batches."""
    parts = np.array_split(vectors, len(vectors) // 1024 + 1)
    return np.concatenate([head(part, training=False) for part in parts], dtype=np.float32)


def fit(
    dataset: Dataset,
    recipe: Recipe,
    features: Features,
    held_out: HeldOut,
    precision: float,
    is_frozen: bool,
) -> HeldOutFit:
    """Fits the thresholds, the review rule and the out-of-distribution model.

    `precision` is the target for the answers that are not marked for review.
    """
    is_validation = features.images.where("split", "validation")
    distance_model, most_distance = _fit_distance_model(
        features, is_validation, is_frozen, by_class=recipe.mode != "taught"
    )
    review = Review(
        precision=precision, least_confidence=0.0, most_distance=most_distance, held_out=[]
    )
    from_good_parts = np.empty((len(held_out.rows), 0), np.float32)
    if normal := recipe.normal_class:
        if found := good_parts.fit(dataset, features, normal, held_out.rows):
            distance_model = distance_model._replace(memory=found[0], memory_owners=found[1])
            from_good_parts = found[2][:, None]
        if normal.is_alone:
            ids = features.images.digests("id")[held_out.rows]
            table = np.hstack([dataset.task.probabilities(held_out.logits), from_good_parts])
            return HeldOutFit(None, review, distance_model, None, None, (ids, table))
    if not len(held_out.rows):
        return HeldOutFit(None, review, distance_model, None, None)

    images = features.images.take(held_out.rows)
    targets = dataset.targets(images)
    thresholds = dataset.task.fitted_thresholds(held_out.logits, targets)
    task = tasks.named(dataset.task.name, thresholds)
    probabilities = task.probabilities(held_out.logits)
    truth = task.multi_hot(targets, len(dataset.classes))

    def estimate(chosen: Mask) -> Estimate | None:
        if not chosen.any():
            return None
        score = task.score_of(probabilities[chosen], truth[chosen])
        return Estimate(score=score, count=int(chosen.sum()))

    is_right = (task.decided(probabilities) == truth).all(1)
    review = review.replace(
        held_out=statistics.coverage_curve(task.confidence(probabilities), is_right),
        worth_each=statistics.effective_count(is_right, _group_numbers(images)) / len(images),
    )
    rounded = np.where(probabilities < _NEGLIGIBLE, 0, probabilities)
    return HeldOutFit(
        thresholds,
        statistics.review_aimed_at(review, precision),
        distance_model,
        estimate(is_validation[held_out.rows]),
        estimate(np.ones_like(is_right)),
        (images.digests("id"), np.hstack([rounded, from_good_parts])),
    )


def _group_numbers(images: Examples) -> Rows:
    names = zip(images.values("group"), images.values("id"), strict=True)
    return np.unique([group or id for group, id in names], return_inverse=True)[1]


def _fit_distance_model(
    features: Features, is_validation: Mask, is_frozen: bool, by_class: bool
) -> tuple[DistanceModel, float | None]:
    """Returns the out-of-distribution model, and its distance limit if there are enough images.

    The limit comes from images that the model was not fitted to. For a trained backbone, these are
    validation images where possible: it clusters its own training images, so they would set the
    limit too low. Without `by_class` it is a single Gaussian, which suits an integer backbone.
    """
    sets_limit = is_validation
    if is_frozen or is_validation.sum() < _FEWEST_FOR_DISTANCE:
        sets_limit = is_validation | (distinct.fold_hashes(features.images) % 5 == 0)
    if min(sets_limit.sum(), (~sets_limit).sum()) < _FEWEST_FOR_DISTANCE:
        return DistanceModel.fit(features.vectors), None
    labels = features.images.coded("label").codes * by_class
    count = max(_USUAL_FOR_DISTANCE, _FOR_DISTANCE_PER_LABEL * len(np.unique(labels)))
    fitted, judged = np.flatnonzero(~sets_limit), np.flatnonzero(sets_limit)[:_USUAL_FOR_DISTANCE]
    fitted = fitted[balanced_sample(labels[fitted], min(count, out_of_distribution.MOST_FITTED))]
    rows = np.union1d(fitted, judged)
    vectors = features.read(rows, {POOLED, EARLIER_BLOCKS} & set(features.store.layout.names))
    unseen = vectors[sets_limit[rows]]
    distance_model = DistanceModel.fit(vectors[~sets_limit[rows]], labels[fitted])
    distance_model = distance_model.with_angle_scale(unseen)
    return distance_model, out_of_distribution.limit(distance_model.distances(unseen))

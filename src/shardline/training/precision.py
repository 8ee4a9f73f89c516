"""Decides whether a frozen backbone may run in 8 bits, by what that does to the answers."""

from collections.abc import Callable, Iterable

import numpy as np

from shardline.datasets.dataset import Dataset
from shardline.heads import linear
from shardline.heads.ensemble import Ensemble
from shardline.heads.loss import Loss
from shardline.inference import eight_bits
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records.features import POOLED
from shardline.records.models import EightBitError
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.table.examples import Examples
from shardline.training import trials

_FEWEST_IMAGES = 400
"""With fewer images, trying out 8 bits would cost more time than it saves."""
_SAMPLE, _MOST_LABELS, _FEWEST_PER_LABEL, _SMALLEST_SAMPLE = 100, 20, 4, 40
_MOST_CHANGE = 0.03
"""The largest mean change in a held-out answer's probabilities that 8 bits may cause."""
_SAFETY_FACTOR = 1.5
"""The largest error on any image is taken to be this multiple of the largest in the sample."""


def allows_eight_bits(
    dataset: Dataset,
    exact: FeatureStore,
    quantised: FeatureStore,
    compute: Callable[[FeatureStore, Examples], Iterable[Batch]],
) -> bool:
    """Returns whether 8 bits are faster on this CPU, and change a sample's answers only a little.

    A linear head is cross-validated on the sample's 8-bit features, and then answers the held-out
    images in both precisions. `compute` fills a store with the features of some images.
    """
    if dataset.count("train") < _FEWEST_IMAGES or not eight_bits.cpu_has_fast_int8():
        return False
    images = trials.sample(dataset, _SAMPLE, _MOST_LABELS, _FEWEST_PER_LABEL)
    if len(images) < _SMALLEST_SAMPLE:
        return False

    def pooled(store: FeatureStore) -> Vectors:
        return store.get(
            images.digests("id"),
            [POOLED],
            lambda is_missing: compute(store, images.take(is_missing)) if is_missing.any() else (),
        ).vectors

    precise, rounded = pooled(exact), pooled(quantised)
    problem, task = trials.problem_for(dataset, images, rounded), dataset.task
    solved = linear.solve(problem, Loss(task))
    changes = []
    for fold in problem.held_out:
        head = solved.warm_start.candidates["linear"].members[fold]
        first, second = (
            task.probabilities(
                head.logits(rows[problem.folds == fold]) / solved.summary.temperature
            )
            for rows in (precise, rounded)
        )
        changes.append(np.abs(first - second).max(1))
    return bool(np.concatenate(changes).mean() <= _MOST_CHANGE)


def eight_bit_error(
    images: Examples,
    exact: FeatureStore,
    quantised: FeatureStore,
    heads: Ensemble,
    distance_model: DistanceModel,
) -> EightBitError | None:
    """Measures how far 8 bits move a model's answers, on images that are stored in both precisions.

    Serving computes an answer again in float32 if a change this large could alter it. Returns None
    if there are no such images.
    """
    ids = images.digests("id")
    if not len(ids := ids[exact.has(ids)][:_SAMPLE]):
        return None
    precise, rounded = (store.get(ids, store.layout.names).vectors for store in (exact, quantised))
    logit = np.abs(heads.logits(precise) - heads.logits(rounded)).max()
    distance = np.abs(
        distance_model.distances(rounded) / distance_model.distances(precise) - 1
    ).max()
    least = EightBitError()
    return EightBitError(
        logit=max(least.logit, _SAFETY_FACTOR * float(logit)),
        distance=max(least.distance, _SAFETY_FACTOR * float(distance)),
    )

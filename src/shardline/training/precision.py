"""Decides whether a frozen backbone may run in 8 bits, by what that does to the answers."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from shardline.datasets.dataset import Dataset
from shardline.heads import linear
from shardline.heads.ensemble import Ensemble
from shardline.heads.loss import Loss
from shardline.inference import eight_bits, patch_memory
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records.features import POOLED, FeatureLayout
from shardline.records.models import EightBitError, EightBitRuntime, NormalClass
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.table.columnar import Mask
from shardline.table.examples import Examples
from shardline.tasks import inspection
from shardline.training import trials

_FEWEST_IMAGES = 400
"""With fewer images, trying out 8 bits would cost more time than it saves."""
_SAMPLE, _MOST_LABELS, _FEWEST_PER_LABEL, _SMALLEST_SAMPLE = 100, 20, 4, 40
_MOST_CHANGE = 0.03
"""The largest mean change in a held-out answer's probabilities that 8 bits may cause."""
_MOST_DISTANCE_CHANGE = 0.2
"""The same for a distance from the good parts, in standard deviations."""
_SAFETY_FACTOR = 1.5
"""The largest error on any image is taken to be this multiple of the largest in the sample."""


def worthwhile_runtime(dataset: Dataset) -> EightBitRuntime | None:
    """Returns the runtime in which 8 bits would save time on this dataset and this CPU, if any."""
    is_large = dataset.count("train") >= _FEWEST_IMAGES
    return next(iter(eight_bits.fast_runtimes()), None) if is_large else None


def allows_eight_bits(
    dataset: Dataset,
    normal: NormalClass | None,
    exact: FeatureStore,
    quantised: FeatureStore,
    compute: Callable[[FeatureStore, Examples], Iterable[Batch]],
) -> bool:
    """Returns whether 8 bits change a sample's answers only a little.

    `compute` fills a store with the features of some images.
    """

    def in_both(images: Examples, names: Collection[str]) -> tuple[Vectors, Vectors]:
        def rows(store: FeatureStore) -> Vectors:
            def missing(is_missing: Mask) -> Iterable[Batch]:
                return compute(store, images.take(is_missing)) if is_missing.any() else ()

            return store.get(images.digests("id"), names, missing).vectors

        return rows(exact), rows(quantised)

    if normal:
        good = dataset.images("train").by_id()
        good = good.take(np.flatnonzero(good.where("label", normal.name))[:_SMALLEST_SAMPLE])
        if len(good) < _SMALLEST_SAMPLE:
            return False
        if not _keeps_distances(*in_both(good, exact.layout.names), exact.layout):
            return False
        if normal.is_alone:
            return True
    images = trials.sample(dataset, _SAMPLE, _MOST_LABELS, _FEWEST_PER_LABEL)
    if len(images) < _SMALLEST_SAMPLE:
        return bool(normal)
    return _keeps_probabilities(dataset, images, *in_both(images, [POOLED]))


def _keeps_distances(precise: Vectors, rounded: Vectors, layout: FeatureLayout) -> bool:
    """Returns whether 8 bits move good parts' distances far less than those differ by themselves.

    A quarter of the images stand in for the memory.
    """
    count = len(rounded) // 4
    remembered = np.concatenate(patch_memory.patches_of(rounded[:count], layout))

    def log_distances(rows: Vectors) -> Vectors:
        patches = patch_memory.patches_of(rows[count:], layout)
        nearest = np.array([1 - (own @ remembered.T).max(1) for own in patches])
        return np.asarray(inspection.log_distances(patch_memory.image_distances(nearest)))

    first, second = log_distances(precise), log_distances(rounded)
    return bool(np.abs(first - second).mean() <= _MOST_DISTANCE_CHANGE * first.std())


def _keeps_probabilities(
    dataset: Dataset, images: Examples, precise: Vectors, rounded: Vectors
) -> bool:
    """Cross-validates a linear head on 8-bit embeddings, and compares its answers in both."""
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
    from_good_parts = None
    if distance_model.memory:
        first, second = (
            inspection.log_distances(
                np.array([distance_model.from_good_parts(row[None], exact.layout) for row in rows])
            )
            for rows in (rounded, precise)
        )
        from_good_parts = _SAFETY_FACTOR * float(np.abs(np.expm1(first - second)).max())
    return EightBitError(
        from_good_parts=from_good_parts,
        logit=max(least.logit, _SAFETY_FACTOR * float(logit)),
        distance=max(least.distance, _SAFETY_FACTOR * float(distance)),
    )

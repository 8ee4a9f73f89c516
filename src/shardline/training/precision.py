"""Decides whether a frozen backbone may run in 8 bits, by what that does to the answers."""

from collections.abc import Callable, Collection, Iterable
from typing import get_args

import numpy as np

from shardline.datasets.dataset import Dataset
from shardline.heads import linear
from shardline.heads.ensemble import Ensemble
from shardline.heads.loss import Loss
from shardline.inference import eight_bits, feature_job, patch_memory
from shardline.inference.extractor import Extractor
from shardline.inference.out_of_distribution import DistanceModel
from shardline.records import keys
from shardline.records.features import POOLED, FeatureLayout
from shardline.records.models import EightBitError, EightBitRuntime
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.table.columnar import Mask
from shardline.table.examples import Examples
from shardline.tasks import inspection
from shardline.tasks.task import Task
from shardline.training import trials
from shardline.training.plan import TrainingPlan

_FEWEST_IMAGES = 200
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
    is_large = dataset.count("train") + dataset.count("validation") >= _FEWEST_IMAGES
    return next(iter(eight_bits.fast_runtimes()), None) if is_large else None


class Precisions:
    """A frozen backbone's stored features, in float32 and in each runtime's 8 bits.

    The methods take an 8-bit `runtime`, or None for float32.
    """

    def __init__(
        self, plan: TrainingPlan, layout: FeatureLayout, load: Callable[[], Extractor]
    ) -> None:
        """`load` returns the backbone. It is called only when features have to be computed."""
        self._plan, self._layout, self._load = plan, layout, load
        self.images = plan.dataset.images("train", "validation").by_id()
        self.stores = {
            runtime: FeatureStore(
                plan.dataset.root, plan.features_key(keys.precision_of(runtime)), layout
            )
            for runtime in (None, *get_args(EightBitRuntime))
        }

    def compute(self, runtime: EightBitRuntime | None, images: Examples) -> Iterable[Batch]:
        """Computes these images' features, and stores them."""
        extractor = self._load().in_eight_bits(runtime) if runtime else self._load()
        assert extractor, "`choose` takes only a runtime that can run the backbone"
        key, plan = self.stores[runtime].key, self._plan
        return feature_job.add(extractor, key, plan.dataset, images, plan.settings)

    def choose(self, earlier: EightBitRuntime | None) -> EightBitRuntime | None:
        """Returns the runtime to train with. `earlier` is that of a model with this backbone.

        A head must learn from a single precision, or it could tell the classes by their rounding.
        So the one that has most of the images is kept, whichever machine computed them. 8 bits
        count only if a model has passed their check, since the trial of backbones stores them too.
        """
        for used in (earlier, None):
            if self.stores[used].has(self.images.digests("id")).mean() > 0.5:
                return used
        fast = worthwhile_runtime(self._plan.dataset)
        is_usable = fast and self._load().in_eight_bits(fast) and self._keeps_answers(fast)
        return fast if is_usable else None

    def error(
        self, runtime: EightBitRuntime, heads: Ensemble, distance_model: DistanceModel
    ) -> EightBitError | None:
        """Measures how far 8 bits move a model's answers, on the images stored in both precisions.

        Serving computes an answer again in float32 if a change this large could alter it. Returns
        None if there are no such images.
        """
        stored = np.flatnonzero(self.stores[None].has(self.images.digests("id")))[:_SAMPLE]
        if not len(stored):
            return None
        precise, rounded = self._in_both(runtime, self.images.take(stored), self._layout.names)
        task = self._plan.dataset.task
        return measured_error(task, heads, distance_model, precise, rounded, self._layout)

    def _keeps_answers(self, runtime: EightBitRuntime) -> bool:
        """Returns whether 8 bits change a sample's answers only a little."""
        dataset, layout, normal = self._plan.dataset, self._layout, self._plan.recipe.normal_class
        if normal:
            good = dataset.images("train").by_id()
            good = good.take(np.flatnonzero(good.where("label", normal.name))[:_SMALLEST_SAMPLE])
            if len(good) < _SMALLEST_SAMPLE:
                return False
            if not _keeps_distances(*self._in_both(runtime, good, layout.names), layout):
                return False
            if normal.is_alone:
                return True
        images = trials.sample(dataset, _SAMPLE, _MOST_LABELS, _FEWEST_PER_LABEL)
        if len(images) < _SMALLEST_SAMPLE:
            return bool(normal)
        return _keeps_probabilities(dataset, images, *self._in_both(runtime, images, [POOLED]))

    def _in_both(
        self, runtime: EightBitRuntime, images: Examples, names: Collection[str]
    ) -> tuple[Vectors, Vectors]:
        """Returns these images' features in float32 and in 8 bits, computing any missing ones."""

        def rows(used: EightBitRuntime | None) -> Vectors:
            def missing(is_missing: Mask) -> Iterable[Batch]:
                return self.compute(used, images.take(is_missing)) if is_missing.any() else ()

            return self.stores[used].get(images.digests("id"), names, missing).vectors

        return rows(None), rows(runtime)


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


def measured_error(
    task: Task,
    heads: Ensemble,
    distance_model: DistanceModel,
    precise: Vectors,
    rounded: Vectors,
    layout: FeatureLayout,
) -> EightBitError:
    """Returns the error to allow for, given a sample's features in float32 and in 8 bits."""
    changes = heads.logits(precise) - heads.logits(rounded)
    # A softmax ignores a change that all logits share, so only their spread counts there.
    logit = np.abs(changes).max() if task.is_multi_label else np.ptp(changes, axis=1).max() / 2
    distance = np.abs(
        distance_model.distances(rounded) / distance_model.distances(precise) - 1
    ).max()
    least = EightBitError()
    least_logit = least.logit if len(precise) < _SMALLEST_SAMPLE else 0.0
    from_good_parts = None
    if distance_model.memory:
        first, second = (
            inspection.log_distances(
                np.array([distance_model.from_good_parts(row[None], layout) for row in rows])
            )
            for rows in (rounded, precise)
        )
        from_good_parts = _SAFETY_FACTOR * float(np.abs(np.expm1(first - second)).max())
    return EightBitError(
        from_good_parts=from_good_parts,
        logit=max(least_logit, _SAFETY_FACTOR * float(logit)),
        distance=max(least.distance, _SAFETY_FACTOR * float(distance)),
    )

"""Detects drift with three tests of whether two sets of images come from one distribution.

Each is a permutation test: it asks how often a random split of all the images would differ as much.
So its p-value is valid however the features are distributed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.base import progress
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.datasets import stored_images
from shardline.evaluation import embeddings
from shardline.inference import out_of_distribution
from shardline.inference.out_of_distribution import DistanceModel
from shardline.inference.runtimes import SplitRuntime
from shardline.records.evaluations import DriftTest
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import loading
from shardline.settings import Settings
from shardline.table.examples import Examples
from shardline.tasks.answers import MultiHot

_SHUFFLES = 1999
_STRANGEST_SHARE, _FEWEST_STRANGEST = 0.02, 8
FEWEST_IMAGES = 10
_TYPICAL = 12

Figures = npt.NDArray[np.float32]

MOST_IMAGES = 2000
"""The most images in either sample. More would find differences too small to matter."""


class Sample(NamedTuple):
    """One side of a drift test: pooled embeddings, out-of-distribution distances and predictions.

    Neither the backbone nor the distance model was fitted to its images.
    """

    vectors: Vectors
    distances: Figures
    multi_hot: MultiHot
    """The predicted labels. They may be for other images than `vectors` and `distances` are."""


def compare_samples(
    before: Sample, now: Sample, classes: Sequence[str], rate: float
) -> list[DriftTest]:
    """Runs the drift tests on two samples. The tests share the false alarm `rate` equally."""
    found = {
        "strangers": _test_outliers(before.distances, now.distances),
        "features": _test_features(before.vectors, now.vectors),
    }
    if len(before.multi_hot) >= FEWEST_IMAGES:
        found["classes"] = _test_classes(before.multi_hot, now.multi_hot, classes)
    return [
        DriftTest.model_validate(
            {"name": name, "finding": text, "p_value": p, "alarm": p <= rate / len(found)}
        )
        for name, (p, text) in found.items()
    ]


def _test_outliers(before: Figures, now: Figures) -> tuple[float, str]:
    """Tests whether too many of the most distant images are new, which detects a few outliers.

    Like the other two tests, it returns the p-value and a description of the finding.
    """
    from scipy import stats  # Slow to import, and training needs this module too.

    total = len(before) + len(now)
    looked_at = min(total // 2, max(_FEWEST_STRANGEST, round(_STRANGEST_SHARE * total)))
    farthest = np.argsort(-np.r_[before, now], kind="stable")[:looked_at]
    new = int((farthest >= len(before)).sum())
    expected = looked_at * len(now) / total
    text = f"{new} of the {looked_at} most unusual images are new, where {expected:.1f} is expected"
    return float(stats.hypergeom.sf(new - 1, total, len(now), looked_at)), text


def _test_features(before: Vectors, now: Vectors) -> tuple[float, str]:
    """Tests for a small shift in all images, by maximum mean discrepancy with a Gaussian kernel."""
    pooled = np.concatenate([before, now])
    pooled = (pooled - pooled.mean(0)) / (pooled.std(0) + 1e-2 * pooled.std(0).mean() + 1e-12)
    squares = (pooled**2).sum(1)
    apart = np.maximum(squares[:, None] + squares - 2 * pooled @ pooled.T, 0)
    kernel = np.exp(-apart / (np.median(apart) + 1e-12))
    np.fill_diagonal(kernel, kernel.mean())
    p, times = _permutation_test(
        len(before), len(now), lambda signs: ((signs @ kernel) * signs).sum(1)
    )
    return p, f"as a whole they lie {times:+.1f} standard deviations beyond a random draw"


def _test_classes(before: MultiHot, now: MultiHot, classes: Sequence[str]) -> tuple[float, str]:
    """Tests for a change in how often each class is predicted, by Pearson's statistic."""
    pooled = np.concatenate([before, now]).astype(np.float32)
    shares = pooled.mean(0)
    scaled = pooled / np.sqrt(np.maximum(shares, 1e-9))
    p, _ = _permutation_test(len(before), len(now), lambda signs: ((signs @ scaled) ** 2).sum(1))
    old, new = before.mean(0), now.mean(0)
    if np.array_equal(old, new):
        return p, "each class has the same share of answers as before"
    most = int(np.abs(new - old).argmax())
    return p, f"{classes[most]!r} changed most, from {old[most]:.0%} to {new[most]:.0%} of answers"


def _permutation_test(
    old: int, new: int, statistic: Callable[[Figures], Figures]
) -> tuple[float, float]:
    """Returns a permutation test's p-value, and the true split's z-score among the random splits.

    `statistic` gets a row of weights for each split. A sum with those weights is the difference
    between the means of the split's two sides.
    """
    true = np.r_[np.full(old, -1 / old), np.full(new, 1 / new)].astype(np.float32)
    random = np.random.default_rng(0).permuted(np.tile(true, (_SHUFFLES, 1)), axis=1)
    observed, *others = statistic(np.vstack([true, random]))
    as_high = sum(value >= observed - 1e-4 * abs(observed) - 1e-9 for value in others)
    return (1 + int(as_high)) / (1 + _SHUFFLES), float(
        (observed - np.mean(others)) / (np.std(others) + 1e-12)
    )


@dataclass(frozen=True)
class Reference:
    """The baseline that new images are compared with.

    It has an out-of-distribution model fitted to some training images, and a sample of other
    images.
    """

    runtime: SplitRuntime
    distance_model: DistanceModel
    sample: Sample
    typical: dict[str, str]
    """Thumbnails of some random training images, by id."""

    def sample_of(self, vectors: Vectors) -> Sample:
        """Returns the sample for new images, given a row of features for each."""
        pooled_embeddings = self.runtime.description.layout.pooled(vectors)
        return Sample(
            pooled_embeddings,
            self.distance_model.distances(vectors),
            _predict_labels(self.runtime, vectors),
        )


def reference_for(model: Model, runtime: SplitRuntime, key: str) -> Reference:
    """Builds a model's drift baseline from the dataset that it was trained on.

    `key` names the store of the runtime's features. Both sides of a test must have one precision.

    A model behaves differently on images that it was fitted to, so the sample avoids those.
    """
    dataset, training = datasets.find(model.root, model.card.dataset), model.card.training
    if dataset is None:
        raise InputError(
            f"The images of model {model.id} have been pruned. Name a newer one with --model."
        )
    trained_on = dataset.images("train").by_id()
    held_out = dataset.images("test", "validation")
    if training.solved_head and training.mode == "frozen":  # It is fitted to validation too.
        held_out = dataset.images("test")
    compared = held_out
    if training.mode == "frozen":  # A frozen backbone was not fitted to the training images.
        trained_on, compared = (trained_on.take(np.arange(n, len(trained_on), 2)) for n in (0, 1))
    if len(compared) < FEWEST_IMAGES:
        raise InputError(
            f"Model {model.id} has only {len(compared)} images to compare with, and needs "
            f"{FEWEST_IMAGES}. Train one on more images, or with a higher data.test."
        )

    def features_of(images: Examples, key: str) -> Vectors:
        chosen = _random_sample(images, MOST_IMAGES)
        with progress.Bar("Reference", len(chosen)) as bar:
            used = runtime if key else loading.with_features(model)
            return embeddings.compute_all(
                model, used, dataset, chosen, bar, Settings(), key
            ).vectors

    fitted = embeddings.compute_pooled(
        model, dataset, _random_sample(trained_on, out_of_distribution.MOST_FITTED), 0
    )
    distance_model, vectors = (
        DistanceModel.fit(fitted.vectors),
        model.card.layout.pooled(features_of(compared, key)),
    )
    multi_hot = _predict_labels(runtime, features_of(held_out, ""))  # Evaluation stored those.
    sample = Sample(vectors, distance_model.distances(vectors), multi_hot)
    typical = stored_images.thumbnails(dataset, _random_sample(trained_on, _TYPICAL))
    return Reference(runtime, distance_model, sample, typical)


def _random_sample(images: Examples, most: int) -> Examples:
    """Returns up to `most` images in order of id, which is a random sample as ids are hashes."""
    return images.by_id().take(np.arange(min(most, len(images))))


def _predict_labels(runtime: SplitRuntime, vectors: Vectors) -> MultiHot:
    rows = [output.probabilities for output in runtime.from_features(vectors)]
    shape = len(rows), len(runtime.description.classes)
    return np.asarray(runtime.task.decided(np.array(rows, np.float32).reshape(shape)))

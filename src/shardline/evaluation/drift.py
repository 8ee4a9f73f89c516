"""Three tests of whether two sets of images come from one source.

Each asks how often a random split of all the images would differ as much, so its p-value holds
whatever the features are like.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.base import progress
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.evaluation import embeddings
from shardline.inference import out_of_distribution
from shardline.inference.out_of_distribution import DistanceModel
from shardline.inference.runtimes import InHalves
from shardline.records.evaluations import DriftTest
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.settings import Settings
from shardline.table.examples import Examples
from shardline.tasks.answers import MultiHot

_SHUFFLES = 1999
_STRANGEST_SHARE, _FEWEST_STRANGEST = 0.02, 8
FEWEST_IMAGES = 10

Figures = npt.NDArray[np.float32]

MOST_IMAGES = 2000
"""On either side. More would find differences too small to matter."""


class Sample(NamedTuple):
    """Images that neither the features nor the distances were fitted to."""

    vectors: Vectors
    distances: Figures
    multi_hot: MultiHot
    """The predictions, which may be for other images than the rest."""


def compare_samples(
    before: Sample, now: Sample, classes: Sequence[str], rate: float
) -> list[DriftTest]:
    """They share the rate of false alarms equally."""
    found = {
        "strangers": _strangers(before.distances, now.distances),
        "features": _features(before.vectors, now.vectors),
    }
    if len(before.multi_hot) >= FEWEST_IMAGES:
        found["classes"] = _classes(before.multi_hot, now.multi_hot, classes)
    return [
        DriftTest.model_validate(
            {"name": name, "finding": text, "p_value": p, "alarm": p <= rate / len(found)}
        )
        for name, (p, text) in found.items()
    ]


def _strangers(before: Figures, now: Figures) -> tuple[float, str]:
    """For a few images that are far off: how many of the farthest are new?"""
    from scipy import stats  # Slow to import, and training needs this module too.

    total = len(before) + len(now)
    looked_at = min(total // 2, max(_FEWEST_STRANGEST, round(_STRANGEST_SHARE * total)))
    farthest = np.argsort(-np.r_[before, now], kind="stable")[:looked_at]
    new = int((farthest >= len(before)).sum())
    expected = looked_at * len(now) / total
    text = f"{new} of the {looked_at} most unusual images are new, where {expected:.1f} is expected"
    return float(stats.hypergeom.sf(new - 1, total, len(now), looked_at)), text


def _features(before: Vectors, now: Vectors) -> tuple[float, str]:
    """For a small change in all of them: the maximum mean discrepancy, with a Gaussian kernel."""
    pooled = np.concatenate([before, now])
    pooled = (pooled - pooled.mean(0)) / (pooled.std(0) + 1e-2 * pooled.std(0).mean() + 1e-12)
    squares = (pooled**2).sum(1)
    apart = np.maximum(squares[:, None] + squares - 2 * pooled @ pooled.T, 0)
    kernel = np.exp(-apart / (np.median(apart) + 1e-12))
    np.fill_diagonal(kernel, kernel.mean())
    p, times = _shuffled(len(before), len(now), lambda signs: ((signs @ kernel) * signs).sum(1))
    return p, f"as a whole they lie {times:+.1f} standard deviations beyond a random draw"


def _classes(before: MultiHot, now: MultiHot, classes: Sequence[str]) -> tuple[float, str]:
    """Pearson's statistic, for how often each class is predicted."""
    pooled = np.concatenate([before, now]).astype(np.float32)
    shares = pooled.mean(0)
    scaled = pooled / np.sqrt(np.maximum(shares, 1e-9))
    p, _ = _shuffled(len(before), len(now), lambda signs: ((signs @ scaled) ** 2).sum(1))
    old, new = before.mean(0), now.mean(0)
    most = int(np.abs(new - old).argmax())
    return p, f"{classes[most]!r} changed most, from {old[most]:.0%} to {new[most]:.0%} of answers"


def _shuffled(old: int, new: int, statistic: Callable[[Figures], Figures]) -> tuple[float, float]:
    """The p-value, and how many standard deviations the true split is above the random ones.

    `statistic` is given a row of weights for each split, which make a difference of two means.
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
    """The spread of some training images, and a sample of other images."""

    runtime: InHalves
    distance_model: DistanceModel
    sample: Sample

    def sample_of(self, vectors: Vectors) -> Sample:
        """For new images' features."""
        summaries = self.runtime.description.layout.pooled(vectors)
        return Sample(
            summaries, self.distance_model.distances(vectors), _predicted(self.runtime, vectors)
        )


def reference_for(model: Model, runtime: InHalves) -> Reference:
    """A model answers otherwise for images that it was fitted to, so those are no standard."""
    dataset, training = datasets.find(model.root, model.card.dataset), model.card.training
    if dataset is None:
        raise InputError(
            f"The images of model {model.id} have been pruned. Name a newer one with --model."
        )
    trained_on = dataset.images("train").by_id()
    held_out = dataset.images("test", "validation")
    if training.solved_head and training.mode == "frozen":  # It learns from both other splits.
        held_out = dataset.images("test")
    compared = held_out
    if training.mode == "frozen":  # Its features have learnt nothing from any of them.
        trained_on, compared = (trained_on.take(np.arange(n, len(trained_on), 2)) for n in (0, 1))
    if len(compared) < FEWEST_IMAGES:
        raise InputError(
            f"Model {model.id} has only {len(compared)} images to compare with, and needs "
            f"{FEWEST_IMAGES}. Train one on more images, or with a higher data.test."
        )

    def exact(images: Examples) -> Vectors:
        chosen = _first(images, MOST_IMAGES)
        with progress.Bar("Reference", len(chosen)) as bar:
            return embeddings.exact(model, runtime, dataset, chosen, bar, Settings()).vectors

    fitted = embeddings.complete(
        model, dataset, _first(trained_on, out_of_distribution.MOST_FITTED), 0
    )
    distance_model, vectors = (
        DistanceModel.fit(fitted.vectors),
        model.card.layout.pooled(exact(compared)),
    )
    multi_hot = _predicted(runtime, exact(held_out))
    return Reference(
        runtime, distance_model, Sample(vectors, distance_model.distances(vectors), multi_hot)
    )


def _first(images: Examples, most: int) -> Examples:
    """A random draw, since an id is a hash."""
    return images.by_id().take(np.arange(min(most, len(images))))


def _predicted(runtime: InHalves, vectors: Vectors) -> MultiHot:
    rows = [output.probabilities for output in runtime.from_features(vectors)]
    shape = len(rows), len(runtime.description.classes)
    return np.asarray(runtime.task.decided(np.array(rows, np.float32).reshape(shape)))

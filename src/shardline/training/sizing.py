"""Tries larger inputs on a sample of large images, to see whether their small details decide."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline.base import progress
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.exports import converting
from shardline.heads import choosing, linear
from shardline.heads.loss import Loss
from shardline.inference.extractor import Extractor, in_batches
from shardline.nn import networks
from shardline.records import keys
from shardline.records.datasets import Preprocessing
from shardline.records.features import FeatureLayout
from shardline.records.models import Recipe
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.settings import Model
from shardline.table import columnar
from shardline.table.columnar import Mask
from shardline.table.examples import Examples
from shardline.table.images import fold_hashes

_GOOD_ENOUGH = 0.95
_NOT_LEARNT = 2 / 3
"""With a label right less often than this, a size that does not pay may only be too small."""
_LEAST_GAIN, _STANDARD_ERRORS = 0.05, 2


class Candidate(NamedTuple):
    """How the images would be stored at one size, and what would be trained on them."""

    preprocessing: Preprocessing
    recipe: Recipe
    model: Model
    budget_bytes: int
    """For decoding."""


class _Tried(NamedTuple):
    size: int
    losses: Vectors
    accuracy: float
    worst_recall: float

    def beats(self, smaller: "_Tried") -> bool:
        gains = smaller.losses - self.losses
        is_significant = gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5
        return bool(is_significant) and self.accuracy >= smaller.accuracy + _LEAST_GAIN


def best_size(dataset: Dataset, sample: Examples, candidates: list[Candidate]) -> int:
    """The candidates come smallest first. A larger one has to be clearly better."""
    best = _tried(dataset, sample, candidates[0])
    for candidate in candidates[1:]:
        if best.accuracy >= _GOOD_ENOUGH:
            break
        larger = _tried(dataset, sample, candidate)
        if larger.beats(best):
            best = larger
        elif larger.worst_recall >= _NOT_LEARNT:
            break
    return best.size


def _tried(dataset: Dataset, sample: Examples, candidate: Candidate) -> _Tried:
    size = candidate.preprocessing.image_size
    layout, vectors = _features(dataset, sample, candidate)
    labels, loss = dataset.targets(sample), Loss(dataset.task)
    classes = len(dataset.classes)
    summaries, every = layout.pooled(vectors), np.arange(len(sample))
    problem = linear.problem_for(summaries, every, labels, fold_hashes(sample), classes)
    rows, logits = choosing.choose_heads(problem, layout, vectors.__getitem__, loss).held_out
    kinds = sample.coded("label").codes[rows]
    recalls = [loss.accuracy(logits[kinds == k], labels[rows][kinds == k]) for k in set(kinds)]
    accuracy = loss.accuracy(logits, labels[rows])
    progress.say(f"At {size} px, {accuracy:.0%} of {len(rows)} held-out images are right.")
    return _Tried(size, loss.judged(logits, labels[rows]), accuracy, min(recalls))


def _features(
    dataset: Dataset, sample: Examples, candidate: Candidate
) -> tuple[FeatureLayout, Vectors]:
    """They are stored, so that training at the chosen size need not make them again."""
    preprocessing, recipe, model, budget_bytes = candidate
    view = recipe.resize_mode(preprocessing)
    network = networks.pretrained(dataset.root, model, view.side)
    key, layout = keys.of_features(recipe, "", preprocessing, "float32"), network.layout

    def compute(is_missing: Mask) -> Iterator[Batch]:
        if not (missing := sample.take(is_missing)):
            return
        extractor = Extractor(converting.backbone_to_litert(network.backbone, layout), view, layout)
        files = stored_images.for_model(dataset, missing, preprocessing, budget_bytes)
        with progress.Bar(f"Try {preprocessing.image_size} px", len(missing)) as bar:
            for ids, rows in in_batches(extractor, files, view):
                bar.advance(len(ids))
                yield columnar.parse_ids(ids), np.stack(rows)

    store = FeatureStore(dataset.root, key, layout)
    return layout, store.get(sample.digests("id"), layout.names, compute).vectors

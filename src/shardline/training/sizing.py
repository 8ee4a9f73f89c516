"""Chooses the input size, by testing on a sample whether larger inputs classify better."""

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
_LOW_RECALL = 2 / 3
"""While some label's recall is below this, larger sizes are tried even after one with no gain."""
_LEAST_GAIN, _STANDARD_ERRORS = 0.05, 2


class Candidate(NamedTuple):
    """How the images would be stored at one size, and what would be trained on them."""

    preprocessing: Preprocessing
    recipe: Recipe
    model: Model
    budget_bytes: int
    """The memory budget for decoding."""


class _SizeResult(NamedTuple):
    size: int
    losses: Vectors
    accuracy: float
    worst_recall: float

    def beats(self, smaller: "_SizeResult") -> bool:
        gains = smaller.losses - self.losses
        is_significant = gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5
        return bool(is_significant) and self.accuracy >= smaller.accuracy + _LEAST_GAIN


def best_size(dataset: Dataset, sample: Examples, candidates: list[Candidate]) -> int:
    """Returns the best image size.

    The candidates come smallest first, and a larger one has to be clearly better.
    """
    best = _evaluate(dataset, sample, candidates[0])
    for candidate in candidates[1:]:
        if best.accuracy >= _GOOD_ENOUGH:
            break
        larger = _evaluate(dataset, sample, candidate)
        if larger.beats(best):
            best = larger
        elif larger.worst_recall >= _LOW_RECALL:
            break
    return best.size


def _evaluate(dataset: Dataset, sample: Examples, candidate: Candidate) -> _SizeResult:
    size = candidate.preprocessing.image_size
    layout, vectors = _features(dataset, sample, candidate)
    labels, loss = dataset.targets(sample), Loss(dataset.task)
    classes = len(dataset.classes)
    embeddings, every = layout.pooled(vectors), np.arange(len(sample))
    problem = linear.problem_for(embeddings, every, labels, fold_hashes(sample), classes)
    rows, logits = choosing.choose_heads(problem, layout, vectors.__getitem__, loss).held_out
    label_codes = sample.coded("label").codes[rows]
    recalls = [
        loss.accuracy(logits[label_codes == k], labels[rows][label_codes == k])
        for k in set(label_codes)
    ]
    accuracy = loss.accuracy(logits, labels[rows])
    progress.say(f"At {size} px, {accuracy:.0%} of {len(rows)} held-out images are right.")
    return _SizeResult(size, loss.judged(logits, labels[rows]), accuracy, min(recalls))


def _features(
    dataset: Dataset, sample: Examples, candidate: Candidate
) -> tuple[FeatureLayout, Vectors]:
    """Returns the sample's features, and stores them so that training at this size reuses them."""
    preprocessing, recipe, model, budget_bytes = candidate
    resize_mode = recipe.resize_mode(preprocessing)
    network = networks.pretrained(dataset.root, model, resize_mode.side)
    key, layout = keys.of_features(recipe, "", preprocessing, "float32"), network.layout

    def compute(is_missing: Mask) -> Iterator[Batch]:
        if not (missing := sample.take(is_missing)):
            return
        extractor = Extractor(
            converting.backbone_to_litert(network.backbone, layout), resize_mode, layout
        )
        files = stored_images.for_model(dataset, missing, preprocessing, budget_bytes)
        with progress.Bar(f"Try {preprocessing.image_size} px", len(missing)) as bar:
            for ids, rows in in_batches(extractor, files, resize_mode):
                bar.advance(len(ids))
                yield columnar.parse_ids(ids), np.stack(rows)

    store = FeatureStore(dataset.root, key, layout)
    return layout, store.get(sample.digests("id"), layout.names, compute).vectors

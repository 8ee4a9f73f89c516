"""Tries a frozen model on a small sample of a dataset, so that candidates can be compared."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline.base import progress
from shardline.base.errors import ShardlineError
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.heads import choosing, linear
from shardline.heads.loss import Loss
from shardline.inference.extractor import in_batches
from shardline.records import keys
from shardline.records.datasets import Preprocessing
from shardline.records.features import POOLED_ONLY, FeatureLayout
from shardline.records.models import EightBitRuntime, Recipe
from shardline.registry.features import Batch, FeatureStore, Vectors
from shardline.serving import frozen_backbone
from shardline.settings import Model
from shardline.table import columnar
from shardline.table.columnar import Mask
from shardline.table.examples import Examples
from shardline.table.images import fold_hashes


class Candidate(NamedTuple):
    """How the images would be stored, and what would be trained on them."""

    preprocessing: Preprocessing
    recipe: Recipe
    model: Model
    budget_bytes: int
    """The memory budget for decoding."""
    eight_bit_runtime: EightBitRuntime | None = None

    def store(self, root: str, layout: FeatureLayout) -> FeatureStore:
        """Returns the store in which training this candidate would look for its features."""
        precision = keys.precision_of(self.eight_bit_runtime)
        key = keys.of_features(self.recipe, "", self.preprocessing, precision)
        return FeatureStore(root, key, layout)


class Rows(NamedTuple):
    """A sample's features."""

    layout: FeatureLayout
    vectors: Vectors


class Result(NamedTuple):
    """How a candidate did on each image of the sample, when that was held out."""

    losses: Vectors
    accuracy: float
    worst_recall: float

    def gain_over(self, other: "Result") -> float:
        """Returns by how many standard errors its mean loss is below the other's."""
        gains = other.losses - self.losses
        return float(gains.mean() / (gains.std() / len(gains) ** 0.5 + 1e-12))


def sample(dataset: Dataset, size: int, most_labels: int, fewest_per_label: int) -> Examples:
    """Returns training images of the commonest labels, as balanced as they allow, sorted by id.

    A larger sample contains a smaller one. It is empty unless two labels have enough images, in
    two folds.
    """
    images = dataset.images("train", "validation").by_id()
    labels = images.coded("label").codes
    counts = np.bincount(labels)
    common = np.argsort(-counts, kind="stable")[:most_labels]
    common = common[counts[common] >= fewest_per_label]
    rows = [np.flatnonzero(labels == label)[: size // len(common)] for label in common]
    chosen = images.take(np.sort(np.concatenate([np.arange(0), *rows])))
    is_usable = len(common) > 1 and len(set((fold_hashes(chosen) % 5).tolist())) > 1
    return chosen if is_usable else images.take(np.arange(0))


def features(dataset: Dataset, images: Examples, candidate: Candidate, title: str) -> Rows:
    """Returns a sample's features, and stores them so that training this candidate reuses them."""
    preprocessing, recipe, model, budget_bytes, runtime = candidate
    resize_mode = recipe.resize_mode(preprocessing)
    converted = frozen_backbone.convert(dataset.root, model, resize_mode, recipe.has_all_patches)
    if not converted:
        raise ShardlineError(f"LiteRT cannot run {model.name}.")
    extractor, layout = converted.extractor, converted.extractor.layout

    def compute(is_missing: Mask) -> Iterator[Batch]:
        if not (missing := images.take(is_missing)):
            return
        used = (runtime and extractor.in_eight_bits(runtime)) or extractor
        files = stored_images.for_model(dataset, missing, preprocessing, budget_bytes)
        with progress.Bar(title, len(missing)) as bar:
            for ids, rows in in_batches(used, files, resize_mode):
                bar.advance(len(ids))
                yield columnar.parse_ids(ids), np.stack(rows)

    store = candidate.store(dataset.root, layout)
    return Rows(layout, store.get(images.digests("id"), layout.names, compute).vectors)


def problem_for(dataset: Dataset, images: Examples, pooled: Vectors) -> linear.Problem:
    """Returns the cross-validation problem of a sample's pooled embeddings."""
    every, labels = np.arange(len(images)), dataset.targets(images)
    return linear.problem_for(pooled, every, labels, fold_hashes(images), len(dataset.classes))


def evaluate(dataset: Dataset, images: Examples, rows: Rows, with_all_heads: bool = True) -> Result:
    """Cross-validates the heads that training would try, or only the linear one."""
    loss, problem = (
        Loss(dataset.task),
        problem_for(dataset, images, rows.layout.pooled(rows.vectors)),
    )
    layout = rows.layout if with_all_heads else POOLED_ONLY
    held_out, logits = choosing.choose_heads(
        problem, layout, rows.vectors.__getitem__, loss
    ).held_out
    labels, codes = problem.labels[held_out], images.coded("label").codes[held_out]
    recalls = [loss.accuracy(logits[codes == k], labels[codes == k]) for k in set(codes)]
    return Result(loss.judged(logits, labels), loss.accuracy(logits, labels), min(recalls))

"""Scores how similar images are to some examples: overall, and in the examples' rarest patches."""

from collections.abc import Mapping

import numpy as np

from shardline.base import progress
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.evaluation import embeddings
from shardline.records.features import PATCHES
from shardline.records.models import Description
from shardline.registry.features import Vectors, moments
from shardline.registry.models import Model
from shardline.review.embedder import Embedder, File
from shardline.settings import Settings

_USUAL_IMAGES = 400
_AXES = 256
_RARE_PATCHES = 4
_COMMON = 0.8
"""The quantile over the usual images, of their best match to a patch, that rates its commonness.

So a patch is rare if even the closest fifth of the usual images have nothing like it.
"""


def usual_features(model: Model, embedder: Embedder) -> Vectors:
    """Returns the features of some training images, as a baseline for `Similarity`.

    The images are taken from few shards, so that few tables are read.
    """
    dataset = datasets.find(model.root, model.card.dataset) or datasets.load(model.root)
    images = dataset.images("train")
    images = images.take(np.argsort(images.coded("shard").codes, stable=True)[:_USUAL_IMAGES])
    with progress.Bar("Training images", len(images)) as bar:
        return embeddings.compute_float32(
            model, embedder.runtime, dataset, images, bar, Settings()
        ).vectors


def usual_among(files: Mapping[str, File], embedder: Embedder) -> Vectors:
    """Returns such a baseline from a random sample of some files, where there is no model yet."""
    sample = {id: files[id] for id in sorted(files)[:_USUAL_IMAGES]}
    with progress.Bar("Sample", len(sample)) as bar:
        batches = bar.track(embedder.features(sample, []), lambda batch: len(batch[0]))
        rows = [vectors for _, vectors in batches]
    if not rows:
        raise InputError(f"None of the {len(sample):,} images can be read.")
    return np.concatenate(rows)


class Similarity:
    """Scores images by their similarity to `examples`.

    A score is in standard deviations above the mean similarity of the `usual` images.
    """

    def __init__(self, examples: Vectors, usual: Vectors, model: Description) -> None:
        self._layout, self._has_patches = model.layout, PATCHES in model.layout.names
        self._mean, self._std = moments(self._layout.pooled(usual))
        self._wholes = self._whole(examples)
        self._rare = np.empty((0, 0), np.float32)
        if self._has_patches:
            # Whiten the patches, or the few directions in which lighting varies would dominate.
            patches = np.concatenate(self._layout.split(usual)[PATCHES])
            self._patch_mean = patches.mean(0)
            variances, axes = np.linalg.eigh(np.cov(patches.T, dtype=np.float32))
            floor = 1e-4 * variances[-1] + 1e-12
            self._whitening = (axes / np.sqrt(np.maximum(variances, floor)))[:, -_AXES:]
            others = self._patches(usual)
            self._rare = np.concatenate([_rarest(own, others) for own in self._patches(examples)])
        self._usual = [(part.mean(0), part.std(0) + 1e-6) for part in self._matches(usual)]

    def scores(self, features: Vectors) -> Vectors:
        """Returns each image's score, given a row of features per image."""
        pairs = zip(self._matches(features), self._usual, strict=True)
        parts = [((part - mean) / std).mean(1) for part, (mean, std) in pairs]
        return np.asarray(np.mean(parts, 0))

    def _matches(self, features: Vectors) -> list[Vectors]:
        """Returns each image's cosine similarity to each example, as images × examples.

        With patch tokens, a second array has that of each image's best patch to each rare patch.
        """
        matches = [self._whole(features) @ self._wholes.T]
        if self._has_patches:
            matches.append((self._patches(features) @ self._rare.T).max(1))
        return matches

    def _whole(self, features: Vectors) -> Vectors:
        return unit((self._layout.pooled(features) - self._mean) / self._std)

    def _patches(self, features: Vectors) -> Vectors:
        return unit((self._layout.split(features)[PATCHES] - self._patch_mean) @ self._whitening)


def _rarest(own: Vectors, others: Vectors) -> Vectors:
    commonness = np.quantile((others @ own.T).max(1), _COMMON, 0)
    return own[np.argsort(commonness)[:_RARE_PATCHES]]


def unit(vectors: Vectors) -> Vectors:
    """Scales vectors to unit length along the last axis."""
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))

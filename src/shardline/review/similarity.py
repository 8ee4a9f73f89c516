"""Scores how similar images are to some examples: overall, and in the examples' rarest patches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.base import progress
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.evaluation import embeddings
from shardline.records.features import PATCHES, FeatureLayout
from shardline.registry.features import Vectors, moments
from shardline.registry.models import Model
from shardline.review.embedder import Embedder, File
from shardline.settings import Settings

USUAL_IMAGES = 400
_AXES = 256
_RARE_PATCHES = 4
_COMMON = 0.8
"""The quantile over the usual images, of their best match to a patch, that rates its commonness.

So a patch is rare if even the closest fifth of the usual images have nothing like it.
"""


def usual_features(model: Model, embedder: Embedder) -> Vectors:
    """Returns the features of some training images, as a `Baseline`.

    The images are taken from few shards, so that few tables are read.
    """
    dataset = datasets.find(model.root, model.card.dataset) or datasets.load(model.root)
    images = dataset.images("train")
    images = images.take(np.argsort(images.coded("shard").codes, stable=True)[:USUAL_IMAGES])
    stored = [vectors for _, vectors in embedder.stored(images.digests("id"))]
    if 2 * sum(map(len, stored)) > len(images):
        return np.concatenate(stored)
    with progress.Bar("Training images", len(images)) as bar:
        return embeddings.compute_all(
            model, embedder.runtime, dataset, images, bar, Settings(), embedder.key
        ).vectors


def usual_among(files: Mapping[str, File], embedder: Embedder) -> Vectors:
    """Returns such a baseline from a random sample of some files, where there is no model yet."""
    sample = {id: files[id] for id in sorted(files)[:USUAL_IMAGES]}
    with progress.Bar("Sample", len(sample)) as bar:
        batches = bar.track(embedder.features(sample, []), lambda batch: len(batch[0]))
        rows = [vectors for _, vectors in batches]
    if not rows:
        raise InputError(f"None of the {len(sample):,} images can be read.")
    return np.concatenate(rows)


class Projected(NamedTuple):
    """Images as unit vectors: their pooled embeddings, and their whitened patches if known."""

    wholes: Vectors
    patches: npt.NDArray[np.floating[Any]] | None


class Baseline:
    """The features of some usual images, by which other images are standardised."""

    def __init__(self, usual: Vectors, layout: FeatureLayout) -> None:
        self._layout = layout
        self._mean, self._std = moments(layout.pooled(usual))
        if PATCHES in layout.names:
            # Whiten the patches, or the few directions in which lighting varies would dominate.
            patches = np.concatenate(layout.split(usual)[PATCHES])
            self._patch_mean = patches.mean(0)
            variances, axes = np.linalg.eigh(np.cov(patches.T, dtype=np.float32))
            floor = 1e-4 * variances[-1] + 1e-12
            self._whitening = (axes / np.sqrt(np.maximum(variances, floor)))[:, -_AXES:]
        self.usual = self.project(usual)

    def project(self, features: Vectors) -> Projected:
        """Standardises rows of features. Rows that end before the patches get none."""
        wholes = unit((self._layout.pooled(features) - self._mean) / self._std)
        if (patches := self._layout.split(features).get(PATCHES)) is None:
            return Projected(wholes, None)
        return Projected(wholes, unit((patches - self._patch_mean) @ self._whitening))


class Similarity:
    """Scores images by their similarity to `examples`.

    A score is in standard deviations above the mean similarity of the baseline's images.
    """

    def __init__(self, examples: Vectors, baseline: Baseline) -> None:
        self._baseline, usual = baseline, baseline.usual
        self._wholes, patches = baseline.project(examples)
        if patches is not None and usual.patches is not None:
            self._rare = np.concatenate([_rarest(own, usual.patches) for own in patches])
        self._usual = [(part.mean(0), part.std(0) + 1e-6) for part in self._matches(usual)]

    def scores(self, images: Vectors | Projected) -> Vectors:
        """Returns each image's score, given its row of features or its projection."""
        projected = images if isinstance(images, Projected) else self._baseline.project(images)
        pairs = zip(self._matches(projected), self._usual, strict=False)
        parts = [((part - mean) / std).mean(1) for part, (mean, std) in pairs]
        return np.asarray(np.mean(parts, 0))

    def _matches(self, images: Projected) -> list[Vectors]:
        """Returns each image's cosine similarity to each example, as images × examples.

        With patch tokens, a second array has that of each image's best patch to each rare patch.
        """
        matches = [images.wholes @ self._wholes.T]
        if images.patches is not None:
            matches.append((images.patches.astype(np.float32, copy=False) @ self._rare.T).max(1))
        return matches


def _rarest(own: Vectors, others: npt.NDArray[np.floating[Any]]) -> Vectors:
    commonness = np.quantile((others @ own.T).max(1), _COMMON, 0)
    return own[np.argsort(commonness)[:_RARE_PATCHES]]


def unit(vectors: Vectors) -> Vectors:
    """Scales vectors to unit length along the last axis."""
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))

"""Reads a model's features for a dataset's images, and computes missing ones on request."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardline.base import progress
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.imaging import decoding
from shardline.inference import feature_job
from shardline.inference.runtimes import LiteModel, Runtime, SplitRuntime
from shardline.records import keys
from shardline.records.features import POOLED
from shardline.registry.features import Batch, FeatureStore, FeatureTable, Vectors, moments
from shardline.registry.models import Model
from shardline.serving import loading
from shardline.settings import Settings
from shardline.table import columnar
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import Examples

_SAMPLE = 20_000
_CHUNK = 8192


@dataclass(frozen=True)
class Embeddings:
    """Images and their feature vectors, a row each. They are sorted by id, so in random order."""

    dataset: Dataset
    images: Examples
    vectors: Vectors
    key: str
    """The key of the backbone that produced the vectors."""

    @cached_property
    def _moments(self) -> tuple[Vectors, Vectors]:
        return moments(self.vectors[:_SAMPLE])

    def standardised(self, vectors: Vectors) -> Vectors:
        """Standardises `vectors` by the mean and standard deviation of these embeddings."""
        mean, std = self._moments
        return (vectors - mean) / std

    @cached_property
    def _lengths(self) -> Vectors:
        parts = (self.standardised(self.vectors[r]) for r in chunks(np.arange(len(self.vectors))))
        return np.concatenate([np.linalg.norm(part, axis=1, keepdims=True) for part in parts])

    def cosines(self, others: Vectors) -> Vectors:
        """Returns the cosine of each of these with each of `others`, all standardised."""
        (mean, std), others = self._moments, self.standardised(others)
        directions = (others / (np.linalg.norm(others, axis=1, keepdims=True) + 1e-12) / std).T
        return np.asarray((self.vectors @ directions - mean @ directions) / (self._lengths + 1e-12))

    def rows(self, *splits: str) -> Rows:
        """Returns the rows of the images in these splits."""
        return np.flatnonzero(self.images.where("split", *splits))


def chunks(rows: Rows) -> Iterator[Rows]:
    """Yields the rows in chunks that are small enough for their features to fit in memory."""
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def read_pooled(model: Model, dataset: Dataset, images: Examples) -> Embeddings:
    """Returns the pooled embeddings of those of the images that have been through the model."""
    images = images.by_id()
    table = _read_pooled(model, dataset, images)
    if table.is_known.all():
        return Embeddings(dataset, images, table.vectors, key_of(model))
    is_known = table.is_known
    return Embeddings(dataset, images.take(is_known), table.vectors[is_known], key_of(model))


def compute_pooled(
    model: Model, dataset: Dataset, images: Examples, budget_bytes: int
) -> Embeddings:
    """Returns the pooled embeddings of all the images. It loads the model only if it must."""
    images = images.by_id()
    table = _read_pooled(model, dataset, images)
    if missing := images.take(~table.is_known):
        runtime, key = quickest(model)
        with progress.Bar("Features", len(missing)) as bar:
            table.fill(
                _store(model, dataset, key).stream(
                    missing.digests("id"),
                    [POOLED],
                    lambda m: _compute_features(
                        model, runtime, dataset, missing.take(m), budget_bytes, bar
                    ),
                )
            )
    return Embeddings(dataset, images, table.vectors, key_of(model))


def quickest(model: Model) -> tuple[SplitRuntime, str]:
    """Returns the runtime that gives a model's features fastest, and the key of their store."""
    runtime = loading.with_features(model)
    quicker = runtime.as_trained()
    return quicker, key_of(model) if quicker is runtime else keys_of_any_precision(model)[1]


def compute_all(
    model: Model,
    runtime: Runtime,
    dataset: Dataset,
    images: Examples,
    bar: progress.Bar,
    settings: Settings,
    key: str = "",
) -> Embeddings:
    """Returns all the images' features from a runtime, which stores them under `key`.

    The default key is that of the backbone in float32, which a score needs.
    """
    images, store = images.by_id(), _store(model, dataset, key or key_of(model))

    def compute(is_missing: Mask) -> Iterable[Batch]:
        bar.advance(int((~is_missing).sum()))
        if not (missing := images.take(is_missing)):
            return ()
        if isinstance(runtime, LiteModel) and model.preprocessing == dataset.preprocessing:
            feature_job.run(runtime.extractor, store.key, dataset, missing, settings, bar.name)
            return ()
        budget_bytes = decoding.budget_in_bytes(settings.data.decode_memory_mb)
        return _compute_features(model, runtime, dataset, missing, budget_bytes, bar)

    table = store.get(images.digests("id"), store.layout.names, compute)
    return Embeddings(dataset, images, table.vectors, store.key)


def key_of(model: Model) -> str:
    """Returns the key under which a model's float32 features are stored."""
    return model.card.features or keys.digest(model.id)


def keys_of_any_precision(model: Model) -> list[str]:
    """Returns the keys of the model's stored features in any precision, float32 first.

    A fine-tuned model was also trained on features of its initial backbone. Those are left out.
    """
    card = model.card
    if not card.features:
        return [key_of(model)]
    is_frozen = card.training.mode == "frozen"
    return [card.features, *card.trained_on_features[0 if is_frozen else -1 :]]


def _store(model: Model, dataset: Dataset, key: str) -> FeatureStore:
    return FeatureStore(dataset.root, key, model.card.layout)


def _read_pooled(model: Model, dataset: Dataset, images: Examples) -> FeatureTable:
    table = FeatureTable(images.digests("id"))
    for key in dict.fromkeys(keys_of_any_precision(model)):
        table.fill(_store(model, dataset, key).stream(table.ids[~table.is_known], [POOLED]))
    return table


def _compute_features(
    model: Model,
    runtime: Runtime,
    dataset: Dataset,
    images: Examples,
    budget_bytes: int,
    bar: progress.Bar,
) -> Iterator[Batch]:
    """Yields batches of features computed in this process, with the model's own preprocessing."""
    files = stored_images.for_model(dataset, images, model.preprocessing, budget_bytes)
    batches = ((columnar.parse_ids(ids), rows) for ids, rows in runtime.embed(files))
    return bar.track(batches, lambda batch: len(batch[0]))

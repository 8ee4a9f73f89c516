"""A model's features for a dataset's images: those that are stored, or all of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardline.base import progress
from shardline.datasets import stored_images
from shardline.datasets.dataset import Dataset
from shardline.imaging import decoding
from shardline.records import keys
from shardline.registry.features import FeatureStore, FeatureTable, Vectors, moments
from shardline.registry.models import Model
from shardline.serving import feature_job, runtimes
from shardline.serving.runtimes import LiteModel, Runtime
from shardline.settings import Settings
from shardline.table import columnar
from shardline.table.columnar import Digests, Rows
from shardline.table.examples import Examples

Embed = Callable[[Iterable[tuple[str, bytes]]], Iterator[tuple[Sequence[str], Vectors]]]

_SAMPLE = 20_000
_CHUNK = 8192


@dataclass(frozen=True)
class Embeddings:
    """In order of id, which is a random order."""

    dataset: Dataset
    images: Examples
    vectors: Vectors
    key: str
    """Names the backbone that gave them."""

    @cached_property
    def _moments(self) -> tuple[Vectors, Vectors]:
        return moments(self.vectors[:_SAMPLE])

    def standardised(self, vectors: Vectors) -> Vectors:
        """On the scale on which each of these features has a spread of 1."""
        mean, spread = self._moments
        return (vectors - mean) / spread

    def rows(self, *splits: str) -> Rows:
        """Those of the images in these splits."""
        return np.flatnonzero(self.images.where("split", *splits))


def chunks(rows: Rows) -> Iterator[Rows]:
    """So few at a time that their features fit in memory."""
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def stored(model: Model, dataset: Dataset, images: Examples) -> Embeddings:
    """The summaries of those images that have been through the model already."""
    images = images.by_id()
    table = _summaries(model, dataset, images)
    if table.is_known.all():
        return Embeddings(dataset, images, table.vectors, key_of(model))
    is_known = table.is_known
    return Embeddings(dataset, images.take(is_known), table.vectors[is_known], key_of(model))


def complete(model: Model, dataset: Dataset, images: Examples, budget_bytes: int) -> Embeddings:
    """The summaries of all these images. The model is loaded only if some are not stored."""
    images = images.by_id()
    table = _summaries(model, dataset, images)
    if missing := images.take(~table.is_known):
        embed = runtimes.with_features(model).embed
        with progress.Bar("Features", len(missing)) as bar:
            parts = _added(model, embed, dataset, missing, budget_bytes, bar)
            table.take_in((ids, rows[:, model.description.summary]) for ids, rows in parts)
    return Embeddings(dataset, images, table.vectors, key_of(model))


def exact(
    model: Model,
    runtime: Runtime,
    dataset: Dataset,
    images: Examples,
    bar: progress.Bar,
    settings: Settings,
) -> Embeddings:
    """Whole, and from float32 alone, as a score needs them. A backbone's models share these."""
    images = images.by_id()
    table, store = FeatureTable(images.digests("id")), _store(model, dataset, key_of(model))
    bar.advance(int(table.take_in(store.whole(table.ids)).sum()))
    shards_suit_it = model.preprocessing == dataset.preprocessing
    if isinstance(runtime, LiteModel) and shards_suit_it and not table.is_known.all():
        missing = images.take(~table.is_known)
        feature_job.run(runtime.extractor, store.key, dataset, missing, settings, bar.name)
        table.take_in(store.whole(missing.digests("id")))
    if missing := images.take(~table.is_known):
        budget_bytes = decoding.budget_in_bytes(settings.data.decode_memory_mb)
        table.take_in(_added(model, runtime.embed, dataset, missing, budget_bytes, bar))
    return Embeddings(dataset, images, table.vectors, store.key)


def key_of(model: Model) -> str:
    """Names a model's features in float32."""
    return model.card.features or keys.digest(model.id)


def _keys_of_any_precision(model: Model) -> list[str]:
    """A fine-tuned model was also trained on the features of the backbone that it began with."""
    card = model.card
    if not card.features:
        return [key_of(model)]
    is_frozen = card.training.mode == "frozen"
    return [card.features, *card.trained_on_features[0 if is_frozen else -1 :]]


def _store(model: Model, dataset: Dataset, key: str) -> FeatureStore:
    return FeatureStore(dataset.root, key, model.card.layout)


def _summaries(model: Model, dataset: Dataset, images: Examples) -> FeatureTable:
    table = FeatureTable(images.digests("id"))
    for key in dict.fromkeys(_keys_of_any_precision(model)):
        if not table.is_known.all():
            table.take_in(_store(model, dataset, key).summaries(table.ids))
    return table


def _added(
    model: Model,
    embed: Embed,
    dataset: Dataset,
    images: Examples,
    budget_bytes: int,
    bar: progress.Bar,
) -> Iterator[tuple[Digests, Vectors]]:
    """Their features, which are stored as they pass."""
    files = stored_images.for_model(dataset, images, model.preprocessing, budget_bytes)
    batches = ((columnar.parse_ids(ids), rows) for ids, rows in embed(files))
    added = _store(model, dataset, key_of(model)).adding(batches)
    return bar.track(added, lambda batch: len(batch[0]))

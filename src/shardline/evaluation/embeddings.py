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
from shardline.registry.features import FeatureStore, FeatureTable, Vectors
from shardline.registry.models import Model
from shardline.serving import feature_job, runtimes
from shardline.serving.runtimes import LiteModel, Runtime
from shardline.settings import Settings
from shardline.table import columnar
from shardline.table.columnar import Rows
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
        sample = self.vectors[:_SAMPLE]
        spread = sample.std(0)
        return sample.mean(0), np.maximum(spread, 1e-2 * spread.mean() + 1e-12)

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
    """Of those images that have been through the model already."""
    images = images.by_id()
    table = _from_stores(dataset, images, _keys_of_any_precision(model))
    if table.is_known.all():
        return Embeddings(dataset, images, table.vectors, _key(model))
    return Embeddings(
        dataset, images.take(table.is_known), table.vectors[table.is_known], _key(model)
    )


def complete(model: Model, dataset: Dataset, images: Examples, budget_bytes: int) -> Embeddings:
    """Of all these images. The model is loaded only if some have not been through it."""
    images = images.by_id()
    table = _from_stores(dataset, images, _keys_of_any_precision(model))
    if missing := int((~table.is_known).sum()):
        embed = runtimes.with_features(model).embed
        with progress.Bar("Features", missing) as bar:
            _add_missing(table, model, embed, dataset, images, budget_bytes, bar)
    return Embeddings(dataset, images, table.vectors, _key(model))


def exact(
    model: Model,
    runtime: Runtime,
    dataset: Dataset,
    images: Examples,
    bar: progress.Bar,
    settings: Settings,
) -> Embeddings:
    """In float32 alone, as a score needs them. Models that share a frozen backbone share these."""
    images = images.by_id()
    table = _from_stores(dataset, images, [_key(model)])
    bar.advance(int(table.is_known.sum()))
    shards_suit_it = model.preprocessing == dataset.preprocessing
    if isinstance(runtime, LiteModel) and shards_suit_it and not table.is_known.all():
        missing = images.take(~table.is_known)
        key, extractor = _key(model), runtime.extractor
        table.take_in(feature_job.run(extractor, key, dataset, missing, settings, bar.name))
    if not table.is_known.all():
        budget_bytes = decoding.budget_in_bytes(settings.data.decode_memory_mb)
        _add_missing(table, model, runtime.embed, dataset, images, budget_bytes, bar)
    return Embeddings(dataset, images, table.vectors, _key(model))


def _key(model: Model) -> str:
    return model.card.features or keys.digest(model.id)


def _keys_of_any_precision(model: Model) -> list[str]:
    """A fine-tuned model was also trained on the features of the backbone that it began with."""
    card = model.card
    if not card.features:
        return [_key(model)]
    is_frozen = card.training.mode == "frozen"
    return [card.features, *card.trained_on_features[0 if is_frozen else -1 :]]


def _from_stores(dataset: Dataset, images: Examples, store_keys: list[str]) -> FeatureTable:
    table = FeatureTable(images.digests("id"))
    for key in dict.fromkeys(store_keys):
        if not table.is_known.all():
            table.take_in(FeatureStore(dataset.root, key).parts())
    return table


def _add_missing(
    table: FeatureTable,
    model: Model,
    embed: Embed,
    dataset: Dataset,
    images: Examples,
    budget_bytes: int,
    bar: progress.Bar,
) -> None:
    missing = images.take(~table.is_known)
    files = stored_images.for_model(dataset, missing, model.preprocessing, budget_bytes)
    batches = ((columnar.parse_ids(ids), rows) for ids, rows in embed(files))
    added = FeatureStore(dataset.root, _key(model)).adding(batches)
    table.take_in(bar.track(added, lambda batch: len(batch[0])))

"""Computes a teacher's features for the images and augmented views used in distillation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from shardline.base import machine, progress
from shardline.datasets import shards
from shardline.datasets.dataset import Dataset
from shardline.evaluation import embeddings
from shardline.evaluation.embeddings import Embeddings
from shardline.inference.extractor import Extractor, in_batches
from shardline.nn.networks import Network
from shardline.records.datasets import Shard, Split
from shardline.registry.features import Features, Vectors
from shardline.registry.models import Model
from shardline.table.columnar import Rows
from shardline.table.examples import Examples
from shardline.training.distillation import Teacher
from shardline.training.features import Extraction

_BATCH_ROWS = 64


class TeacherImages(NamedTuple):
    """Some images of a dataset, as rows of the teacher's features."""

    dataset: Dataset
    features: Features
    rows: Rows

    @property
    def images(self) -> Examples:
        """The images, in the order of `rows`."""
        return self.features.images.take(self.rows)

    @property
    def embeddings(self) -> Embeddings:
        """The images' pooled embeddings, by which near-duplicates are found."""
        return Embeddings(self.dataset, self.images, self.features.vectors[self.rows], "")

    def first(self, count: int) -> Self:
        """Returns the first `count` images."""
        return self._replace(rows=self.rows[:count])

    def targets(self, teacher: Teacher) -> Vectors:
        """Returns the distillation targets that the teacher gives for each image."""
        chunks = map(self.features.whole, embeddings.chunks(self.rows))
        return np.concatenate(list(map(teacher.from_features, chunks)))


class TeacherBackbone(NamedTuple):
    """The teacher's backbone, in the precision it was trained on, to reuse its stored features."""

    network: Network
    extraction: Extraction
    extractor: Extractor | None
    key: str

    @classmethod
    def for_model(cls, teacher: Model, network: Network, extraction: Extraction) -> Self:
        """Returns the backbone of a stored teacher. `network` is the teacher loaded in Keras."""
        card = teacher.card
        extractor = extraction.extractor(network, key := card.features or "")
        if extractor and (runtime := card.training.eight_bit_runtime):
            extractor, key = extractor.in_eight_bits(runtime), card.trained_on_features[0]
        return cls(network, extraction, extractor, key)

    def source(self, dataset: Dataset, *splits: Split) -> TeacherImages:
        """Returns all images of these splits with their features, computing any missing ones."""
        extraction = replace(self.extraction, dataset=dataset)
        features = extraction.features(self.network, self.key, splits, self.extractor)
        return TeacherImages(dataset, features, np.arange(len(features.images)))

    def features_in(self, shard: Shard) -> Iterator[Vectors]:
        """Yields the features of a shard of augmented views, in order and in batches.

        They are not stored, since another run has other augmented views.
        """
        records = shards.read(self.extraction.dataset.root, shard)
        side = self.extraction.resize_mode.side
        stored = ((record.id, record.encoded) for record in records)
        batches: Iterator[tuple[Any, Any]] = (
            in_batches(self.extractor, stored, self.extraction.resize_mode)
            if self.extractor
            else self.extraction.on_devices(self.network.halves(side)[0], stored)
        )
        with progress.Bar("Augmented views", shard.records) as bar:
            for some in machine.batched((row for _, rows in batches for row in rows), _BATCH_ROWS):
                bar.advance(len(some))
                yield np.array(some, np.float32)

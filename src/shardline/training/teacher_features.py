"""A teacher's features for the images and the views that a small model learns from."""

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

_TOGETHER = 64


class TeacherImages(NamedTuple):
    """Some images of a dataset, as rows of the teacher's features."""

    dataset: Dataset
    features: Features
    rows: Rows

    @property
    def images(self) -> Examples:
        """In the order of the rows."""
        return self.features.images.take(self.rows)

    @property
    def embeddings(self) -> Embeddings:
        """Their summaries, by which copies are found."""
        return Embeddings(self.dataset, self.images, self.features.vectors[self.rows], "")

    def first(self, count: int) -> Self:
        """So many of them."""
        return self._replace(rows=self.rows[:count])

    def said(self, teacher: Teacher) -> Vectors:
        """What the teacher says of each."""
        chunks = map(self.features.whole, embeddings.chunks(self.rows))
        return np.concatenate(list(map(teacher.from_features, chunks)))


class TeacherBackbone(NamedTuple):
    """In the precision that the teacher has learnt from, since those features are stored."""

    network: Network
    extraction: Extraction
    extractor: Extractor | None
    key: str

    @classmethod
    def for_model(cls, teacher: Model, network: Network, extraction: Extraction) -> Self:
        """`network` is the teacher, in Keras."""
        card = teacher.card
        extractor = extraction.extractor(network, key := card.features or "")
        if extractor and card.training.in_eight_bits:
            extractor, key = extractor.in_eight_bits(), card.trained_on_features[0]
        return cls(network, extraction, extractor, key)

    def source(self, dataset: Dataset, *splits: Split) -> TeacherImages:
        """All the images of these splits. Only those that the root lacks go through it."""
        extraction = replace(self.extraction, dataset=dataset)
        features = extraction.features(self.network, self.key, splits, self.extractor)
        return TeacherImages(dataset, features, np.arange(len(features.images)))

    def features_in(self, shard: Shard) -> Iterator[Vectors]:
        """In order, a few at a time. They are not stored, since another night has other views."""
        records = shards.read(self.extraction.dataset.root, shard)
        side = self.extraction.resize_mode.side
        stored = ((record.id, record.encoded) for record in records)
        batches: Iterator[tuple[Any, Any]] = (
            in_batches(self.extractor, stored, self.extraction.resize_mode)
            if self.extractor
            else self.extraction.under_tensorflow(self.network.halves(side)[0], stored)
        )
        with progress.Bar("Views", shard.records) as bar:
            for some in machine.batched((row for _, rows in batches for row in rows), _TOGETHER):
                bar.advance(len(some))
                yield np.array(some, np.float32)

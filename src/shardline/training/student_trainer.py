"""Trains the small model: what it learns from, its lesson, and what makes it a whole model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from shardline.base import machine, progress
from shardline.datasets import shards, stored_images, unlabelled
from shardline.datasets.dataset import Dataset
from shardline.evaluation import copies, embeddings
from shardline.evaluation.embeddings import Embeddings
from shardline.heads.linear import MOST_HELD_OUT
from shardline.imaging import likeness
from shardline.imaging.framing import model_input
from shardline.records.datasets import Shard, Split
from shardline.records.models import Lesson
from shardline.registry.features import Features, Vectors
from shardline.registry.models import Model
from shardline.serving import eight_bits
from shardline.serving.extractor import Extractor, Interpreters, in_batches
from shardline.table.columnar import Rows
from shardline.table.examples import Examples
from shardline.training import converting, model_files, networks, variables, views
from shardline.training.converting import Parts
from shardline.training.distillation import Distillation, Student, Teacher
from shardline.training.features import Extraction
from shardline.training.networks import Network
from shardline.training.trainer import Learnt, Trainer

_SAMPLE = 2048
"""Training images, on which the student's last layer is first fitted."""
_TOGETHER = 64
_OF_A_CLOSE_CALL = 2 / 3
"""The share of its margins by which integers may move the answers on a sample."""
_SPREAD_WIDTH = 640
"""Of the features that tell familiar images. For all, the matrix would be half of the model."""


class _Source(NamedTuple):
    """Some images of a dataset, as rows of the teacher's features."""

    dataset: Dataset
    features: Features
    rows: Rows

    @property
    def images(self) -> Examples:
        return self.features.images.take(self.rows)

    @property
    def embeddings(self) -> Embeddings:
        return Embeddings(self.dataset, self.images, self.features.vectors[self.rows], "")

    def first(self, count: int) -> Self:
        return self._replace(rows=self.rows[:count])

    def said(self, teacher: Teacher) -> Vectors:
        chunks = map(self.features.whole, embeddings.chunks(self.rows))
        return np.concatenate(list(map(teacher.from_features, chunks)))


class _Eyes(NamedTuple):
    """A teacher's backbone, in the precision that it has learnt from, whose features are stored."""

    backbone: Any
    extraction: Extraction
    extractor: Extractor | None
    key: str

    @classmethod
    def of(cls, teacher: Model, backbone: Any, extraction: Extraction) -> Self:
        card = teacher.card
        extractor = extraction.extractor(backbone, key := card.features or "")
        if extractor and card.training.in_eight_bits:
            extractor, key = extractor.in_eight_bits(), card.trained_on_features[0]
        return cls(backbone, extraction, extractor, key)

    def source(self, dataset: Dataset, *splits: Split) -> _Source:
        extraction = replace(self.extraction, dataset=dataset)
        features = extraction.features(self.backbone, self.key, splits, self.extractor)
        return _Source(dataset, features, np.arange(len(features.images)))

    def features_in(self, shard: Shard) -> Iterator[Vectors]:
        """In order, a few at a time. They are not stored, since another night has other views."""
        records = shards.read(self.extraction.dataset.root, shard)
        stored = ((record.id, record.encoded) for record in records)
        batches: Iterator[tuple[Any, Any]] = (
            in_batches(self.extractor, stored, self.extraction.framing)
            if self.extractor
            else self.extraction.under_tensorflow(self.backbone, stored)
        )
        with progress.Bar("Views", shard.records) as bar:
            for some in machine.batched((row for _, rows in batches for row in rows), _TOGETHER):
                bar.advance(len(some))
                yield np.array(some, np.float32)


@dataclass(frozen=True, kw_only=True)
class StudentTrainer(Trainer):
    """The labels serve only to calibrate it."""

    teacher: Model
    spread_width: int | None = _SPREAD_WIDTH

    @override
    def learn(self, built: Network, done: Learnt) -> Network:
        framing = self.teacher.card.framing
        with self.devices.strategy.scope():
            halves = model_files.network(self.teacher).halves(framing.side)
        eyes = _Eyes.of(self.teacher, halves[0], replace(self.extraction, framing=framing))
        labelled = eyes.source(self.dataset, "train")
        sources = [labelled, *self._unlabelled(eyes, done)]

        sample = labelled.first(_SAMPLE)
        teacher = Teacher.fit(self.dataset.task, halves, sample.features.vectors[sample.rows])
        student = self._student(built, sample.images, sample.said(teacher))
        shard, ids_of_views = self._views(sources)
        ids = [id for source in sources for id in source.images.values("id")] + ids_of_views
        extra = [shard, *(part for source in sources[1:] for part in source.dataset.shards())]
        if self.devices.kind == "cpu":  # At each step, the teacher would take most of the time.
            said = [source.said(teacher) for source in sources]
            said += map(teacher.from_features, eyes.features_in(shard))
            inputs, stored = self.image_inputs(ids, extra), np.concatenate(said)
        else:
            inputs, stored = self.image_inputs(ids, extra, framing), None
        objective = self.objective(self.recipe.epochs * inputs.steps_per_epoch)
        loop = Distillation(self.devices, student, objective, teacher, stored)
        done.fit = self.fit("Teach small model", loop, inputs)
        return self._finished(student)

    def _unlabelled(self, eyes: _Eyes, done: Learnt) -> list[_Source]:
        """Those that look like no held-out image, if there are any."""
        done.lesson = Lesson(teacher=self.teacher.id)
        if not (others := unlabelled.of_dataset(self.dataset)):
            return []
        found = eyes.source(others, "train")
        rows = _unlike(found.embeddings, eyes.source(self.dataset, "validation", "test").embeddings)
        usable, left_out = found._replace(rows=rows), len(found.rows) - len(rows)
        done.unlabelled = usable.images
        done.lesson = done.lesson.replace(unlabelled=len(rows), look_alikes=left_out)
        return [usable] if len(rows) else []

    def _views(self, sources: list[_Source]) -> tuple[Shard, list[str]]:
        """Every source gives its share. Images are in order of id, so the first are a fair draw."""
        wanted = (self.recipe.views or 1) / sum(len(source.rows) for source in sources)
        each = math.ceil(wanted)
        chosen = (source.first(math.ceil(len(source.rows) * wanted / each)) for source in sources)
        stored = (one for some in chosen for one in stored_images.read(some.dataset, some.images))
        records, is_chief = views.records(stored, each, self.key), self.devices.cluster.is_chief
        written = views.write(self.dataset.root, self.key, records, is_chief)
        self.devices.wait_for_all_hosts()
        return written

    def _student(self, built: Network, images: Examples, said: Vectors) -> Student:
        progress.begin("solve")
        features = self.extraction.outputs(built.backbone, images)
        with self.devices.strategy.scope():
            return Student(built, features, said, self.dataset.task)

    def _finished(self, student: Student) -> Network:
        """Calibrated, with weights that lose nothing in an 8-bit export."""
        kernels = [v for v in student.backbone.weights if len(v.shape) == 4]
        variables.assign(kernels, list(map(_in_eight_bits, variables.read(kernels))))
        head, images = student.head(), self.dataset.images("validation").by_id()
        if images := images.take(np.arange(min(len(images), MOST_HELD_OUT))):
            logits = head.logits(self.extraction.outputs(student.backbone, images))
            fit = self.loss.calibrate(logits, self.dataset.targets(images))
            head = head.scaled(1 / fit.temperature, fit.offsets)
        with self.devices.strategy.scope():
            return networks.with_head(student.backbone, head)

    @override
    def in_integers(self, parts: Parts) -> bytes | None:
        """Half of a sample sets the ranges, and the other half must keep its answers."""
        images = self.dataset.images("train").by_id()
        images = images.take(np.arange(min(len(images), 2 * eight_bits.SAMPLE)))
        stored = (encoded for _, encoded in stored_images.read(self.dataset, images))
        pixels = [model_input(encoded, self.framing) for encoded in stored]
        content = converting.backbone_to_integers(parts.backbone, pixels[::2])
        network, unseen = Interpreters(content), pixels[1::2] or pixels
        rounded = np.stack([network(one)["features"] for one in unseen])
        exact = np.asarray(parts.backbone(np.array(unseen, np.float32), training=False))
        moved = np.abs(parts.head(rounded) - parts.head(exact)) / eight_bits.CLOSE_LOGITS
        farther = np.abs(parts.distance(rounded) / parts.distance(exact) - 1)
        worst = max(moved.max(), farther.max() / eight_bits.CLOSE_DISTANCE)
        return content if worst <= _OF_A_CLOSE_CALL else None


def _unlike(images: Embeddings, held_out: Embeddings) -> Rows:
    """The rows of those that are no copy, crop or mirror image of a held-out one."""
    every = np.arange(len(images.images))
    if not len(held_out.images):
        return every
    alike = likeness.find_copies(images.images.numbers("phash"), held_out.images.numbers("phash"))
    alike |= copies.find(images, every, held_out, np.arange(len(held_out.images)))
    return np.setdiff1d(every, list(alike))


def _in_eight_bits(kernel: Vectors) -> Vectors:
    """Rounded as LiteRT rounds it: each output channel to 127 steps either side of zero."""
    channels = kernel.shape[2] if kernel.shape[3] == 1 else kernel.shape[3]
    columns = kernel.reshape(-1, channels)
    step = np.abs(columns).max(0) / 127 + 1e-30
    return np.asarray(np.round(columns / step) * step, np.float32).reshape(kernel.shape)

"""Trains the small model by distillation: gathers its data, runs the loop, and calibrates it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import override

from shardline.base import progress
from shardline.datasets import stored_images, unlabelled
from shardline.evaluation import copies
from shardline.evaluation.embeddings import Embeddings
from shardline.exports import keras_model
from shardline.heads.linear import MOST_HELD_OUT
from shardline.imaging import likeness
from shardline.imaging.colour import Pixels
from shardline.imaging.resizing import model_input
from shardline.nn import networks, variables
from shardline.nn.networks import Network
from shardline.records.models import DistillationSummary
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.storage.tfrecord import ImageRecord
from shardline.table.columnar import Rows
from shardline.table.examples import Examples
from shardline.training import augmented_views
from shardline.training.distillation import Distillation, Student, Teacher
from shardline.training.teacher_features import TeacherBackbone, TeacherImages
from shardline.training.trainer import Learnt, Trainer

_SAMPLE = 2048
"""The number of training images on which the student's last layer is initialised."""
_INTEGER_SAMPLE = 24
"""The number of images on which integer results are compared with float32."""


@dataclass(frozen=True, kw_only=True)
class StudentTrainer(Trainer):
    """Distils a teacher into a small model. The labels serve only to calibrate it."""

    teacher: Model

    @override
    def learn(self, built: Network, done: Learnt) -> Network:
        resize_mode = self.teacher.card.resize_mode
        with self.devices.scope():
            network = keras_model.network(self.teacher)
            halves = network.halves(resize_mode.side)
        extraction = replace(self.extraction, resize_mode=resize_mode)
        backbone = TeacherBackbone.for_model(self.teacher, network, extraction)
        labelled = backbone.source(self.dataset, "train")
        sources = [labelled, *self._unlabelled_sources(backbone, done)]

        sample = labelled.first(_SAMPLE)
        teacher = Teacher.fit(self.dataset.task, halves, sample.features.vectors[sample.rows])
        student = self._build_student(built, sample.images, sample.targets(teacher))
        with augmented_views.temporary_shard(self.dataset.root, self._augmented_views(sources)) as (
            shard,
            view_ids,
        ):
            ids = [id for source in sources for id in source.images.values("id")] + view_ids
            extra = [shard, *(part for source in sources[1:] for part in source.dataset.shards())]
            if self.devices.kind == "cpu":  # Precompute the targets, or the teacher would dominate.
                targets = [source.targets(teacher) for source in sources]
                targets += map(teacher.from_features, backbone.features_in(shard))
                inputs, stored = self.image_inputs(ids, extra), np.concatenate(targets)
            else:
                inputs, stored = self.image_inputs(ids, extra, resize_mode), None
            objective = self.objective(self.recipe.epochs * inputs.steps_per_epoch)
            step = Distillation(student, objective, teacher, stored)
            done.fit = self.fit("Distil small model", step, inputs)
        return self._finish(student)

    def _unlabelled_sources(self, backbone: TeacherBackbone, done: Learnt) -> list[TeacherImages]:
        """Returns the unlabelled images, if any, without near-duplicates of held-out images."""
        done.distillation = DistillationSummary(teacher=self.teacher.id)
        if not (others := unlabelled.of_dataset(self.dataset)):
            return []
        found = backbone.source(others, "train")
        held_out = backbone.source(self.dataset, "validation", "test")
        rows = _rows_without_duplicates(found.embeddings, held_out.embeddings)
        usable, left_out = found._replace(rows=rows), len(found.rows) - len(rows)
        done.unlabelled = usable.images
        done.distillation = done.distillation.replace(unlabelled=len(rows), look_alikes=left_out)
        return [usable] if len(rows) else []

    def _augmented_views(self, sources: list[TeacherImages]) -> Iterator[ImageRecord]:
        """Yields the augmented views, drawn from each source in proportion to its size.

        Images are sorted by id, which is a hash, so the first ones are a random sample.
        """
        wanted = (self.recipe.views or 1) / sum(len(source.rows) for source in sources)
        each = math.ceil(wanted)
        chosen = (source.first(math.ceil(len(source.rows) * wanted / each)) for source in sources)
        stored = (one for some in chosen for one in stored_images.read(some.dataset, some.images))
        return augmented_views.records(stored, each, self.key)

    def _build_student(self, built: Network, images: Examples, targets: Vectors) -> Student:
        progress.begin("solve")
        features = self.extraction.outputs(built.backbone, images)
        with self.devices.scope():
            return Student(built, features, targets, self.dataset.task)

    def _finish(self, student: Student) -> Network:
        """Returns the calibrated student, with weights rounded for a lossless 8-bit export."""
        kernels = [v for v in student.backbone.weights if len(v.shape) == 4]
        variables.assign(kernels, list(map(_round_to_eight_bits, variables.read(kernels))))
        head, images = student.head(), self.dataset.images("validation").by_id()
        if images := images.take(np.arange(min(len(images), MOST_HELD_OUT))):
            logits = head.logits(self.extraction.outputs(student.backbone, images))
            fit = self.loss.calibrate(logits, self.dataset.targets(images))
            head = head.scaled(1 / fit.temperature, fit.offsets)
        with self.devices.scope():
            return networks.with_head(student.backbone, head)

    @override
    def integer_sample(self) -> list[Pixels]:
        images = self.dataset.images("train").by_id()
        images = images.take(np.arange(min(len(images), 2 * _INTEGER_SAMPLE)))
        stored = (encoded for _, encoded in stored_images.read(self.dataset, images))
        return [model_input(encoded, self.resize_mode) for encoded in stored]


def _rows_without_duplicates(images: Embeddings, held_out: Embeddings) -> Rows:
    """Returns the rows of the images that are no copy, crop or mirror image of a held-out one."""
    every = np.arange(len(images.images))
    if not len(held_out.images):
        return every
    duplicates = likeness.find_copies(
        images.images.numbers("phash"), held_out.images.numbers("phash")
    )
    duplicates |= copies.find(images, every, held_out, np.arange(len(held_out.images)))
    return np.setdiff1d(every, list(duplicates))


def _round_to_eight_bits(kernel: Vectors) -> Vectors:
    """Rounds a kernel as LiteRT does: each output channel to 127 steps either side of zero."""
    channels = kernel.shape[2] if kernel.shape[3] == 1 else kernel.shape[3]
    columns = kernel.reshape(-1, channels)
    step = np.abs(columns).max(0) / 127 + 1e-30
    return np.asarray(np.round(columns / step) * step, np.float32).reshape(kernel.shape)

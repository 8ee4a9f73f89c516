"""Trains the small model: what it learns from, its lesson, and what makes it a whole model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import override

from shardline.base import progress
from shardline.datasets import stored_images, unlabelled
from shardline.evaluation import copies
from shardline.evaluation.embeddings import Embeddings
from shardline.exports import converting, keras_model
from shardline.exports.converting import Parts
from shardline.heads.linear import MOST_HELD_OUT
from shardline.imaging import likeness
from shardline.imaging.resizing import model_input
from shardline.inference import eight_bits
from shardline.inference.extractor import Interpreters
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
"""Training images, on which the student's last layer is first fitted."""
_OF_A_CLOSE_CALL = 2 / 3
"""The share of its margins by which integers may move the answers on a sample."""
_DISTANCE_MODEL_WIDTH = 640
"""Of the features that tell familiar images. For all, the matrix would be half of the model."""


@dataclass(frozen=True, kw_only=True)
class StudentTrainer(Trainer):
    """The labels serve only to calibrate it."""

    teacher: Model
    distance_model_width: int | None = _DISTANCE_MODEL_WIDTH

    @override
    def learn(self, built: Network, done: Learnt) -> Network:
        resize_mode = self.teacher.card.resize_mode
        with self.devices.strategy.scope():
            network = keras_model.network(self.teacher)
            halves = network.halves(resize_mode.side)
        extraction = replace(self.extraction, resize_mode=resize_mode)
        backbone = TeacherBackbone.for_model(self.teacher, network, extraction)
        labelled = backbone.source(self.dataset, "train")
        sources = [labelled, *self._unlabelled(backbone, done)]

        sample = labelled.first(_SAMPLE)
        teacher = Teacher.fit(self.dataset.task, halves, sample.features.vectors[sample.rows])
        student = self._student(built, sample.images, sample.said(teacher))
        with augmented_views.in_a_shard(self.dataset.root, self._views(sources)) as (
            shard,
            ids_of_views,
        ):
            ids = [id for source in sources for id in source.images.values("id")] + ids_of_views
            extra = [shard, *(part for source in sources[1:] for part in source.dataset.shards())]
            if self.devices.kind == "cpu":  # At each step, the teacher would take most time.
                said = [source.said(teacher) for source in sources]
                said += map(teacher.from_features, backbone.features_in(shard))
                inputs, stored = self.image_inputs(ids, extra), np.concatenate(said)
            else:
                inputs, stored = self.image_inputs(ids, extra, resize_mode), None
            objective = self.objective(self.recipe.epochs * inputs.steps_per_epoch)
            loop = Distillation(self.devices, student, objective, teacher, stored)
            done.fit = self.fit("Teach small model", loop, inputs)
        return self._finished(student)

    def _unlabelled(self, backbone: TeacherBackbone, done: Learnt) -> list[TeacherImages]:
        """Those that look like no held-out image, if there are any."""
        done.distillation = DistillationSummary(teacher=self.teacher.id)
        if not (others := unlabelled.of_dataset(self.dataset)):
            return []
        found = backbone.source(others, "train")
        held_out = backbone.source(self.dataset, "validation", "test")
        rows = _unlike(found.embeddings, held_out.embeddings)
        usable, left_out = found._replace(rows=rows), len(found.rows) - len(rows)
        done.unlabelled = usable.images
        done.distillation = done.distillation.replace(unlabelled=len(rows), look_alikes=left_out)
        return [usable] if len(rows) else []

    def _views(self, sources: list[TeacherImages]) -> Iterator[ImageRecord]:
        """Every source gives its share. Images are in order of id, so the first are a fair draw."""
        wanted = (self.recipe.views or 1) / sum(len(source.rows) for source in sources)
        each = math.ceil(wanted)
        chosen = (source.first(math.ceil(len(source.rows) * wanted / each)) for source in sources)
        stored = (one for some in chosen for one in stored_images.read(some.dataset, some.images))
        return augmented_views.records(stored, each, self.key)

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
        pixels = [model_input(encoded, self.resize_mode) for encoded in stored]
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

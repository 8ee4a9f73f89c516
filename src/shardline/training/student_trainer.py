"""Trains the small model: what it learns from, its lesson, and what makes it a whole model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import override

from shardline.base import progress
from shardline.datasets import unlabelled
from shardline.evaluation import copies, embeddings
from shardline.evaluation.embeddings import Embeddings
from shardline.heads.linear import MOST_HELD_OUT
from shardline.imaging import likeness
from shardline.records.models import Lesson
from shardline.registry.features import Features, Vectors
from shardline.registry.models import Model
from shardline.table.columnar import Rows
from shardline.table.examples import Examples
from shardline.training import model_files, networks, variables
from shardline.training.distillation import Distillation, Student, Teacher
from shardline.training.features import Extraction
from shardline.training.networks import Network
from shardline.training.trainer import Learnt, Trainer

_SAMPLE = 2048
"""Training images, on which the student's last layer is first fitted."""
_SPREAD_WIDTH = 640
"""Of the features that tell familiar images. For all, the matrix would be half of the model."""


@dataclass(frozen=True, kw_only=True)
class StudentTrainer(Trainer):
    """The labels serve only to calibrate it."""

    teacher: Model
    spread_width: int | None = _SPREAD_WIDTH

    @override
    def learn(self, built: Network, done: Learnt) -> Network:
        with self.devices.strategy.scope():
            halves = model_files.network(self.teacher).halves(self.framing.side)
        labelled = self._as_teacher_sees(self.extraction, halves[0], "train")
        sources: list[tuple[Features, Rows]] = [(labelled, np.arange(len(labelled.images)))]
        extra = []
        done.lesson = Lesson(teacher=self.teacher.id)
        if others := unlabelled.of_dataset(self.dataset):
            found = self._as_teacher_sees(
                replace(self.extraction, dataset=others), halves[0], "train"
            )
            held_out = self._as_teacher_sees(self.extraction, halves[0], "validation", "test")
            rows = _unlike(
                Embeddings(others, found.images, found.vectors, ""),
                Embeddings(self.dataset, held_out.images, held_out.vectors, ""),
            )
            sources += [(found, rows)] if len(rows) else []
            extra, done.unlabelled = others.shards(), found.images.take(rows)
            left_out = len(found.images) - len(rows)
            done.lesson = done.lesson.replace(unlabelled=len(rows), look_alikes=left_out)

        sample = sources[0][1][:_SAMPLE]
        teacher = Teacher.fit(self.dataset.task, halves, labelled.vectors[sample])
        student = self._student(
            built, labelled.images.take(sample), _said(teacher, labelled, sample)
        )
        stored = None
        if self.devices.kind == "cpu":  # The teacher would take four times as long as the student.
            stored = np.concatenate([_said(teacher, *source) for source in sources])
        ids = [id for features, rows in sources for id in features.images.take(rows).values("id")]
        inputs = self.image_inputs(ids, extra)
        objective = self.objective(self.recipe.epochs * inputs.steps_per_epoch)
        loop = Distillation(self.devices, student, objective, teacher, stored)
        done.fit = self.fit("Teach small model", loop, inputs)
        return self._finished(student)

    def _as_teacher_sees(self, extraction: Extraction, backbone: Any, *splits: Any) -> Features:
        """In the precision that it has learnt from, whose features are stored."""
        card = self.teacher.card
        seeing, key = replace(extraction, framing=card.framing), card.features or ""
        extractor = seeing.extractor(backbone, key)
        if extractor and card.training.in_eight_bits:
            extractor, key = extractor.in_eight_bits(), card.trained_on_features[0]
        return seeing.features(backbone, key, splits, extractor)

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


def _said(teacher: Teacher, features: Features, rows: Rows) -> Vectors:
    chunks = embeddings.chunks(rows)
    return np.concatenate([teacher.from_features(features.whole(some)) for some in chunks])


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

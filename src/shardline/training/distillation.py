"""The distillation step, in which a small network learns a teacher's predictions and features."""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import layers, ops
from typing_extensions import override

from shardline.heads.ensemble import Ensemble
from shardline.nn import efficientnet_lite, losses, variables
from shardline.nn.losses import Tensor
from shardline.nn.networks import Network
from shardline.registry.features import Vectors, moments
from shardline.tasks.task import Task
from shardline.training.step import Objective, Step

HINTS = 64
"""The number of hints: principal components of the teacher's features that the student learns."""
_HINT_WEIGHT = 3.0
_MOST_MIXUP = 0.5
"""The largest mixup share of another image. Mixup is used only if the teacher runs in the step."""
_DROPOUT = 0.2
_READOUT_SHARE = 0.005
_LEAST_STD, _RIDGE = 0.02, 3000.0
_LEAST_PROBABILITY = 1e-3


class Teacher(NamedTuple):
    """The backbone and head of the full model, which give the student's targets.

    An image's targets are one row: the teacher's probabilities, followed by the hints.
    """

    task: Task
    backbone: Any
    head: Any
    mean: Vectors
    axes: Vectors

    @classmethod
    def fit(cls, task: Task, halves: tuple[Any, Any], embeddings: Vectors) -> Self:
        """Returns a teacher whose hints are fitted to some training images' pooled embeddings."""
        mean, std = moments(embeddings)
        standardised = (embeddings - mean) / std
        axes = np.linalg.eigh(standardised.T @ standardised)[1][:, -HINTS:]
        axes /= (standardised @ axes).std() + 1e-12
        return cls(task, *halves, mean, (axes / std[:, None]).astype(np.float32))

    def from_features(self, features: Tensor) -> Tensor:
        """Returns the student's targets for rows of the teacher's features."""
        probabilities = self.task.probabilities(self.head(features, training=False), keras.ops)
        hints = ops.matmul(features[:, : len(self.mean)] - self.mean, self.axes)
        return ops.concatenate([probabilities, hints], 1)

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """Returns the student's targets for a batch of images."""
        return ops.stop_gradient(self.from_features(self.backbone(pixels, training=False)))


class Student:
    """A small backbone, and a linear readout layer that predicts the teacher's targets."""

    def __init__(self, network: Network, features: Vectors, targets: Vectors, task: Task) -> None:
        """Builds the student. Call it in the devices' scope.

        The readout layer starts as a ridge regression from `features`, the small backbone's outputs
        for some images, to the teacher's `targets` for them.
        """
        self.backbone, self.classes = network.backbone, network.head.output_shape[1]
        for layer in self.backbone.layers:
            layer.trainable = not layer.name.startswith(efficientnet_lite.EARLY)
        self._mean, self._std = features.mean(0), features.std(0) + _LEAST_STD
        scaling = (1 / self._std).tolist(), (-self._mean / self._std).tolist()
        scaled = layers.Rescaling(*scaling, dtype="float32")(self.backbone.output)
        self.readout = layers.Dense(targets.shape[1], dtype="float32", name="readout")
        outputs = self.readout(layers.Dropout(_DROPOUT, dtype="float32")(scaled))
        self.model = keras.Model(self.backbone.input, outputs)

        probabilities = np.clip(
            targets[:, : self.classes], _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY
        )
        logits = task.logits(probabilities)
        wanted = np.hstack([logits, targets[:, self.classes :]])
        given = (features - self._mean) / self._std
        kernel = np.linalg.solve(
            given.T @ given + _RIDGE * np.eye(given.shape[1]), given.T @ wanted
        )
        variables.assign(self.readout.weights, [kernel.astype(np.float32), wanted.mean(0)])

    def head(self) -> Ensemble:
        """Returns the readout layer's logits as a linear head on unstandardised features."""
        kernel, bias = (
            array[..., : self.classes] for array in variables.read(self.readout.weights)
        )
        kernel = kernel / self._std[:, None]
        return Ensemble(kernel, bias - self._mean @ kernel)


class Distillation(Step):
    """The training step of a student.

    `stored` holds precomputed targets, one row per image, and a training batch's labels are then
    row numbers in it. Without `stored`, the labels are ignored: the teacher runs on each batch, and
    the student sees the same batch downscaled.
    """

    def __init__(
        self,
        student: Student,
        objective: Objective,
        teacher: Teacher,
        stored: Vectors | None = None,
    ) -> None:
        self._student, self._teacher = student, teacher
        self._stored = None if stored is None else ops.convert_to_tensor(stored)
        super().__init__(student.model, objective)

    @override
    def other_variables(self) -> list[variables.Variable]:
        runs_teacher = self._stored is None
        return (
            self._teacher.backbone.variables + self._teacher.head.variables if runs_teacher else []
        )

    @override
    def rate_shares(self) -> dict[int, float]:
        """Scales each backbone variable's learning rate by the RMS of its weights.

        With the batch norms folded in, some layers' weights are hundreds of times larger than
        others'.
        """
        trained = self._student.backbone.trainable_variables
        sizes = (float(np.sqrt(np.mean(array**2))) for array in variables.read(trained))
        shares = dict(zip(map(id, trained), sizes, strict=True))
        return shares | dict.fromkeys(map(id, self._student.readout.weights), _READOUT_SHARE)

    @override
    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels, classes = ops.cast(inputs, "float32"), self._student.classes
        if self._stored is None:
            pixels = _mixup(pixels)
            targets = self._teacher.from_pixels(pixels)
            pixels = downscale(pixels, self.model.input_shape[1])
        else:
            targets = ops.take(self._stored, labels, 0)
        outputs, task = self.model(pixels, training=True), self.objective.task
        logits, probabilities = outputs[:, :classes], targets[:, :classes]
        image_losses = losses.cross_entropy(
            task, logits, probabilities
        )  # No class weights: the teacher applied them.
        image_losses += _HINT_WEIGHT * ops.mean(ops.square(outputs - targets)[:, classes:], 1)
        return image_losses, logits, task.likeliest_targets(probabilities, keras.ops)

    @override
    def logits(self, inputs: Tensor, training: bool) -> Tensor:
        return super().logits(inputs, training)[:, : self._student.classes]


def _mixup(batch: Tensor) -> Tensor:
    """Applies mixup to a batch.

    A batch is in random order, so an image's position can decide its partner and the partner's
    share.
    """
    shares = np.linspace(0, _MOST_MIXUP, batch.shape[0], dtype=np.float32)
    partners = ops.concatenate([batch[1:], batch[:1]], 0)
    return batch + (partners - batch) * shares[:, None, None, None]


def downscale(batch: Tensor, side: int) -> Tensor:
    """Downscales a batch by two matrix products, since a TPU has no antialiased resize."""
    scale = batch.shape[1] / side
    offsets = (np.arange(side)[:, None] + 0.5) * scale - (np.arange(batch.shape[1]) + 0.5)
    triangle = np.maximum(0, 1 - np.abs(offsets) / max(scale, 1))
    matrix = (triangle / triangle.sum(1, keepdims=True)).astype(np.float32)
    return ops.einsum("xw,bywc->byxc", matrix, ops.einsum("yh,bhwc->bywc", matrix, batch))

"""The step in which a small network learns a full model's answers and its view of an image."""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from typing_extensions import override

from shardline.heads.ensemble import Ensemble
from shardline.nn import efficientnet_lite, losses, variables
from shardline.nn.losses import Tensor
from shardline.nn.networks import Network
from shardline.registry.features import Vectors, moments
from shardline.tasks.task import Task
from shardline.training.loop import Loop, Objective
from shardline.training.strategies import Devices

HINTS = 64
"""So many principal components of the teacher's features are learnt beside its answers."""
_HINT_WEIGHT = 3.0
_MOST_MIXED = 0.5
"""Where the teacher sees it too, each image is blended with up to so much of another."""
_DROPOUT = 0.2
_READOUT_SHARE = 0.005
_LEAST_STD, _RIDGE = 0.02, 3000.0
_LEAST_CHANCE = 1e-3


class Teacher(NamedTuple):
    """A full model's halves. What it *says* of an image is its probabilities, and then hints."""

    task: Task
    backbone: Any
    head: Any
    mean: Vectors
    axes: Vectors

    @classmethod
    def fit(cls, task: Task, halves: tuple[Any, Any], summaries: Vectors) -> Self:
        """Its hints are scaled to these features of some training images."""
        mean, std = moments(summaries)
        standardised = (summaries - mean) / std
        axes = np.linalg.eigh(standardised.T @ standardised)[1][:, -HINTS:]
        axes /= (standardised @ axes).std() + 1e-12
        return cls(task, *halves, mean, (axes / std[:, None]).astype(np.float32))

    def from_features(self, features: Tensor) -> Tensor:
        """What it says."""
        chances = self.task.probabilities(self.head(features, training=False), keras.ops)
        return tf.concat([chances, (features[:, : len(self.mean)] - self.mean) @ self.axes], 1)

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """What it says."""
        return tf.stop_gradient(self.from_features(self.backbone(pixels, training=False)))


class Student:
    """A small backbone, and a layer that reads from its features what the teacher would say."""

    def __init__(self, network: Network, features: Vectors, said: Vectors, task: Task) -> None:
        """In the strategy's scope. The layer starts as a ridge regression on these examples."""
        self.backbone, self.classes = network.backbone, network.head.output_shape[1]
        for layer in self.backbone.layers:
            layer.trainable = not layer.name.startswith(efficientnet_lite.EARLY)
        self._mean, self._std = features.mean(0), features.std(0) + _LEAST_STD
        scaling = (1 / self._std).tolist(), (-self._mean / self._std).tolist()
        scaled = layers.Rescaling(*scaling, dtype="float32")(self.backbone.output)
        self.readout = layers.Dense(said.shape[1], dtype="float32", name="readout")
        outputs = self.readout(layers.Dropout(_DROPOUT, dtype="float32")(scaled))
        self.model = keras.Model(self.backbone.input, outputs)

        chances = np.clip(said[:, : self.classes], _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        logits = task.logits(chances)
        wanted = np.hstack([logits, said[:, self.classes :]])
        given = (features - self._mean) / self._std
        kernel = np.linalg.solve(
            given.T @ given + _RIDGE * np.eye(given.shape[1]), given.T @ wanted
        )
        variables.assign(self.readout.weights, [kernel.astype(np.float32), wanted.mean(0)])

    def head(self) -> Ensemble:
        """The part of the layer that gives the logits, for the features as they are."""
        kernel, bias = (
            array[..., : self.classes] for array in variables.read(self.readout.weights)
        )
        kernel = kernel / self._std[:, None]
        return Ensemble(kernel, bias - self._mean @ kernel)


class Distillation(Loop):
    """With `stored`, a row for each image, a training batch's labels are places in that.

    Without it, they count for nothing: the teacher sees the batch, and the student sees it shrunk.
    """

    def __init__(
        self,
        devices: Devices,
        student: Student,
        objective: Objective,
        teacher: Teacher,
        stored: Vectors | None = None,
    ) -> None:
        self._student, self._teacher = student, teacher
        self._stored = None if stored is None else tf.constant(stored)
        super().__init__(devices, student.model, objective)

    @override
    def rate_shares(self) -> dict[int, float]:
        """With the batch norms folded in, some layers' weights are hundreds of times others'."""
        trained = self._student.backbone.trainable_variables
        sizes = (float(np.sqrt(np.mean(array**2))) for array in variables.read(trained))
        shares = dict(zip(map(id, trained), sizes, strict=True))
        return shares | dict.fromkeys(map(id, self._student.readout.weights), _READOUT_SHARE)

    @override
    def judged(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pixels, classes = tf.cast(inputs, tf.float32), self._student.classes
        if self._stored is None:
            pixels = _mixed(pixels)
            said = self._teacher.from_pixels(pixels)
            pixels = shrunk(pixels, self.model.input_shape[1])
        else:
            said = tf.gather(self._stored, labels)
        outputs, task = self.model(pixels, training=True), self.objective.task
        logits, chances = outputs[:, :classes], said[:, :classes]
        each = losses.cross_entropy(task, logits, chances)  # The teacher has weighed the classes.
        each += _HINT_WEIGHT * tf.reduce_mean(tf.square(outputs - said)[:, classes:], 1)
        return each, logits, task.likeliest_targets(chances, keras.ops)

    @override
    def logits(self, inputs: Tensor, training: bool) -> Tensor:
        return super().logits(inputs, training)[:, : self._student.classes]


def _mixed(batch: Tensor) -> Tensor:
    """A batch is in random order, so an image's place in it can decide its partner and share."""
    shares = np.linspace(0, _MOST_MIXED, batch.shape[0], dtype=np.float32)
    partners = tf.concat([batch[1:], batch[:1]], 0)
    return batch + shares[:, None, None, None] * (partners - batch)


def shrunk(batch: Tensor, side: int) -> Tensor:
    """As two products, since a TPU has no operation that resizes with a filter."""
    given = batch.shape[1]
    with tf.init_scope(), tf.device("CPU"):
        weights = tf.image.resize(np.eye(given)[..., None], (side, given), antialias=True)
        matrix = weights.numpy()[..., 0]
    rows = tf.einsum("yh,bhwc->bywc", matrix, batch)
    return tf.einsum("xw,bywc->byxc", matrix, rows)

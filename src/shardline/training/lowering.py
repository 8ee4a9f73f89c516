"""Lowers Shardline's training step for one TPU core to StableHLO."""

import re
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from shardline.nn import networks
from shardline.recipes.hardware import Cluster
from shardline.records.models import Recipe
from shardline.settings import Model
from shardline.tasks.task import Task
from shardline.training.distillation import Distillation, Student, Teacher
from shardline.training.loop import Loop, Objective, objective_for
from shardline.training.strategies import Devices

_TPU = Devices(tf.distribute.get_strategy(), "tpu", Cluster())


class NotCompilable(Exception):
    """Raised if the step has an operation that XLA has no kernel for."""


class Step:
    """A loop's training step, built once and lowered for any batch size."""

    def __init__(self, loop: Loop, side: int, target_shape: tuple[int, ...]) -> None:
        self.parameters = int(loop.model.count_params())
        self._size, self._target_shape = side, target_shape
        self._step = tf.function(loop.train_step, jit_compile=True)

    def stablehlo(self, batch: int) -> str:
        """Returns the step as StableHLO text, for this batch size on one core."""
        images = tf.TensorSpec((batch, self._size, self._size, 3), tf.uint8)
        targets = tf.TensorSpec((batch, *self._target_shape), tf.int32)
        try:
            lower = self._step.experimental_get_compiler_ir(images, targets)
            text = lower(stage="stablehlo", platform_name="CPU")
        except (ValueError, tf.errors.OpError) as error:
            raise NotCompilable(str(error).strip().splitlines()[0][:400]) from error
        # TensorFlow leaves one operation outside StableHLO. Converting to the same type equals it.
        return re.sub(r"\bmhlo\.copy\b", "stablehlo.convert", text)


class Planned(NamedTuple):
    """A network that a run would train. `weights` is a local copy, if there is one."""

    model: Model
    weights: networks.LocalWeights
    recipe: Recipe


def training_step(planned: Planned, size: int, classes: int, task: Task) -> Step:
    """Returns the training step of the full model."""
    recipe, side = planned.recipe, planned.recipe.side or size
    network = networks.build(planned.model, planned.weights, side, classes, _TPU.policy)
    if recipe.mode == "frozen":  # One step covers both the features and the head's update.
        network.backbone.trainable = False
    loop = Loop(_TPU, network.whole, _objective(recipe, classes, task))
    return Step(loop, side, task.target_shape(classes))


def distillation_step(full: Planned, small: Planned, size: int, classes: int, task: Task) -> Step:
    """Returns the distillation step, which runs both the teacher and the student.

    Random features initialise them, since the values do not change what is compiled.
    """
    side, rng = full.recipe.side or size, np.random.default_rng(0)
    built = networks.build(full.model, full.weights, side, classes, "float32")
    halves = built.halves(side)
    features = rng.random((8, halves[0].output_shape[1]), np.float32)
    teacher = Teacher.fit(task, halves, built.layout.pooled(features))
    network = networks.build(small.model, (), small.recipe.side or size, classes, _TPU.policy)
    own = rng.random((8, network.backbone.output_shape[1]), np.float32)
    student = Student(network, own, np.asarray(teacher.from_features(features)), task)
    loop = Distillation(_TPU, student, _objective(small.recipe, classes, task), teacher)
    return Step(loop, side, ())


def _objective(recipe: Recipe, classes: int, task: Task) -> Objective:
    class_weights = () if recipe.class_weights == "none" else (1.0,) * classes
    return objective_for(task, recipe, 1000, class_weights)

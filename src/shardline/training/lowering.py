"""Lowers Shardline's training step for one TPU core to StableHLO."""

from typing import NamedTuple

import numpy as np

from shardline.nn import networks
from shardline.records.models import Recipe
from shardline.settings import Model
from shardline.tasks.task import Task
from shardline.training.distillation import Distillation, Student, Teacher
from shardline.training.engine import Devices, Loop
from shardline.training.step import Objective, Step, objective_for

_POLICY = "mixed_bfloat16"


class Lowerable(NamedTuple):
    """A training step that is built once, and lowered for any batch size."""

    loop: Loop
    side: int
    target_shape: tuple[int, ...]

    @property
    def parameters(self) -> int:
        """The number of the model's weights."""
        return int(self.loop.step.model.count_params())

    def stablehlo(self, batch: int) -> str:
        """Returns the step as StableHLO text, for this batch size on one core."""
        return self.loop.stablehlo((batch, self.side, self.side, 3), (batch, *self.target_shape))


class Planned(NamedTuple):
    """A network that a run would train. `weights` is a local copy, if there is one."""

    model: Model
    weights: networks.LocalWeights
    recipe: Recipe


def training_step(cpu: Devices, planned: Planned, size: int, classes: int, task: Task) -> Lowerable:
    """Returns the training step of the full model, for the engine of `cpu`."""
    recipe, side = planned.recipe, planned.recipe.side or size
    network = networks.build(planned.model, planned.weights, side, classes, _POLICY)
    if recipe.mode == "frozen":  # One step covers both the features and the head's update.
        network.backbone.trainable = False
    loop = cpu.compile(Step(network.whole, _objective(recipe, classes, task)))
    return Lowerable(loop, side, task.target_shape(classes))


def distillation_step(
    cpu: Devices, full: Planned, small: Planned, size: int, classes: int, task: Task
) -> Lowerable:
    """Returns the distillation step, which runs both the teacher and the student.

    Random features initialise them, since the values do not change what is compiled.
    """
    side, rng = full.recipe.side or size, np.random.default_rng(0)
    built = networks.build(full.model, full.weights, side, classes, "float32")
    halves = built.halves(side)
    features = rng.random((8, halves[0].output_shape[1]), np.float32)
    teacher = Teacher.fit(task, halves, built.layout.pooled(features))
    network = networks.build(small.model, (), small.recipe.side or size, classes, _POLICY)
    own = rng.random((8, network.backbone.output_shape[1]), np.float32)
    student = Student(network, own, np.asarray(teacher.from_features(features)), task)
    loop = cpu.compile(Distillation(student, _objective(small.recipe, classes, task), teacher))
    return Lowerable(loop, side, ())


def _objective(recipe: Recipe, classes: int, task: Task) -> Objective:
    class_weights = () if recipe.class_weights == "none" else (1.0,) * classes
    return objective_for(task, recipe, 1000, class_weights)

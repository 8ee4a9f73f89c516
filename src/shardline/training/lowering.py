"""The product's own training step for one TPU core, as StableHLO."""

import re
from pathlib import Path

import tensorflow as tf

from shardline.recipes.hardware import Cluster
from shardline.records.models import Recipe
from shardline.settings import Model
from shardline.tasks.task import Task
from shardline.training import networks
from shardline.training.loop import Loop, objective_for
from shardline.training.strategies import Devices


class NotCompilable(Exception):
    """The step holds an operation that XLA has no kernel for."""


class Step:
    """The training step of a recipe, built once and lowered for any batch."""

    def __init__(
        self,
        model: Model,
        weights: Path | None,
        recipe: Recipe,
        size: int,
        classes: int,
        task: Task,
    ) -> None:
        devices = Devices(tf.distribute.get_strategy(), "tpu", Cluster())
        size = recipe.side or size
        network = networks.build(model, weights, size, classes, devices.policy)
        if recipe.mode == "frozen":  # Its two parts, as one: features, and then the head's step.
            network.backbone.trainable = False
        class_weights = () if recipe.class_weights == "none" else (1.0,) * classes
        objective = objective_for(task, recipe, 1000, class_weights)
        self.parameters = int(network.whole.count_params())
        self._size, self._target_shape = size, task.target_shape(classes)
        self._step = tf.function(
            Loop(devices, network.whole, objective).train_step, jit_compile=True
        )

    def stablehlo(self, batch: int) -> str:
        """For so many images on one core."""
        images = tf.TensorSpec((batch, self._size, self._size, 3), tf.uint8)
        targets = tf.TensorSpec((batch, *self._target_shape), tf.int32)
        try:
            lower = self._step.experimental_get_compiler_ir(images, targets)
            text = lower(stage="stablehlo", platform_name="CPU")
        except (ValueError, tf.errors.OpError) as error:
            raise NotCompilable(str(error).strip().splitlines()[0][:400]) from error
        # TensorFlow leaves one operation outside StableHLO. Converting to the same type equals it.
        return re.sub(r"\bmhlo\.copy\b", "stablehlo.convert", text)

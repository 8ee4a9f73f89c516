"""The training and validation functions: many steps in one `tf.function`, under any strategy.

Keras's `fit` is not used. With `steps_per_execution` above 1 it crashes on two replicas, and it
runs past the end of an epoch that is not a multiple of it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from shardline.models import backbones
from shardline.records.models import Recipe
from shardline.tasks.task import PADDING, Task
from shardline.training import losses, optimizer, variables
from shardline.training.strategies import Devices


@dataclass(frozen=True)
class Objective:
    """What training minimises, and how."""

    task: Task
    batch_size: int
    steps: int
    learning_rate: float
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()
    layer_decay: float = 1.0

    def losses(self, logits: Any, labels: Any, is_smoothed: bool = True) -> Any:
        """One per image. Validation goes without smoothing, and classes weigh as in training."""
        smoothing = self.label_smoothing if is_smoothed else 0.0
        return losses.per_image(self.task, logits, labels, smoothing, self.class_weights)


def objective_for(task: Task, recipe: Recipe, steps: int, weights: tuple[float, ...]) -> Objective:
    """For so many steps, with these `weights` for the classes."""
    return Objective(
        task,
        recipe.batch_size,
        steps,
        recipe.learning_rate,
        recipe.weight_decay,
        recipe.label_smoothing,
        weights,
        recipe.layer_decay,
    )


class Totals(NamedTuple):
    """Sums over the images of one call."""

    loss: float
    correct: float
    images: float


class Loop:
    """A model with its optimiser, and the traced functions that step it."""

    def __init__(self, devices: Devices, model: Any, objective: Objective) -> None:
        self.strategy, self.model, self._objective = devices.strategy, model, objective
        if self.strategy.num_replicas_in_sync > 1:
            _draw_apart_on_each_replica(model)
        with self.strategy.scope():
            self.optimizer = optimizer.build(
                objective.learning_rate,
                objective.steps,
                objective.weight_decay,
                loss_scaling=devices.policy == "mixed_float16",
                rate_shares={
                    v: objective.layer_decay**depth
                    for v, depth in backbones.depth_from_top(model).items()
                },
            )
            self.optimizer.build(model.trainable_variables)
            # Each replica adds to its own copy, so that no step waits for a transfer to the host.
            self._totals = tf.Variable(
                tf.zeros(3),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
        # `count` is a tensor, so that a shorter call at the end of an epoch does not retrace.
        self.train_steps = tf.function(self._repeat(self.train_step))
        self.validation_steps = tf.function(self._repeat(self.validation_step))
        self.statistics = [
            variable
            for layer in model._flatten_layers()
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in layer.non_trainable_weights
        ]
        """Of the batch norms that learn. Without any, there is nothing to average."""
        self.average_statistics = tf.function(self._average_on_replicas)

    def state(self) -> dict[str, variables.Variable]:
        """The model's variables and then the optimiser's, by name.

        Not `tf.train.Checkpoint(model=...)`, which silently omits dropout's random state.
        """
        named = variables.by_name(self.model.variables)
        return named | optimizer.state(self.optimizer, named)

    def _average_on_replicas(self) -> None:  # TPUStrategy cannot trace a lambda.
        self.strategy.run(self._average_statistics)

    def _average_statistics(self) -> None:
        """Keras leaves each replica its own batch-norm statistics; a checkpoint holds only one."""
        own = [tf.identity(variable.value) for variable in self.statistics]
        means = tf.distribute.get_replica_context().all_reduce("MEAN", own)
        for variable, mean in zip(self.statistics, means, strict=True):
            variable.assign(mean)

    def _repeat(self, step: Any) -> Any:
        def steps(iterator: Any, count: Any) -> None:
            for _ in tf.range(count):
                self.strategy.run(step, next(iterator))

        return steps

    def train_step(self, inputs: Any, labels: Any) -> None:
        """One replica's part of one update."""
        objective = self._objective
        with tf.GradientTape() as tape:
            logits = self._logits(inputs, training=True)
            each = objective.losses(logits, labels)
            # Optimisers sum the replicas' gradients, so each divides by the global batch.
            loss = tf.reduce_sum(each) / objective.batch_size
            if self.model.losses:
                penalties = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in self.model.losses]
                loss += tf.nn.scale_regularization_loss(tf.add_n(penalties))
            scaled = self.optimizer.scale_loss(loss)
        trainable = self.model.trainable_variables
        gradients = [
            tf.zeros(variable.shape, variable.dtype) if gradient is None else gradient
            for gradient, variable in zip(tape.gradient(scaled, trainable), trainable, strict=True)
        ]
        self.optimizer.apply(gradients, trainable)
        self._add(each, logits, labels)

    def validation_step(self, inputs: Any, labels: Any) -> None:
        """Adds one replica's batch to the totals."""
        logits = self._logits(inputs, training=False)
        self._add(self._objective.losses(logits, labels, is_smoothed=False), logits, labels)

    def _logits(self, inputs: Any, training: bool) -> Any:
        return tf.cast(self.model(tf.cast(inputs, tf.float32), training=training), tf.float32)

    def _add(self, each_loss: Any, logits: Any, labels: Any) -> None:
        is_real = (labels if labels.shape.rank == 1 else labels[:, 0]) != PADDING
        columns = (each_loss, losses.is_right(self._objective.task, logits, labels), is_real)
        self._totals.assign_add(
            tf.reduce_sum([tf.cast(column, tf.float32) for column in columns], 1)
        )

    def run(self, steps: Any, iterator: Any, count: int) -> Totals:
        """Makes one call of `train_steps` or `validation_steps`, and waits for it."""
        steps(iterator, tf.constant(count))
        totals = Totals(*map(float, self._totals.numpy()))
        self._totals.assign(tf.zeros(3))
        return totals


class _ReplicaSeeds(keras.random.SeedGenerator):  # type: ignore[misc]
    """The state stays the same on all replicas, so that one checkpoint serves any number."""

    def next(self, ordered: bool = True) -> Any:
        seed = super().next(ordered)
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, seed.dtype)
        return seed + replica * tf.constant([1_000_003, 0], seed.dtype)


def _draw_apart_on_each_replica(model: Any) -> None:
    """Keras mirrors its random state, so every replica would draw the same dropout mask."""
    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            generator.__class__ = _ReplicaSeeds

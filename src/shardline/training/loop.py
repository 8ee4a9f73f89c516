"""The training and validation functions: many steps in one `tf.function`, under any strategy.

Keras's `fit` is not used. With `steps_per_execution` above 1 it crashes on two replicas, and it
runs past the end of an epoch that is not a multiple of it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from shardline.feed.batches import PADDING
from shardline.training import optimizer
from shardline.training.recipe import Recipe
from shardline.training.strategies import Devices


@dataclass(frozen=True)
class Objective:
    batch_size: int
    steps: int
    learning_rate: float
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()

    @classmethod
    def of(cls, recipe: Recipe, steps: int, rate: float, class_weights: tuple[float, ...]) -> Self:
        regularisation = recipe.weight_decay, recipe.label_smoothing
        return cls(recipe.batch_size, steps, rate, *regularisation, class_weights)


class Totals(NamedTuple):
    loss: float
    correct: float
    images: float


class Loop:
    def __init__(self, devices: Devices, model: Any, objective: Objective) -> None:
        self.strategy, self.model, self._objective = devices.strategy, model, objective
        with self.strategy.scope():
            self.optimizer = optimizer.build(
                objective.learning_rate,
                objective.steps,
                objective.weight_decay,
                loss_scaling=devices.policy == "mixed_float16",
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
        self.average_statistics = tf.function(self._average_on_replicas)

    def _average_on_replicas(self) -> None:  # TPUStrategy cannot trace a lambda.
        self.strategy.run(self._average_statistics)

    def _average_statistics(self) -> None:
        """Keras leaves each replica its own batch-norm statistics; a checkpoint holds only one."""
        variables = [
            variable
            for layer in self.model._flatten_layers()
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in layer.non_trainable_weights
        ]
        if variables:
            own = [tf.identity(variable.value) for variable in variables]
            means = tf.distribute.get_replica_context().all_reduce("MEAN", own)
            for variable, mean in zip(variables, means, strict=True):
                variable.assign(mean)

    def _repeat(self, step: Any) -> Any:
        def steps(iterator: Any, count: Any) -> None:
            for _ in tf.range(count):
                self.strategy.run(step, next(iterator))

        return steps

    def train_step(self, inputs: Any, labels: Any) -> None:
        objective = self._objective
        with tf.GradientTape() as tape:
            logits = self._logits(inputs, training=True)
            losses = _cross_entropy(logits, labels, objective.label_smoothing)
            if objective.class_weights:
                losses *= tf.gather(objective.class_weights, labels)
            # Optimisers sum the replicas' gradients, so each divides by the global batch.
            loss = tf.reduce_sum(losses) / objective.batch_size
            if self.model.losses:
                penalties = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in self.model.losses]
                loss += tf.nn.scale_regularization_loss(tf.add_n(penalties))
            scaled = self.optimizer.scale_loss(loss)
        variables = self.model.trainable_variables
        gradients = tape.gradient(scaled, variables, unconnected_gradients="zero")
        self.optimizer.apply(gradients, variables)
        self._add(losses, logits, labels)

    def validation_step(self, inputs: Any, labels: Any) -> None:
        logits = self._logits(inputs, training=False)
        self._add(_cross_entropy(logits, labels, 0.0), logits, labels)

    def _logits(self, inputs: Any, training: bool) -> Any:
        return tf.cast(self.model(tf.cast(inputs, tf.float32), training=training), tf.float32)

    def _add(self, losses: Any, logits: Any, labels: Any) -> None:
        real = labels != PADDING
        correct = tf.argmax(logits, -1, tf.int32) == labels
        columns = (tf.where(real, losses, 0.0), correct, real)
        self._totals.assign_add(
            tf.reduce_sum([tf.cast(column, tf.float32) for column in columns], 1)
        )

    def run(self, steps: Any, iterator: Any, count: int) -> Totals:
        """Makes one call of `train_steps` or `validation_steps`, and waits for it."""
        steps(iterator, tf.constant(count))
        totals = Totals(*map(float, self._totals.numpy()))
        self._totals.assign(tf.zeros(3))
        return totals


def _cross_entropy(logits: Any, labels: Any, smoothing: float) -> Any:
    classes = logits.shape[-1]
    targets = tf.one_hot(labels, classes, 1 - smoothing + smoothing / classes, smoothing / classes)
    return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=targets).loss

"""The training and validation functions: many steps in one `tf.function`, under any strategy.

Keras's `fit` is not used. With `steps_per_execution` above 1 it crashes on two replicas, and it
runs past the end of an epoch that is not a multiple of it.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from typing_extensions import override

from shardline.nn import backbones, losses, variables
from shardline.nn.variables import Variable
from shardline.records.models import Recipe
from shardline.tasks.answers import PADDING
from shardline.tasks.task import Task
from shardline.training.strategies import Devices

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_UNDECAYED = re.compile("bias|beta|gamma|lambda1|_token")

LOSS_SCALE = "loss_scale/"
"""Starts the names of the variables that an optimiser has only under float16."""


@dataclass(frozen=True)
class Objective:
    """The loss that training minimises, and the optimiser's hyperparameters."""

    task: Task
    batch_size: int
    steps: int
    learning_rate: float
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()
    layer_decay: float = 1.0

    def losses(self, logits: Any, labels: Any, is_smoothed: bool = True) -> Any:
        """Returns each image's loss. Validation uses the same class weights, but no smoothing."""
        smoothing = self.label_smoothing if is_smoothed else 0.0
        return losses.per_image(self.task, logits, labels, smoothing, self.class_weights)


def objective_for(task: Task, recipe: Recipe, steps: int, weights: tuple[float, ...]) -> Objective:
    """Returns a recipe's objective for this number of steps and these class `weights`."""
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
    """The summed loss, correct answers and images of one call of the loop."""

    loss: float
    correct: float
    images: float


class Loop:
    """A model with its optimiser, and the traced functions that step it."""

    def __init__(self, devices: Devices, model: Any, objective: Objective) -> None:
        self.strategy, self.model, self.objective = devices.strategy, model, objective
        if self.strategy.num_replicas_in_sync > 1:
            _use_per_replica_seeds(model)
        with self.strategy.scope():
            self.optimizer = build_optimizer(
                objective.learning_rate,
                objective.steps,
                objective.weight_decay,
                loss_scaling=devices.policy == "mixed_float16",
                rate_shares=self.rate_shares(),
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
        """The moving statistics of the trainable batch norms, to be averaged over replicas."""
        self.average_statistics = tf.function(self._average_on_replicas)

    def rate_shares(self) -> dict[int, float]:
        """Returns learning-rate multipliers by variable `id`. Any other variable has 1."""
        depths = backbones.depth_from_top(self.model).items()
        return {variable: self.objective.layer_decay**depth for variable, depth in depths}

    def state(self) -> dict[str, variables.Variable]:
        """Returns the model's variables and then the optimiser's, by name.

        `tf.train.Checkpoint(model=...)` is not used, because it silently omits dropout's random
        state.
        """
        named = variables.by_name(self.model.variables)
        return named | _optimizer_state(self.optimizer, named)

    def _average_on_replicas(self) -> None:  # TPUStrategy cannot trace a lambda.
        self.strategy.run(self._average_statistics)

    def _average_statistics(self) -> None:
        """Averages the replicas' batch-norm statistics, since a checkpoint holds only one set."""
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
        """Runs one replica's part of one update."""
        with tf.GradientTape() as tape:
            image_losses, logits, labels = self.judged(inputs, labels)
            # Optimisers sum the replicas' gradients, so each divides by the global batch.
            loss = tf.reduce_sum(image_losses) / self.objective.batch_size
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
        self._add_to_totals(image_losses, logits, labels)

    def judged(self, inputs: Any, labels: Any) -> tuple[Any, Any, Any]:
        """Runs the forward pass on a training batch, and returns its losses, logits and labels."""
        logits = self.logits(inputs, training=True)
        return self.objective.losses(logits, labels), logits, labels

    def validation_step(self, inputs: Any, labels: Any) -> None:
        """Adds one replica's batch to the totals."""
        logits = self.logits(inputs, training=False)
        self._add_to_totals(
            self.objective.losses(logits, labels, is_smoothed=False), logits, labels
        )

    def logits(self, inputs: Any, training: bool) -> Any:
        """Returns the model's logits for a batch, in float32."""
        return tf.cast(self.model(tf.cast(inputs, tf.float32), training=training), tf.float32)

    def _add_to_totals(self, per_image_loss: Any, logits: Any, labels: Any) -> None:
        is_real = (labels if labels.shape.rank == 1 else labels[:, 0]) != PADDING
        columns = (per_image_loss, losses.is_right(self.objective.task, logits, labels), is_real)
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
    """A seed generator that gives each replica different seeds.

    Its state stays the same on all replicas, so that one checkpoint serves any number of them.
    """

    def next(self, ordered: bool = True) -> Any:
        seed = super().next(ordered)
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, seed.dtype)
        return seed + replica * tf.constant([1_000_003, 0], seed.dtype)


def _use_per_replica_seeds(model: Any) -> None:
    """Gives each replica its own dropout masks. Keras would mirror the seeds to all of them."""
    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            generator.__class__ = _ReplicaSeeds


class Schedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A linear warm-up over the first tenth of the steps, then a cosine down to zero.

    Unlike Keras's CosineDecay it has no branch, which would slow every step.
    """

    def __init__(self, peak: float, steps: int) -> None:
        self._peak, self._warmup = peak, max(1, steps // 10)
        self._decay = max(1, steps - self._warmup)

    @override
    def __call__(self, step: Any) -> Any:
        step = tf.cast(step, tf.float32)
        angle = tf.clip_by_value((step - self._warmup) * (math.pi / self._decay), 0.0, math.pi)
        rising = (step + 1) * (self._peak / self._warmup)
        return tf.minimum(rising, (1 + tf.cos(angle)) * (self._peak / 2))


class AdamW(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Keras's AdamW on TensorFlow's fused kernel, in under half the operations.

    The base class's own `weight_decay` would evaluate the schedule again for every variable.
    """

    def __init__(self, schedule: Schedule, decay: float, rate_shares: Mapping[int, float]) -> None:
        super().__init__(schedule)
        self._decay, self._rate_shares = decay, rate_shares.get

    @override
    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self._means, self._squares = self.add_optimizer_variables(variables, ["mean", "square"])
        self._shares = [self._rate_shares(id(variable), 1.0) for variable in variables]
        self._decayed = [self._decay and not _UNDECAYED.search(v.name) for v in variables]

    def slot_names(self, names: Mapping[int, str]) -> dict[int, str]:
        """Returns a name for each optimiser variable by `id`, given the model variables' names."""
        slots = {id(self._iterations): "step"}
        for kind, moments in (("mean", self._means), ("square", self._squares)):
            pairs = zip(self._trainable_variables, moments, strict=True)
            slots |= {id(slot): f"{kind}/{names[id(variable)]}" for variable, slot in pairs}
        return slots

    @override
    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index, dtype = self._get_variable_index(variable), variable.dtype
        rate, step = tf.cast(learning_rate, dtype), tf.cast(self.iterations + 1, dtype)
        if self._shares[index] != 1:
            rate *= self._shares[index]
        if self._decayed[index]:
            variable.assign_sub(variable * (rate * self._decay))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._means[index].value.handle,
            v=self._squares[index].value.handle,
            beta1_power=_BETA_1**step,
            beta2_power=_BETA_2**step,
            lr=rate,
            beta1=tf.constant(_BETA_1, dtype),
            beta2=tf.constant(_BETA_2, dtype),
            epsilon=tf.constant(_EPSILON, dtype),
            grad=tf.cast(tf.convert_to_tensor(gradient), dtype),
        )


class LossScaling(keras.optimizers.LossScaleOptimizer):  # type: ignore[misc]
    """Skips a step on all replicas if the gradients overflow on any.

    Keras looks only at the first replica's, and then adds the others' infinities to the weights.
    """

    @override
    def apply(self, grads: list[Any], trainable_variables: list[Any] | None = None) -> None:
        overflowed = 1 - tf.cast(self.check_finite(grads), tf.float32)
        anywhere = tf.distribute.get_replica_context().all_reduce("SUM", overflowed) > 0
        first = tf.convert_to_tensor(grads[0])
        first = tf.where(anywhere, tf.constant(math.nan, first.dtype), first)
        super().apply([first, *grads[1:]], trainable_variables)


def build_optimizer(
    learning_rate: float,
    steps: int,
    weight_decay: float,
    loss_scaling: bool,
    rate_shares: Mapping[int, float] | None = None,
) -> Any:
    """Returns AdamW with a warm-up and cosine schedule over `steps`, and optional loss scaling.

    `rate_shares` has learning-rate multipliers, by a variable's `id`.
    """
    optimizer = AdamW(Schedule(learning_rate, steps), weight_decay, rate_shares or {})
    return LossScaling(optimizer) if loss_scaling else optimizer


def _optimizer_state(
    optimizer: Any, model_variables: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Returns an optimiser's variables by name, given the model's variables by name."""
    adam = getattr(optimizer, "inner_optimizer", optimizer)
    names = adam.slot_names({id(variable): name for name, variable in model_variables.items()})
    return {names.get(id(v), LOSS_SCALE + v.name): v for v in optimizer.variables}

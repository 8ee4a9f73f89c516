"""AdamW with a warm-up and a cosine decay, and loss scaling for float16."""

import math
import re
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from typing_extensions import override

from shardline.training.variables import Variable

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_UNDECAYED = re.compile("bias|beta|gamma|lambda1|_token")

LOSS_SCALE = "loss_scale/"
"""Starts the names of the variables that an optimiser has only under float16."""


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
        """By `id`, a name for each of its variables, given those of the model's."""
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


def build(
    learning_rate: float,
    steps: int,
    weight_decay: float,
    loss_scaling: bool,
    rate_shares: Mapping[int, float] | None = None,
) -> Any:
    """For a phase of so many steps. `rate_shares` lower the peak rate, by a variable's `id`."""
    optimizer = AdamW(Schedule(learning_rate, steps), weight_decay, rate_shares or {})
    return LossScaling(optimizer) if loss_scaling else optimizer


def state(optimizer: Any, model_variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """An optimiser's variables by name, given the model's."""
    adam = getattr(optimizer, "inner_optimizer", optimizer)
    names = adam.slot_names({id(variable): name for name, variable in model_variables.items()})
    return {names.get(id(v), LOSS_SCALE + v.name): v for v in optimizer.variables}

"""AdamW with a warm-up and a cosine decay."""

import math
import re
from typing import Any

import keras
import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_UNDECAYED = re.compile("bias|beta|gamma")


class Schedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A linear warm-up over the first tenth of the steps, then a cosine down to zero.

    Unlike Keras's CosineDecay it has no branch, which would slow every step.
    """

    def __init__(self, peak: float, steps: int) -> None:
        self._peak, self._warmup = peak, max(1, steps // 10)
        self._decay = max(1, steps - self._warmup)

    def __call__(self, step: Any) -> Any:
        step = tf.cast(step, tf.float32)
        angle = tf.clip_by_value((step - self._warmup) * (math.pi / self._decay), 0.0, math.pi)
        rising = (step + 1) * (self._peak / self._warmup)
        return tf.minimum(rising, (1 + tf.cos(angle)) * (self._peak / 2))


class AdamW(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Keras's AdamW on TensorFlow's fused kernel, in under half the operations.

    The base class's own `weight_decay` would evaluate the schedule again for every variable.
    """

    def __init__(self, schedule: Schedule, decay: float) -> None:
        super().__init__(schedule)
        self._decay = decay

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self._means, self._squares = self.add_optimizer_variables(variables, ["mean", "square"])
        self._decayed = [self._decay and not _UNDECAYED.search(v.name) for v in variables]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index, dtype = self._get_variable_index(variable), variable.dtype
        rate, step = tf.cast(learning_rate, dtype), tf.cast(self.iterations + 1, dtype)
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


def build(learning_rate: float, steps: int, weight_decay: float, loss_scaling: bool) -> Any:
    optimizer = AdamW(Schedule(learning_rate, steps), weight_decay)
    return keras.optimizers.LossScaleOptimizer(optimizer) if loss_scaling else optimizer

"""AdamW and its learning-rate schedule, in Keras operations."""

import math
import re
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops
from typing_extensions import override

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_UNDECAYED = re.compile("bias|beta|gamma|lambda1|_token")


class Schedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A linear warm-up over the first tenth of the steps, then a cosine down to zero.

    Unlike Keras's CosineDecay it has no branch, which would slow every step.
    """

    def __init__(self, peak: float, steps: int) -> None:
        self._peak, self._warmup = peak, max(1, steps // 10)
        self._decay = max(1, steps - self._warmup)

    @override
    def __call__(self, step: Any) -> Any:
        step = ops.cast(step, "float32")
        angle = ops.clip((step - self._warmup) * (math.pi / self._decay), 0.0, math.pi)
        rising = (step + 1) * (self._peak / self._warmup)
        return ops.minimum(rising, (1 + ops.cos(angle)) * (self._peak / 2))


class AdamW(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Keras's AdamW, with a learning rate of its own for each variable.

    The base class's own `weight_decay` would evaluate the schedule again for every variable.
    """

    def __init__(self, schedule: Schedule, decay: float, rate_shares: Mapping[int, float]) -> None:
        """`rate_shares` has learning-rate multipliers, by a variable's `id`."""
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
        gradient = ops.cast(gradient, dtype)
        rate, step = ops.cast(learning_rate, dtype), ops.cast(self.iterations + 1, dtype)
        rate *= self._shares[index]
        mean = self._means[index] * _BETA_1 + gradient * (1 - _BETA_1)
        square = self._squares[index] * _BETA_2 + gradient * gradient * (1 - _BETA_2)
        unbiased_rate = rate * ops.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
        change = mean * unbiased_rate / (ops.sqrt(square) + _EPSILON)
        if self._decayed[index]:
            change += variable * (rate * self._decay)
        self.assign(self._means[index], mean)
        self.assign(self._squares[index], square)
        self.assign_sub(variable, change)

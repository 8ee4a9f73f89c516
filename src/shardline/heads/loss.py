"""What a head minimises, and calibrating its logits. `training.losses` is the same for tensors."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from shardline.registry.features import Vectors
from shardline.tasks.task import Targets, Task

_TEMPERATURES = (0.25, 8.0)


class Calibrated(NamedTuple):
    """How logits did on held-out images, once divided by the temperature that suits them best."""

    temperature: float
    loss: float
    accuracy: float


@dataclass(frozen=True)
class Loss:
    """Cross-entropy. No class weights count as all ones."""

    task: Task
    class_weights: tuple[float, ...] = ()
    smoothing: float = 0.0

    def with_slopes(self, logits: Vectors, labels: Targets) -> tuple[Vectors, Vectors]:
        """Each image's loss, and its gradient by the logits."""
        weights = np.array(self.class_weights or np.ones(logits.shape[1]), np.float32)
        slopes, smoothing = self.task.probabilities(logits), self.smoothing
        if self.task.has_thresholds:
            targets = (labels > 0) * np.float32(1 - smoothing) + smoothing / 2
            weights = np.where(labels > 0, weights, 1)
            losses = (np.logaddexp(0, logits) - targets * logits) * weights
            return losses.sum(1), (slopes - targets) * weights
        rows, best = np.arange(len(labels)), logits.argmax(1)
        log_total = logits[rows, best] - np.log(slopes[rows, best])
        losses = log_total - (1 - smoothing) * logits[rows, labels] - smoothing * logits.mean(1)
        slopes -= smoothing / logits.shape[1]
        slopes[rows, labels] -= 1 - smoothing
        slopes *= weights[labels, None]
        return losses * weights[labels], slopes

    def calibrate(self, logits: Vectors, labels: Targets) -> Calibrated:
        """Temperature scaling, which changes no answer."""
        unsmoothed = replace(self, smoothing=0.0)

        def loss(log_temperature: float) -> float:
            return float(
                unsmoothed.with_slopes(logits / math.exp(log_temperature), labels)[0].mean()
            )

        bounds = [math.log(limit) for limit in _TEMPERATURES]
        found = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-2})
        answers = self.task.decided(self.task.probabilities(logits))
        accuracy = (answers == self.task.marks(labels, logits.shape[1])).all(1).mean()
        return Calibrated(math.exp(found.x), float(found.fun), float(accuracy))

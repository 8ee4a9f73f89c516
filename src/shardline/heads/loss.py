"""What a head minimises, and calibrating its logits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import optimize

from shardline.registry.features import Vectors
from shardline.tasks.answers import Targets
from shardline.tasks.task import Task

_HOTTEST, _COLDEST, _COLDEST_AGAIN = 8.0, 0.25, 2 / 3
"""Where no held-out answer is wrong, each calibration would sharpen the logits without end."""
_LEAN_PENALTY = 10.0
"""It keeps a few images from deciding the lean."""


class Calibrated(NamedTuple):
    """What suits some logits best on held-out images, and how they then did there."""

    temperature: float
    offsets: Vectors
    loss: float
    accuracy: float

    def applied(self, logits: Vectors) -> Vectors:
        """The calibrated logits."""
        return logits / self.temperature + self.offsets


@dataclass(frozen=True)
class Loss:
    """Cross-entropy. No class weights count as all ones."""

    task: Task
    class_weights: tuple[float, ...] = ()
    smoothing: float = 0.0
    is_halfway: bool = False
    """Whether held-out images are judged halfway between the weights and none. With the weights
    of equal classes, that counts accuracy and mean recall alike."""

    def with_gradients(self, logits: Vectors, labels: Targets) -> tuple[Vectors, Vectors]:
        """Each image's loss, and its gradient by the logits."""
        weights = np.array(self.class_weights or np.ones(logits.shape[1]), np.float32)
        return self.task.losses_and_gradients(logits, labels, self.smoothing, weights)

    def as_image_weights(self, labels: Targets) -> tuple[Vectors, "Loss"]:
        """Returns how much each image counts, and the loss with what is left of the class weights.

        A trainer that draws each image that often then needs no weights of its own.
        """
        if not (by_image := self.task.image_weights(self.class_weights)):
            return np.ones(len(labels), np.float32), self
        return np.array(by_image)[labels], replace(self, class_weights=())

    @cached_property
    def _judging(self) -> "Loss":
        weights = tuple((1 + w) / 2 if self.is_halfway else w for w in self.class_weights)
        return Loss(self.task, weights)

    def judged(self, logits: Vectors, labels: Targets) -> Vectors:
        """Each held-out image's loss."""
        return self._judging.with_gradients(logits, labels)[0]

    def accuracy(self, logits: Vectors, labels: Targets) -> float:
        """The share of the images whose labels are all right."""
        answers = self.task.decided(self.task.probabilities(logits))
        return float((answers == self.task.multi_hot(labels, logits.shape[1])).all(1).mean())

    def calibrate(self, logits: Vectors, labels: Targets, is_again: bool = False) -> Calibrated:
        """A temperature, and with uneven classes a lean towards the rare ones or away from them.

        A head that has learnt a rare class's few images by heart feels their weights no more.
        """
        rarity = np.zeros(logits.shape[1], np.float32)
        if by_image := self.task.image_weights(self.class_weights):
            rarity += np.log(by_image, dtype=np.float32)

        def loss(point: npt.NDArray[np.float64]) -> tuple[float, list[float]]:
            sharpness, lean = point.tolist()
            each, gradients = self._judging.with_gradients(
                sharpness * logits + lean * rarity, labels
            )
            total = each.sum(dtype=np.float64) + _LEAN_PENALTY * lean**2 / 2
            by_lean = float(gradients.sum(0) @ rarity) + _LEAN_PENALTY * lean
            return total, [
                float(np.einsum("ic,ic->", gradients, logits, dtype=np.float64)),
                by_lean,
            ]

        bounds = [(1 / _HOTTEST, 1 / (_COLDEST_AGAIN if is_again else _COLDEST)), (-1, 1)]
        found = optimize.minimize(loss, [1, 0], jac=True, bounds=bounds, options={"ftol": 1e-6})
        sharpness, lean = found.x.tolist()
        accuracy = self.accuracy(sharpness * logits + lean * rarity, labels)
        return Calibrated(1 / sharpness, lean * rarity, float(found.fun) / len(labels), accuracy)

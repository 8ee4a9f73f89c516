"""The loss that heads minimise, and the calibration of their logits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.registry.features import Vectors
from shardline.tasks.answers import Targets
from shardline.tasks.task import Task

_MAX_TEMPERATURE, _MIN_TEMPERATURE, _MIN_RECALIBRATION_TEMPERATURE = 8.0, 0.25, 2 / 3
"""The bounds on the temperature. With no wrong held-out answer, it would otherwise go to zero."""
_SHIFT_PENALTY = 10.0
"""The L2 penalty on the shift towards rare classes, so that a few images cannot decide it."""


class Calibrated(NamedTuple):
    """A temperature and class offsets fitted on held-out images, and the resulting scores."""

    temperature: float
    offsets: Vectors
    loss: float
    accuracy: float

    def applied(self, logits: Vectors) -> Vectors:
        """Returns the calibrated logits."""
        return logits / self.temperature + self.offsets


@dataclass(frozen=True)
class Loss:
    """Cross-entropy with class weights and label smoothing. Empty `class_weights` mean all ones."""

    task: Task
    class_weights: tuple[float, ...] = ()
    smoothing: float = 0.0
    is_halfway: bool = False
    """Whether held-out images are scored with weights halfway between `class_weights` and 1.

    With weights that balance the classes, accuracy and mean recall then count equally.
    """

    def with_gradients(self, logits: Vectors, labels: Targets) -> tuple[Vectors, Vectors]:
        """Returns each image's loss, and its gradient with respect to the logits."""
        weights = np.array(self.class_weights or np.ones(logits.shape[1]), np.float32)
        return self.task.losses_and_gradients(logits, labels, self.smoothing, weights)

    def as_image_weights(self, labels: Targets) -> tuple[Vectors, "Loss"]:
        """Returns a weight for each image, and the loss without the class weights that those cover.

        A trainer that samples images in proportion to these weights needs no weights of its own.
        """
        if not (by_image := self.task.image_weights(self.class_weights)):
            return np.ones(len(labels), np.float32), self
        return np.array(by_image)[labels], replace(self, class_weights=())

    @cached_property
    def _held_out_loss(self) -> "Loss":
        weights = tuple((1 + w) / 2 if self.is_halfway else w for w in self.class_weights)
        return Loss(self.task, weights)

    def judged(self, logits: Vectors, labels: Targets) -> Vectors:
        """Returns each held-out image's loss, without label smoothing."""
        return self._held_out_loss.with_gradients(logits, labels)[0]

    def accuracy(self, logits: Vectors, labels: Targets) -> float:
        """Returns the share of the images whose labels are all predicted correctly."""
        answers = self.task.decided(self.task.probabilities(logits))
        return float((answers == self.task.multi_hot(labels, logits.shape[1])).all(1).mean())

    def calibrate(
        self, logits: Vectors, labels: Targets, is_recalibration: bool = False
    ) -> Calibrated:
        """Fits a temperature and, with class weights, a shift towards or away from rare classes.

        The shift is needed because class weights no longer affect a head that has memorised a rare
        class's few images. With `is_recalibration`, the logits were calibrated before, and may be
        sharpened less.
        """
        from scipy import optimize  # An install for serving alone lacks it.

        rarity = np.zeros(logits.shape[1], np.float32)
        if by_image := self.task.image_weights(self.class_weights):
            rarity += np.log(by_image, dtype=np.float32)

        def loss(point: npt.NDArray[np.float64]) -> tuple[float, list[float]]:
            scale, shift = point.tolist()
            losses, gradients = self._held_out_loss.with_gradients(
                scale * logits + shift * rarity, labels
            )
            total = losses.sum(dtype=np.float64) + _SHIFT_PENALTY * shift**2 / 2
            shift_gradient = float(gradients.sum(0) @ rarity) + _SHIFT_PENALTY * shift
            return total, [
                float(np.einsum("ic,ic->", gradients, logits, dtype=np.float64)),
                shift_gradient,
            ]

        bounds = [
            (
                1 / _MAX_TEMPERATURE,
                1 / (_MIN_RECALIBRATION_TEMPERATURE if is_recalibration else _MIN_TEMPERATURE),
            ),
            (-1, 1),
        ]
        found = optimize.minimize(loss, [1, 0], jac=True, bounds=bounds, options={"ftol": 1e-6})
        scale, shift = found.x.tolist()
        accuracy = self.accuracy(scale * logits + shift * rarity, labels)
        return Calibrated(1 / scale, shift * rarity, float(found.fun) / len(labels), accuracy)

"""Two heads that look at single patches, so that a small defect can decide the answer.

Both pass each patch token through one hidden layer, score it, and pool the patches by a softmax
over the scores. They are trained by AdamW in NumPy, with explicit gradients. In this module, `by_x`
is the gradient of the loss with respect to `x`.
"""

import abc
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from typing_extensions import override

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.heads.head import Dense, Head, TrainingSet
from shardline.heads.loss import Loss
from shardline.records.features import PATCHES, NamedFeatures
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows
from shardline.tasks.answers import Targets

_HIDDEN, _QUERIES = 64, 4
_BATCH, _RATE, _DECAY = 16, 1e-3, 0.01
_USUAL_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 700, 4, 100
_CHANNELS_KEPT, _PATCHES_KEPT, _UNITS_KEPT = 0.3, 0.75, 0.8
"""Dropout's keep probabilities. With less dropout, a head memorises a few hundred images."""


@dataclass(frozen=True)
class PatchHead(Head):
    """A head with the layers `hidden`, `scoring` and `reading`. Subclasses say how it pools."""

    needs = (PATCHES,)

    @classmethod
    @abc.abstractmethod
    def _initial_reading(cls, classes: int) -> tuple[int, npt.NDArray[Any]]:
        """Returns the number of scores per patch, and the initial kernel of the last layer."""

    @abc.abstractmethod
    def _pool(self, hidden: Array, dense: Dense, ops: Ops) -> tuple[Array, Array]:
        """Returns the softmax over the patches of each score, and the logits."""

    @abc.abstractmethod
    def _pool_gradients(
        self, hidden: Vectors, attention: Vectors, by_logits: Vectors
    ) -> tuple[Vectors, Vectors | float, Vectors]:
        """Returns the gradients with respect to the scores, `hidden` and the `reading` kernel.

        The gradient for `hidden` leaves out the part that flows through the scores.
        """

    @abc.abstractmethod
    def _contributions(self, centred: Vectors, attention: Vectors) -> Vectors:
        """Returns each patch's part of each logit, from one image's mean-centred hidden units."""

    @classmethod
    def untrained(cls, width: int, classes: int, rng: np.random.Generator) -> Self:
        """Returns a head with random weights, for standardised patches of this width."""
        scores, reading = cls._initial_reading(classes)
        layers = {
            "hidden": (rng.normal(0, width**-0.5, (width, _HIDDEN)), np.zeros(_HIDDEN)),
            "scoring": (rng.normal(0, 0.1 * _HIDDEN**-0.5, (_HIDDEN, scores)),),
            "reading": (reading,),
        }
        return cls({name: tuple(a.astype(np.float32) for a in v) for name, v in layers.items()})

    @override
    def forward(self, features: NamedFeatures, dense: Dense, ops: Ops) -> Array:
        return self._pool(ops.relu(dense("hidden", features[PATCHES])), dense, ops)[1]

    @override
    def patch_contributions(self, features: NamedFeatures) -> Vectors:
        hidden = NUMPY.relu(self.dense("hidden", features[PATCHES]))
        (attention,), _ = self._pool(hidden, self.dense, NUMPY)
        return self._contributions(hidden[0] - hidden[0].mean(0), attention)

    @classmethod
    @override
    def fit(cls, data: TrainingSet, weights: Vectors, seed: int) -> tuple[Self, Vectors]:
        patches, mean, std = data.standardised(PATCHES)
        rng, epoch = np.random.default_rng(seed), math.ceil(np.count_nonzero(weights) / _BATCH)
        head = cls.untrained(patches.shape[2], data.classes, rng)
        bias = np.zeros(data.classes, np.float32)
        steps = int(np.clip(_USUAL_STEPS, _FEWEST_EPOCHS * epoch, _MOST_EPOCHS * epoch))
        arrays = [array for layer in head.layers.values() for array in layer]
        optimiser = _AdamW([*arrays, bias], steps)
        for batch in rng.choice(len(weights), (steps, _BATCH), p=weights / weights.sum()):
            inputs = _with_dropout(patches, batch, rng)
            mask = _dropout_mask(rng, (*inputs.shape[:2], _HIDDEN), _UNITS_KEPT)
            optimiser.step(head.gradients(bias, inputs, mask, data.labels[batch], data.loss))
        kernel, offsets = head.layers["hidden"]
        kernel = kernel / std[:, None]  # Fold the standardisation into the hidden layer.
        return replace(
            head, layers=head.layers | {"hidden": (kernel, offsets - mean @ kernel)}
        ), bias

    def gradients(
        self, bias: Vectors, patches: Vectors, mask: Vectors, labels: Targets, loss: Loss
    ) -> list[Vectors]:
        """Returns the gradients of the mean loss for each array of `layers`, and then for `bias`.

        `mask` is the dropout mask of the hidden units.
        """
        hidden = NUMPY.relu(self.dense("hidden", patches)) * mask
        attention, logits = self._pool(hidden, self.dense, NUMPY)
        by_logits = loss.with_gradients(logits + bias, labels)[1] / np.float32(len(labels))
        by_scores, by_hidden, by_reading = self._pool_gradients(hidden, attention, by_logits)
        by_hidden = by_hidden + by_scores @ self.layers["scoring"][0].T
        by_units = _flatten_patches(by_hidden * mask * (hidden > 0))
        by_scoring = _flatten_patches(hidden).T @ _flatten_patches(by_scores)
        by_kernel = _flatten_patches(patches).T @ by_units
        return [by_kernel, by_units.sum(0), by_scoring, by_reading, by_logits.sum(0)]


@dataclass(frozen=True)
class AttentionHead(PatchHead):
    """Attention pooling: a linear layer reads some weighted means of the patches."""

    name = "attention"

    @classmethod
    @override
    def _initial_reading(cls, classes: int) -> tuple[int, npt.NDArray[Any]]:
        return _QUERIES, np.zeros((_QUERIES * _HIDDEN, classes))

    @override
    def _pool(self, hidden: Array, dense: Dense, ops: Ops) -> tuple[Array, Array]:
        scores = dense("scoring", hidden)
        attention = ops.exp(scores - ops.logsumexp(scores, 1, keepdims=True))
        means = ops.matmul(ops.swapaxes(attention, 1, 2), hidden)
        return attention, dense("reading", ops.reshape(means, (-1, len(self.layers["reading"][0]))))

    @override
    def _pool_gradients(
        self, hidden: Vectors, attention: Vectors, by_logits: Vectors
    ) -> tuple[Vectors, Vectors, Vectors]:
        means = attention.swapaxes(1, 2) @ hidden
        by_means = (by_logits @ self.layers["reading"][0].T).reshape(means.shape)
        by_attention = hidden @ by_means.swapaxes(1, 2)
        by_scores = attention * (by_attention - (attention * by_attention).sum(1, keepdims=True))
        return by_scores, attention @ by_means, means.reshape(len(means), -1).T @ by_logits

    @override
    def _contributions(self, centred: Vectors, attention: Vectors) -> Vectors:
        parts = attention[:, :, None] * centred[:, None]
        return np.asarray(parts.reshape(len(parts), -1) @ self.layers["reading"][0])


@dataclass(frozen=True)
class PeakHead(PatchHead):
    """Log-sum-exp pooling: a class's logit is the soft maximum of its scores over the patches.

    Its last layer is a single factor, which only calibration changes.
    """

    name = "peak"

    @classmethod
    @override
    def _initial_reading(cls, classes: int) -> tuple[int, npt.NDArray[Any]]:
        return classes, np.ones((1, 1))

    @override
    def _pool(self, hidden: Array, dense: Dense, ops: Ops) -> tuple[Array, Array]:
        scores = dense("scoring", hidden)
        peaks = ops.logsumexp(scores, 1, keepdims=True)
        return ops.exp(scores - peaks), dense("reading", ops.swapaxes(peaks, 1, 2))[:, :, 0]

    @override
    def _pool_gradients(
        self, hidden: Vectors, attention: Vectors, by_logits: Vectors
    ) -> tuple[Vectors, float, Vectors]:
        (factor,) = self.layers["reading"]
        return attention * by_logits[:, None] * factor, 0.0, 0 * factor

    @override
    def _contributions(self, centred: Vectors, attention: Vectors) -> Vectors:
        (scoring,), (factor,) = self.layers["scoring"], self.layers["reading"]
        return np.asarray(attention * (centred @ scoring) * factor)


def _with_dropout(patches: Vectors, batch: Rows, rng: np.random.Generator) -> Vectors:
    """Returns the patch tokens of a batch of images, with random patches and channels dropped."""
    _, count, width = patches.shape
    order = rng.random((len(batch), count)).argsort(1)
    inputs: Vectors = patches[batch[:, None], order[:, : math.ceil(_PATCHES_KEPT * count)]]
    inputs *= _dropout_mask(rng, (len(batch), 1, width), _CHANNELS_KEPT)
    return inputs


def _dropout_mask(rng: np.random.Generator, shape: tuple[int, ...], share: float) -> Vectors:
    return np.asarray((rng.random(shape, np.float32) < share) / np.float32(share))


def _flatten_patches(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return values.reshape(-1, values.shape[2])


class _AdamW:
    """Updates arrays in place, at a learning rate that decays along a cosine."""

    def __init__(self, arrays: list[Vectors], steps: int) -> None:
        self._arrays, self._steps, self._done = arrays, steps, 0
        self._means, self._squares = ([np.zeros_like(a) for a in arrays] for _ in range(2))

    def step(self, gradients: list[Vectors]) -> None:
        self._done += 1
        rate = _RATE * (1 + math.cos(math.pi * self._done / self._steps)) / 2
        unbiased = rate * math.sqrt(1 - 0.999**self._done) / (1 - 0.9**self._done)
        moments = zip(self._arrays, gradients, self._means, self._squares, strict=True)
        for array, gradient, mean, square in moments:
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            array *= 1 - rate * _DECAY
            array -= unbiased * mean / (np.sqrt(square) + 1e-8)

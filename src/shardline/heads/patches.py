"""Trains a network on images' unusual patches, by AdamW. The gradients are worked out by hand."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from shardline.heads.head import Head, PatchNetwork, new_network, patches_of
from shardline.heads.loss import Loss
from shardline.records.models import FeatureLayout
from shardline.registry.features import Vectors, moments
from shardline.table.columnar import Rows
from shardline.tasks.task import Targets

_BATCH, _RATE, _DECAY = 16, 1e-3, 0.01
_USUAL_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 700, 4, 100
_CHANNELS_KEPT, _PATCHES_KEPT, _UNITS_KEPT = 0.3, 0.75, 0.8
"""In each step. With less dropped, it learns a few hundred images by heart."""
_SPREAD_SAMPLE = 256


class PatchTrainer:
    """Holds these rows' patches in memory. Any number of threads may call `fit`."""

    def __init__(self, vectors: Vectors, rows: Rows, layout: FeatureLayout) -> None:
        self._layout = layout
        self._patches = patches_of(vectors, layout)[rows]
        sample = self._patches[:_SPREAD_SAMPLE].reshape(-1, layout.patch_width)
        self._mean, self._spread = moments(sample)
        self._patches -= self._mean
        self._patches /= self._spread

    def fit(
        self, labels: Targets, odds: Vectors, classes: int, loss: Loss, is_peak: bool, seed: int
    ) -> Head:
        """Each image is drawn as often as its `odds` say; one with none is held out."""
        dice, count = np.random.default_rng(seed), np.count_nonzero(odds)
        network = new_network(self._layout.patch_width, classes, is_peak, dice)
        offsets = np.zeros(classes, np.float32)
        epoch = math.ceil(count / _BATCH)
        steps = int(np.clip(_USUAL_STEPS, _FEWEST_EPOCHS * epoch, _MOST_EPOCHS * epoch))
        if not loss.task.has_thresholds:  # The odds stand in for the weights.
            loss = replace(loss, class_weights=())
        optimiser = _AdamW([*network, offsets], steps)
        for batch in dice.choice(len(odds), (steps, _BATCH), p=odds / odds.sum()):
            patches = self._thinned(batch, dice)
            kept = _kept(dice, (*patches.shape[:2], len(network.bias)), _UNITS_KEPT)
            optimiser.step(gradients(network, offsets, patches, kept, labels[batch], loss))
        kernel = network.kernel / self._spread[:, None]
        network = network._replace(kernel=kernel, bias=network.bias - self._mean @ kernel)
        no_kernel = np.zeros((self._layout.summary, classes), np.float32)
        return Head(no_kernel, offsets, (network,), self._layout)

    def _thinned(self, batch: Rows, dice: np.random.Generator) -> Vectors:
        _, count, width = self._patches.shape
        order = dice.random((len(batch), count)).argsort(1)
        patches: Vectors = self._patches[
            batch[:, None], order[:, : math.ceil(_PATCHES_KEPT * count)]
        ]
        patches *= _kept(dice, (len(batch), 1, width), _CHANNELS_KEPT)
        return patches


def _kept(dice: np.random.Generator, shape: tuple[int, ...], share: float) -> Vectors:
    return np.asarray((dice.random(shape, np.float32) < share) / np.float32(share))


def gradients(
    network: PatchNetwork,
    offsets: Vectors,
    patches: Vectors,
    kept: Vectors,
    labels: Targets,
    loss: Loss,
) -> list[Vectors]:
    """Of the mean loss, by each of the network's arrays and by the offsets of the logits."""
    hidden = network.described(patches) * kept
    shares, logits = network.pooled(hidden)
    by_logits = loss.with_slopes(logits + offsets, labels)[1] / len(labels)
    by_reading: npt.NDArray[Any]
    if network.is_peak:
        by_scores = shares * by_logits[:, None] * network.reading
        by_hidden, by_reading = by_scores @ network.scoring.T, 0 * network.reading
    else:
        means = shares.swapaxes(1, 2) @ hidden
        by_means = (by_logits @ network.reading.T).reshape(means.shape)
        by_shares = hidden @ by_means.swapaxes(1, 2)
        by_scores = shares * (by_shares - (shares * by_shares).sum(1, keepdims=True))
        by_hidden = shares @ by_means + by_scores @ network.scoring.T
        by_reading = means.reshape(len(means), -1).T @ by_logits
    by_units = _by_patch(by_hidden * kept * (hidden > 0))
    by_scoring = _by_patch(hidden).T @ _by_patch(by_scores)
    by_kernel = _by_patch(patches).T @ by_units
    return [by_kernel, by_units.sum(0), by_scoring, by_reading, by_logits.sum(0)]


def _by_patch(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return values.reshape(-1, values.shape[2])


class _AdamW:
    """Changes the arrays in place. The rate falls along a cosine."""

    def __init__(self, arrays: list[Vectors], steps: int) -> None:
        self._arrays, self._steps, self._done = arrays, steps, 0
        self._means, self._squares = ([np.zeros_like(a) for a in arrays] for _ in range(2))

    def step(self, slopes: list[Vectors]) -> None:
        self._done += 1
        rate = _RATE * (1 + math.cos(math.pi * self._done / self._steps)) / 2
        unbiased = rate * math.sqrt(1 - 0.999**self._done) / (1 - 0.9**self._done)
        moments = zip(self._arrays, slopes, self._means, self._squares, strict=True)
        for array, slope, mean, square in moments:
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope * slope - square)
            array *= 1 - rate * _DECAY
            array -= unbiased * mean / (np.sqrt(square) + 1e-8)

"""Fits a linear head to convergence with L-BFGS, its passes over the features on the devices."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from scipy import optimize

from shardline.feed import caching
from shardline.registry.features import Vectors
from shardline.sources.columnar import Rows
from shardline.tasks.task import PADDING, Targets
from shardline.training.loop import Objective

Weights = npt.NDArray[np.float64]
"""A row for each feature and a last one for the bias; a column for each class."""

_ROWS_PER_REPLICA = 8192
_MOST_ITERATIONS = 500
_TOLERANCE = 1e-6
"""Of the loss's relative fall in one iteration. Float32 sums resolve little less."""
_CURVATURE = 0.02
"""About that of the loss per image near a good fit. It affects only how fast the solver is."""
_SPREAD_SAMPLE = 50_000


class Problem(NamedTuple):
    """`labels` and `folds` are for these `rows` of `vectors`, which are in random order."""

    vectors: Vectors
    rows: Rows
    labels: Targets
    folds: Rows
    classes: int


@dataclass(frozen=True)
class Solution:
    """`point` is in the solver's own coordinates, to start the next fit from."""

    weights: Weights
    point: Weights
    iterations: int
    converged: bool


class Solver:
    """Minimises the summed loss plus |W|² / 2C, for W on standardised features.

    It searches along the features' principal axes, each scaled by its expected curvature, which
    takes a fraction of the iterations. Memory on a device follows the chunk, never the images.
    """

    def __init__(self, problem: Problem, objective: Objective, strategy: Any) -> None:
        self._vectors, self._rows, self._labels, self._folds, self._classes = problem
        self._objective, self._strategy = objective, strategy
        vectors, rows = problem.vectors, problem.rows
        replicas = strategy.num_replicas_in_sync
        self._chunk_rows = replicas * min(_ROWS_PER_REPLICA, -(-len(rows) // replicas))
        self._can_hold = 4 * len(rows) * vectors.shape[1] <= caching.budget() / 2
        self._held: dict[int, tuple[Any, ...]] = {}

        sample = vectors[rows[:_SPREAD_SAMPLE]].astype(np.float64)
        self._mean, spread = sample.mean(0), sample.std(0)
        spread = np.maximum(spread, 1e-2 * spread.mean() + 1e-12)  # A dead feature stays small.
        standardised = (sample - self._mean) / spread
        variances, axes = np.linalg.eigh(standardised.T @ standardised / len(sample))
        self._variances, self._axes = np.maximum(variances, 0)[:, None], axes / spread[:, None]
        self.sums = tf.function(self._sums_on_replicas)

    def fit(
        self,
        inverse_penalty: float,
        without_fold: int = -1,
        most_rows: int = 0,
        start: Solution | None = None,
    ) -> Solution:
        """On all rows but one fold's; with `most_rows`, on about so many of them."""
        starts = range(0, min(len(self._rows), most_rows or len(self._rows)), self._chunk_rows)
        count = max(1, int((self._folds[: starts[-1] + self._chunk_rows] != without_fold).sum()))
        penalty = np.vstack([np.full_like(self._variances, 1 / (inverse_penalty * count)), [[0]]])
        scale = (_CURVATURE * np.vstack([self._variances, [[1]]]) + penalty) ** -0.5
        shape = (len(scale), self._classes)

        def loss_and_gradient(flat: Weights) -> tuple[float, Weights]:
            point = flat.reshape(shape) * scale
            weights = tf.constant(np.vstack([self._axes @ point[:-1], point[-1]]), tf.float32)
            loss, slope = 0.0, np.zeros(shape)
            for first in starts:
                part, gradient = self.sums(weights, *self._chunk(first), tf.constant(without_fold))
                loss, slope = loss + float(part), slope + gradient.numpy()
            slope = np.vstack([self._axes.T @ slope[:-1], slope[-1]]) / count + penalty * point
            return loss / count + float((penalty * point**2).sum()) / 2, (slope * scale).ravel()

        with _full_precision():
            found = optimize.minimize(
                loss_and_gradient,
                (start.point / scale if start else np.zeros(shape)).ravel(),
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": _MOST_ITERATIONS, "ftol": _TOLERANCE, "gtol": 0},
            )
        point = found.x.reshape(shape) * scale
        kernel = self._axes @ point[:-1]
        weights = np.vstack([kernel, point[-1] - self._mean @ kernel])
        return Solution(weights, point, int(found.nit), found.nit < _MOST_ITERATIONS)

    def _chunk(self, first: int) -> tuple[Any, ...]:
        """Centred features, labels and folds, padded so that every chunk has one shape."""
        if first in self._held:
            return self._held[first]
        span = slice(first, first + self._chunk_rows)
        features = self._vectors[self._rows[span]] - np.float32(self._mean)
        padding = (0, self._chunk_rows - len(features))
        labels = np.full((self._chunk_rows, *self._labels.shape[1:]), PADDING, self._labels.dtype)
        labels[: len(features)] = self._labels[span]
        parts = (
            np.pad(features, (padding, (0, 0))),
            labels,
            np.pad(np.int32(self._folds[span]), padding),
        )
        with tf.device("CPU"):
            chunk = tuple(map(tf.constant, parts))
        if self._can_hold:
            self._held[first] = chunk
        return chunk

    def _sums_on_replicas(
        self, weights: Any, features: Any, labels: Any, folds: Any, without_fold: Any
    ) -> Any:
        strategy = self._strategy
        is_held_out = tf.reshape(folds == without_fold, (-1, *[1] * (labels.shape.rank - 1)))
        labels = tf.where(is_held_out, PADDING, tf.cast(labels, tf.int32))
        parts = list(
            zip(
                *(tf.split(t, strategy.num_replicas_in_sync) for t in (features, labels)),
                strict=True,
            )
        )
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group]
        )
        results = strategy.run(self._sums, (weights, *spread))
        return [strategy.reduce("SUM", result, axis=None) for result in results]

    def _sums(self, weights: Any, features: Any, labels: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits = features @ weights[:-1] + weights[-1]
            loss = tf.reduce_sum(self._objective.losses(logits, labels))
        return loss, tape.gradient(loss, weights)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """GPUs and TPUs round float32 products by default, which would stall a line search."""
    was_rounding = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_rounding)

"""A linear head: L-BFGS fits it, and held-out images choose its penalty and calibrate it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import optimize

from shardline.heads.head import Head
from shardline.heads.loss import Calibrated, Loss
from shardline.records.models import SolvedHead
from shardline.registry.features import Vectors
from shardline.table.columnar import Rows
from shardline.tasks.task import Targets

MOST_HELD_OUT = 20_000
"""More would say no more."""

Weights = npt.NDArray[np.float64]
"""A row for each feature and a last one for the bias; a column for each class."""

_CHUNK_ROWS = 4096
_MOST_BYTES_HELD = 512 << 20
"""More features are read again on each pass."""
_MOST_ITERATIONS = 500
_TOLERANCE = 1e-6
"""Of the loss's relative fall in one iteration. Float32 sums resolve little less."""
_CURVATURE = 0.02
"""About that of the loss per image near a good fit. It affects only how fast the solver is."""
_SPREAD_SAMPLE = 20_000

_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRIED = 2
_FOLDS = 5
_CROSS_VALIDATED_UP_TO = 10_000
"""With more images one held-out part says enough, and the head can spare it."""
_MOST_FOR_CHOOSING = 100_000


class HeldOut(NamedTuple):
    """Logits for some rows of the features, from a model that was not fitted to those."""

    rows: Rows
    logits: Vectors


class Problem(NamedTuple):
    """`labels` and `folds` are for these `rows` of `vectors`, which are in random order."""

    vectors: Vectors
    rows: Rows
    labels: Targets
    folds: Rows
    classes: int
    held_out: list[int]
    """The folds that are held out in turn. A single one is never learnt from."""

    @property
    def judged(self) -> Rows:
        """The places of their images among the rows, fold by fold."""
        places = (np.flatnonzero(self.folds == fold) for fold in self.held_out)
        return np.concatenate([np.empty(0, int), *places])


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
    takes a fraction of the iterations. Memory follows the chunk, never the images.
    """

    def __init__(self, problem: Problem, loss: Loss) -> None:
        self._vectors, self._rows, self._labels, self._folds, self._classes, _ = problem
        self._loss = loss
        self._can_hold = 4 * len(self._rows) * self._vectors.shape[1] <= _MOST_BYTES_HELD
        self._held: dict[int, Vectors] = {}

        sample = self._vectors[self._rows[:_SPREAD_SAMPLE]].astype(np.float64)
        self._mean, spread = sample.mean(0), sample.std(0)
        spread = np.maximum(spread, 1e-2 * spread.mean() + 1e-12)  # A dead feature stays small.
        standardised = (sample - self._mean) / spread
        variances, axes = _principal_axes(standardised)
        self._variances, self._axes = variances[:, None], axes / spread[:, None]

    def fit(
        self,
        inverse_penalty: float,
        without_fold: int = -1,
        most_rows: int = 0,
        start: Solution | None = None,
    ) -> Solution:
        """On all rows but one fold's; with `most_rows`, on about so many of them."""
        starts = range(0, min(len(self._rows), most_rows or len(self._rows)), _CHUNK_ROWS)
        count = max(1, int((self._folds[: starts[-1] + _CHUNK_ROWS] != without_fold).sum()))
        penalty = np.vstack([np.full_like(self._variances, 1 / (inverse_penalty * count)), [[0]]])
        scale = (_CURVATURE * np.vstack([self._variances, [[1]]]) + penalty) ** -0.5
        shape = (len(scale), self._classes)

        def loss_and_gradient(flat: Weights) -> tuple[float, Weights]:
            point = flat.reshape(shape) * scale
            kernel, bias = (
                (self._axes @ point[:-1]).astype(np.float32),
                point[-1].astype(np.float32),
            )
            loss, slope = 0.0, np.zeros((len(kernel) + 1, self._classes))
            for first in starts:
                span, features = slice(first, first + _CHUNK_ROWS), self._centred(first)
                losses, slopes = self._loss.with_slopes(
                    features @ kernel + bias, self._labels[span]
                )
                is_held_out = self._folds[span] == without_fold
                losses[is_held_out] = slopes[is_held_out] = 0
                loss += losses.sum(dtype=np.float64)
                slope[:-1] += features.T @ slopes
                slope[-1] += slopes.sum(0)
            slope = np.vstack([self._axes.T @ slope[:-1], slope[-1]]) / count + penalty * point
            return loss / count + float((penalty * point**2).sum()) / 2, (slope * scale).ravel()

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

    def _centred(self, first: int) -> Vectors:
        if first in self._held:
            return self._held[first]
        rows = self._rows[first : first + _CHUNK_ROWS]
        features: Vectors = self._vectors[rows] - self._mean.astype(np.float32)
        if self._can_hold:
            self._held[first] = features
        return features


def _principal_axes(centred: Weights) -> tuple[Weights, Weights]:
    """Their variances, and the axes as columns. Fewer images than features span fewer axes."""
    count, width = centred.shape
    if count >= width:
        variances, axes = np.linalg.eigh(centred.T @ centred / count)
        return np.maximum(variances, 0), axes
    variances, mixtures = np.linalg.eigh(centred @ centred.T / count)
    is_spanned = variances > 1e-9
    variances = variances[is_spanned]
    return variances, centred.T @ (mixtures[:, is_spanned] / np.sqrt(count * variances))


@dataclass(frozen=True)
class Solved:
    """A calibrated head, for the backbone's features as they are."""

    head: Head
    summary: SolvedHead
    held_out: HeldOut


def problem_for(vectors: Vectors, rows: Rows, labels: Targets, lots: Rows, classes: int) -> Problem:
    """Images with the same lot are held out together."""
    folds = lots % max(_FOLDS, len(rows) // MOST_HELD_OUT)
    present = np.unique(folds).tolist()
    held_out = present[:1] if len(rows) > _CROSS_VALIDATED_UP_TO else present
    return Problem(vectors, rows, labels, folds, classes, held_out if len(present) > 1 else [])


def solve(problem: Problem, loss: Loss) -> Solved:
    """Tries penalties on the held-out folds, and then fits all that it can spare."""
    vectors, rows, labels, folds, classes, held_out = problem
    solver, judged = Solver(problem, loss), problem.judged
    places = {fold: np.flatnonzero(folds == fold) for fold in held_out}
    tried: dict[int, tuple[Calibrated, dict[int, Solution]]] = {}

    def logits_of(fits: dict[int, Solution]) -> Vectors:
        logits = [
            vectors[rows[places[f]]] @ fit.weights[:-1] + fit.weights[-1] for f, fit in fits.items()
        ]
        return np.concatenate([np.empty((0, classes)), *logits], dtype=np.float32)

    def judge(fits: dict[int, Solution]) -> Calibrated:
        return loss.calibrate(logits_of(fits), labels[judged])

    def loss_at(index: int, near: int) -> float:
        if index not in tried:
            starts = tried[near][1] if near in tried else {}
            fits = {
                fold: solver.fit(
                    _INVERSE_PENALTIES[index], fold, _MOST_FOR_CHOOSING, starts.get(fold)
                )
                for fold in held_out
            }
            tried[index] = judge(fits), fits
        return tried[index][0].loss

    # The held-out loss has one valley, so walk downhill from the usual place.
    best = _FIRST_TRIED
    for step in (1, -1) if held_out else ():
        while (
            0 <= best + step < len(_INVERSE_PENALTIES)
            and loss_at(best, best) > loss_at(best + step, best) + 1e-4
        ):
            best += step

    score, fits = tried.get(best, (None, {}))
    spared = held_out[0] if len(held_out) == 1 else -1
    final = solver.fit(_INVERSE_PENALTIES[best], spared, start=next(iter(fits.values()), None))
    if spared >= 0:
        fits = {spared: final}
        score = judge(fits)
    temperature = score.temperature if score else 1.0
    summary = SolvedHead(
        inverse_penalty=_INVERSE_PENALTIES[best],
        temperature=temperature,
        iterations=final.iterations,
        converged=final.converged,
        held_out=len(judged),
        held_out_accuracy=score.accuracy if score else None,
    )
    weights, logits = final.weights.astype(np.float32), logits_of(fits)
    head = Head(weights[:-1], weights[-1], (), None)
    if score:
        head, logits = head.scaled(1 / temperature, score.offsets), score.applied(logits)
    return Solved(head, summary, HeldOut(rows[judged], logits))

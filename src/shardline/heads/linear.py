"""Fits a linear head by L-BFGS. Held-out images choose its L2 penalty and calibrate it."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import optimize
from threadpoolctl import threadpool_limits

from shardline.base import machine
from shardline.heads.ensemble import Ensemble
from shardline.heads.loss import Calibrated, Loss
from shardline.heads.warm_start import NO_FOLD, Candidate, WarmStart
from shardline.records.models import SolvedHead
from shardline.registry.features import Vectors, moments, principal_axes
from shardline.table.columnar import Rows
from shardline.tasks.answers import Targets

MOST_HELD_OUT = 20_000
"""The cap on held-out images. More would not improve the estimates."""

_CHUNK_ROWS = 4096
_MOST_BYTES_HELD = 512 << 20
"""Standardised features are cached up to this size. Larger ones are read again on each pass."""
_MOST_ITERATIONS = 500
_TOLERANCE = 1e-6
"""The solver stops at this relative decrease of the loss. Float32 sums resolve little less."""
_CURVATURE = 0.02
"""The approximate curvature of one image's loss near a good fit. It affects only solver speed."""
_STD_SAMPLE = 20_000
_AXES, _IMAGES_PER_AXIS = (64, 1024), 12
"""Bounds on the number of principal axes, so that preconditioning costs a fraction of a pass."""

_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRIED = 2
_FOLDS = 5
_CROSS_VALIDATED_UP_TO = 10_000
"""With more images, one held-out fold is enough, and the head can be trained without it."""
_MOST_FOR_CHOOSING = 100_000


class HeldOut(NamedTuple):
    """Logits for some rows of the features, from a model that was not fitted to those."""

    rows: Rows
    logits: Vectors


class Problem(NamedTuple):
    """The data that a head is fitted to, split into folds.

    `rows` selects rows of `vectors`, in random order. `labels` and `folds` have one entry for each
    of `rows`.
    """

    vectors: Vectors
    rows: Rows
    labels: Targets
    folds: Rows
    classes: int
    held_out: list[int]
    """The folds that are held out in turn. If there is only one, it is never trained on."""

    @property
    def judged(self) -> Rows:
        """The positions within `rows` of the held-out images, fold by fold."""
        places = (np.flatnonzero(self.folds == fold) for fold in self.held_out)
        return np.concatenate([np.empty(0, int), *places])

    def fingerprints(self) -> Rows:
        """Returns a hash for each of `rows`, which changes with its features, label or fold."""
        parts = self.vectors[self.rows, :16], self.labels, self.folds
        rows = np.column_stack(parts).astype(np.float32)
        digests = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
        return np.frombuffer(b"".join(digests), np.int64)


class Solution(NamedTuple):
    """A fitted head, and the number of solver iterations that it took."""

    head: Ensemble
    iterations: int


class Solver:
    """Minimises the summed loss plus |W|² / 2C, for W on standardised features. Thread-safe.

    Steps are preconditioned by the expected curvature along the features' principal axes, so it
    needs only a fraction of the iterations. It works in chunks, so memory stays bounded however
    many images there are.
    """

    def __init__(self, problem: Problem, loss: Loss) -> None:
        self._vectors, self._rows, self._labels, self._folds, self._classes, _ = problem
        self._loss = loss
        self._can_cache = 4 * len(self._rows) * self._vectors.shape[1] <= _MOST_BYTES_HELD
        self._cached_chunks: dict[int, Vectors] = {}

        sample = self._vectors[self._rows[:_STD_SAMPLE]]
        self._mean, self._std = moments(sample)
        count = int(np.clip(len(sample) // _IMAGES_PER_AXIS, *_AXES))
        self._variances, self._axes = principal_axes((sample - self._mean) / self._std, count)

    def fit(
        self,
        inverse_penalty: float,
        without_fold: int = NO_FOLD,
        most_rows: int = 0,
        start: Ensemble | None = None,
    ) -> Solution:
        """Fits a head to all rows except those of `without_fold`.

        With `most_rows`, only about that many rows are used. `start` gives the initial weights.
        """
        starts = range(0, min(len(self._rows), most_rows or len(self._rows)), _CHUNK_ROWS)
        count = max(1, int((self._folds[: starts[-1] + _CHUNK_ROWS] != without_fold).sum()))
        penalty = 1 / (inverse_penalty * count)
        scales = (_CURVATURE * self._variances[:, None] + penalty) ** -0.5

        def precondition(point: npt.NDArray[Any], power: int = 1) -> Vectors:
            """Maps the solver's coordinates to weights, or back with `power=-1`.

            The last row of the weights is the bias.
            """
            point, along = point.reshape(-1, self._classes).astype(np.float32), scales**power
            kernel = along[-1] * point[:-1]  # All other directions are scaled like the last axis.
            kernel += self._axes @ ((along - along[-1]) * (self._axes.T @ point[:-1]))
            return np.vstack([kernel, point[-1] * _CURVATURE ** (-power / 2)])

        def loss_and_gradient(point: npt.NDArray[Any]) -> tuple[float, Vectors]:
            weights = precondition(point)
            kernel, bias = weights[:-1], weights[-1]
            loss, gradient = 0.0, np.zeros(weights.shape)
            for first in starts:
                span, features = slice(first, first + _CHUNK_ROWS), self._standardised_chunk(first)
                losses, gradients = self._loss.with_gradients(
                    features @ kernel + bias, self._labels[span]
                )
                is_held_out = self._folds[span] == without_fold
                losses[is_held_out] = gradients[is_held_out] = 0
                loss += losses.sum(dtype=np.float64) / count
                gradient[:-1] += (gradients.T @ features).T / count
                gradient[-1] += gradients.sum(0) / count
            gradient[:-1] += penalty * kernel
            loss += penalty * float(np.square(kernel).sum(dtype=np.float64)) / 2
            return loss, precondition(gradient).ravel()

        weights = np.zeros((len(self._mean) + 1, self._classes), np.float32)
        if start:
            weights[:-1] = start.kernel * self._std[:, None]
            weights[-1] = start.bias + self._mean @ start.kernel
        found = optimize.minimize(
            loss_and_gradient,
            precondition(weights, -1).ravel().astype(np.float64),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MOST_ITERATIONS, "ftol": _TOLERANCE, "gtol": 0},
        )
        weights = precondition(found.x)
        kernel = weights[:-1] / self._std[:, None]
        return Solution(Ensemble(kernel, weights[-1] - self._mean @ kernel), int(found.nit))

    def _standardised_chunk(self, first: int) -> Vectors:
        if first in self._cached_chunks:
            return self._cached_chunks[first]
        rows = self._rows[first : first + _CHUNK_ROWS]
        features: Vectors = (self._vectors[rows] - self._mean) / self._std
        if self._can_cache:
            self._cached_chunks[first] = features
        return features


@dataclass(frozen=True)
class Solved:
    """A calibrated head that takes unstandardised features, and the results of its fit."""

    head: Ensemble
    summary: SolvedHead
    held_out: HeldOut
    warm_start: WarmStart


def problem_for(
    vectors: Vectors, rows: Rows, labels: Targets, fold_hashes: Rows, classes: int
) -> Problem:
    """Splits images into folds by their fold hash, and chooses the folds to hold out."""
    folds = fold_hashes % max(_FOLDS, len(rows) // MOST_HELD_OUT)
    present = np.unique(folds).tolist()
    held_out = present[:1] if len(rows) > _CROSS_VALIDATED_UP_TO else present
    return Problem(vectors, rows, labels, folds, classes, held_out if len(present) > 1 else [])


def solve(
    problem: Problem, loss: Loss, earlier: WarmStart | None = None, *, keeps_penalty: bool = False
) -> Solved:
    """Chooses the L2 penalty on the held-out folds, and then fits and calibrates the final head.

    The final head is fitted to all images, except that a single held-out fold stays out. The loss
    is convex, so an `earlier` head only gives a closer starting point. With `keeps_penalty`, only
    the earlier head's penalty is tried.
    """
    vectors, rows, labels, folds, classes, held_out = problem
    solver, judged = Solver(problem, loss), problem.judged
    fold_vectors = {fold: vectors[rows[folds == fold]] for fold in held_out}
    best = _INVERSE_PENALTIES.index(earlier.inverse_penalty) if earlier else _FIRST_TRIED
    starts = earlier.candidates["linear"].members if earlier else {}
    tried: dict[int, tuple[Calibrated, Candidate]] = {}

    def evaluate(members: dict[int, Ensemble]) -> tuple[Calibrated, Candidate]:
        logits = np.concatenate([members[fold].logits(fold_vectors[fold]) for fold in held_out])
        return loss.calibrate(logits, labels[judged]), Candidate(members, logits)

    def loss_at(index: int) -> float:
        near = tried[best][1].members if tried else starts

        def fit_without(fold: int) -> Ensemble:
            inverse_penalty = _INVERSE_PENALTIES[index]
            return solver.fit(inverse_penalty, fold, _MOST_FOR_CHOOSING, near.get(fold)).head

        if index not in tried:
            heads = machine.in_threads(fit_without, held_out, machine.cores())
            tried[index] = evaluate(dict(zip(held_out, heads, strict=True)))
        return tried[index][0].loss

    excluded_fold = held_out[0] if len(held_out) == 1 else NO_FOLD
    with threadpool_limits(1 if excluded_fold == NO_FOLD else None):  # One core per fold.
        if held_out:
            loss_at(best)
        # The held-out loss has a single minimum, so walk downhill.
        for step in (1, -1) if held_out and not keeps_penalty else ():
            while (
                0 <= best + step < len(_INVERSE_PENALTIES)
                and loss_at(best) > loss_at(best + step) + 1e-4
            ):
                best += step
        score, candidate = tried.get(
            best, (None, Candidate({}, np.empty((0, classes), np.float32)))
        )
        start = starts.get(excluded_fold) or next(iter(candidate.members.values()), None)
        head, iterations = solver.fit(_INVERSE_PENALTIES[best], excluded_fold, start=start)
    candidate.members[excluded_fold] = head
    if excluded_fold != NO_FOLD:
        score, candidate = evaluate(candidate.members)
    summary = SolvedHead(
        inverse_penalty=_INVERSE_PENALTIES[best],
        temperature=score.temperature if score else 1.0,
        iterations=iterations,
        converged=iterations < _MOST_ITERATIONS,
        held_out=len(judged),
        held_out_accuracy=score.accuracy if score else None,
    )
    logits, warm_start = (
        candidate.held_out,
        WarmStart(summary.inverse_penalty, {"linear": candidate}),
    )
    if score:
        head, logits = head.scaled(1 / score.temperature, score.offsets), score.applied(logits)
    return Solved(head, summary, HeldOut(rows[judged], logits), warm_start)

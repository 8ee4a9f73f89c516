"""A solved head: its penalty is chosen, and its probabilities calibrated, on held-out images."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from shardline.datasets.folds import lots
from shardline.records.models import SolvedHead
from shardline.registry.features import Vectors
from shardline.sources.columnar import Rows
from shardline.sources.examples import Examples
from shardline.training import losses
from shardline.training.held_out import MOST, HeldOut
from shardline.training.loop import Objective
from shardline.training.solver import Problem, Solution, Solver, Weights

_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRIED = 2
_FOLDS = 5
_CROSS_VALIDATED_UP_TO = 10_000
"""With more images one held-out part says enough, and the head can spare it."""
_MOST_FOR_CHOOSING = 100_000
_TEMPERATURES = (0.25, 8.0)


class Calibrated(NamedTuple):
    """How logits did on held-out images, once divided by the temperature that suits them best."""

    temperature: float
    loss: float
    accuracy: float


@dataclass(frozen=True)
class Head:
    """The kernel and the bias of one dense layer, for the backbone's features as they are."""

    kernel: Weights
    bias: Weights
    summary: SolvedHead
    held_out: HeldOut

    def logits(self, vectors: Vectors) -> Vectors:
        """As the layer would give them."""
        return np.asarray(vectors @ self.kernel + self.bias, np.float32)


def fold_count(images: int) -> int:
    """More than the usual five where one of them would be more than needs holding out."""
    return max(_FOLDS, images // MOST)


def folds_of(images: Examples) -> Rows:
    """The fold that each image is held out in."""
    return lots(images) % fold_count(len(images))


def solve(problem: Problem, objective: Objective, strategy: Any) -> Head:
    """Tries penalties on the held-out folds, and then fits all that it can spare."""
    (vectors, rows, labels, folds, classes), solver = problem, Solver(problem, objective, strategy)
    present = np.unique(folds).tolist()
    is_large = len(rows) > _CROSS_VALIDATED_UP_TO
    held_out = [] if len(present) < 2 else present[:1] if is_large else present
    places = {fold: np.flatnonzero(folds == fold) for fold in held_out}
    judged = np.concatenate([np.empty(0, int), *places.values()])
    tried: dict[int, tuple[Calibrated, dict[int, Solution]]] = {}

    def logits_of(fits: dict[int, Solution]) -> Vectors:
        logits = [
            vectors[rows[places[f]]] @ fit.weights[:-1] + fit.weights[-1] for f, fit in fits.items()
        ]
        return np.concatenate([np.empty((0, classes)), *logits], dtype=np.float32)

    def judge(fits: dict[int, Solution]) -> Calibrated:
        return calibrate(logits_of(fits), labels[judged], objective)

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
    spared = held_out[0] if is_large and held_out else -1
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
    weights = final.weights / temperature
    answers = HeldOut(rows[judged], logits_of(fits) / np.float32(temperature))
    return Head(weights[:-1], weights[-1], summary, answers)


def calibrate(logits: Vectors, labels: Rows, objective: Objective) -> Calibrated:
    """Temperature scaling, which changes no answer."""
    scores, truth = tf.constant(logits), tf.constant(labels, tf.int32)

    def loss(log_temperature: float) -> float:
        scaled = scores / math.exp(log_temperature)
        return float(tf.reduce_mean(objective.losses(scaled, truth, is_smoothed=False)))

    bounds = [math.log(limit) for limit in _TEMPERATURES]
    found = optimize.minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-2})
    accuracy = float(np.mean(losses.is_right(objective.task, scores, truth)))
    return Calibrated(math.exp(found.x), float(found.fun), accuracy)

"""A solved head: its penalty is chosen, and its probabilities calibrated, on held-out images."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from shardline.records.models import SolvedHead
from shardline.registry.features import Vectors
from shardline.sources.columnar import Rows
from shardline.sources.examples import Examples
from shardline.training.loop import Objective
from shardline.training.solver import Problem, Solution, Solver, Weights

_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_TRIED = 2
_FOLDS = 5
_CROSS_VALIDATED_UP_TO = 10_000
"""With more images one held-out part says enough, and the head can spare it."""
_MOST_HELD_OUT, _MOST_FOR_CHOOSING = 20_000, 100_000
_TEMPERATURES = (0.25, 8.0)


class Calibrated(NamedTuple):
    """How logits did on held-out images, once divided by the temperature that suits them best."""

    temperature: float
    loss: float
    accuracy: float
    thresholds: list[float] | None


@dataclass(frozen=True)
class Head:
    """The kernel and the bias of one dense layer, for the backbone's features as they are."""

    kernel: Weights
    bias: Weights
    summary: SolvedHead
    thresholds: list[float] | None
    """From the held-out images, for a task that has any."""

    def logits(self, vectors: Vectors) -> Vectors:
        """As the layer would give them."""
        return np.asarray(vectors @ self.kernel + self.bias, np.float32)


def fold_count(images: int) -> int:
    """More than the usual five where one of them would be more than needs holding out."""
    return max(_FOLDS, images // _MOST_HELD_OUT)


def folds_of(images: Examples) -> Rows:
    """A group stays in one fold, or the held-out score would flatter the weakest penalty."""
    pairs = zip(images.values("group"), images.values("id"), strict=True)
    folds = fold_count(len(images))
    return np.array([zlib.crc32((group or id).encode()) % folds for group, id in pairs])


def solve(problem: Problem, objective: Objective, strategy: Any) -> Head:
    """Tries penalties on the held-out folds, and then fits all that it can spare."""
    (vectors, rows, labels, folds, _), solver = problem, Solver(problem, objective, strategy)
    present = np.unique(folds).tolist()
    is_large = len(rows) > _CROSS_VALIDATED_UP_TO
    held_out = [] if len(present) < 2 else present[:1] if is_large else present
    places = {fold: np.flatnonzero(folds == fold) for fold in held_out}
    tried: dict[int, tuple[Calibrated, dict[int, Solution]]] = {}

    def judge(fits: dict[int, Solution]) -> Calibrated:
        logits = [
            vectors[rows[places[f]]] @ fit.weights[:-1] + fit.weights[-1] for f, fit in fits.items()
        ]
        truth = np.concatenate([labels[places[fold]] for fold in fits])
        return calibrate(np.concatenate(logits, dtype=np.float32), truth, objective)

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
    score = judge({spared: final}) if spared >= 0 else score
    temperature = score.temperature if score else 1.0
    summary = SolvedHead(
        inverse_penalty=_INVERSE_PENALTIES[best],
        temperature=temperature,
        iterations=final.iterations,
        converged=final.converged,
        held_out=sum(map(len, places.values())),
        held_out_accuracy=score.accuracy if score else None,
    )
    weights = final.weights / temperature
    return Head(weights[:-1], weights[-1], summary, score.thresholds if score else None)


def calibrate(logits: Vectors, labels: Rows, objective: Objective) -> Calibrated:
    """Temperature scaling, which changes no answer."""
    task, scores, truth = objective.task, tf.constant(logits), tf.constant(labels, tf.int32)

    def loss(log_temperature: float) -> float:
        scaled = scores / math.exp(log_temperature)
        return float(tf.reduce_mean(task.losses(scaled, truth, 0.0, objective.class_weights)))

    bounds = [math.log(limit) for limit in _TEMPERATURES]
    found = optimize.minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-2})
    accuracy = float(np.mean(task.is_right(scores, truth)))
    temperature = math.exp(found.x)
    thresholds = task.fitted_thresholds(logits / np.float32(temperature), labels)
    return Calibrated(temperature, float(found.fun), accuracy, thresholds)

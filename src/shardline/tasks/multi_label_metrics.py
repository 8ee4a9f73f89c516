"""The figures of a model that gives each image any number of labels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support

from shardline.records.evaluations import ClassScore, Confusion, Metrics
from shardline.sources.columnar import Coded
from shardline.tasks import calibration, statistics
from shardline.tasks.paired import NOTHING_COMPARED, Paired, Resampled
from shardline.tasks.task import Answer, Answers, Guessing, Probabilities, Targets, Task

Figures = npt.NDArray[np.float64]

_RESAMPLES = 200


class _Table(NamedTuple):
    """A row for each image and a column for each class. One that the model lacks has 0."""

    probabilities: Probabilities
    truth: Targets


def _table(task: Task, answers: Answers, ids: Iterable[str], classes: Sequence[str]) -> _Table:
    chosen = [answers.by_id[id] for id in ids]
    known = np.pad(np.array([answer.probabilities for answer in chosen]), [(0, 0), (0, 1)])
    columns = Coded(np.arange(len(classes)), list(classes)).numbered(answers.classes)
    return _Table(known[:, columns], _targets(task, [a.image.label for a in chosen], classes))


def _targets(task: Task, labels: list[str], classes: Sequence[str]) -> Targets:
    return task.targets(Coded(np.arange(len(labels)), labels), classes)


def average_precisions(table: _Table, weights: Figures) -> Figures:
    """A row per weighting of the images, and a column per class; NaN where a class has none."""
    columns = []
    for probabilities, truth in zip(table.probabilities.T, table.truth.T, strict=True):
        order = np.argsort(-probabilities, kind="stable")
        ends = np.flatnonzero(np.diff(probabilities[order], append=-1))  # Ties count together.
        ranked = weights[:, order]
        seen, found = (np.cumsum(w, 1)[:, ends] for w in (ranked, ranked * truth[order]))
        gains = np.diff(found, axis=1, prepend=0) * found / np.maximum(seen, 1e-12)
        columns.append(gains.sum(1) / np.where(found[:, -1], found[:, -1], np.nan))
    return np.stack(columns, 1)


def _with_resamples(table: _Table) -> Figures:
    """`average_precisions` of the images as they are, and then in a Bayesian bootstrap.

    Its weights are never 0, so no resample lacks a class. They are the same for every model.
    """
    weights = np.random.default_rng(0).exponential(size=(1 + _RESAMPLES, len(table.truth)))
    weights[0] = 1
    return average_precisions(table, weights)


def _mean_over_classes(figures: Figures) -> Figures:
    """Of those that some image has."""
    tested = figures[:, ~np.isnan(figures[0])]
    return np.asarray(tested.sum(1) / max(1, tested.shape[1]))


def compute(
    task: Task, answers: Answers, classes: Sequence[str], thresholds: Probabilities
) -> Metrics:
    """`thresholds` are for the model's own classes."""
    every: list[Answer] = list(answers.by_id.values())
    table, count = _table(task, answers, answers.by_id, classes), len(every)
    said = _targets(task, [answer.predicted for answer in every], classes)
    precision, recall, f1, support = precision_recall_fscore_support(
        table.truth, said, zero_division=0.0
    )
    figures = _with_resamples(table)
    means, correct = _mean_over_classes(figures), sum(answer.correct for answer in every)
    likelihoods = np.where(table.truth, table.probabilities, 1 - table.probabilities)
    bins = calibration.bins(table.probabilities, table.truth)
    limits = np.broadcast_to(thresholds, len(answers.classes)).tolist()
    threshold_of = dict(zip(answers.classes, limits, strict=True))
    return Metrics(
        count=count,
        accuracy=correct / count,
        accuracy_interval=statistics.proportion_interval(correct, count),
        mean_average_precision=float(means[0]),
        mean_average_precision_interval=statistics.normal_interval(
            float(means[0]), float(means[1:].std())
        ),
        top_k=1,
        top_k_accuracy=sum(answer.rank == 1 for answer in every) / count,
        macro_f1=float(f1.sum() / max(1, (table.truth | said).any(0).sum())),
        log_loss=calibration.log_loss(likelihoods),
        calibration_error=calibration.error(bins),
        reliability=bins,
        per_class={
            name: ClassScore(
                precision=float(precision[number]),
                recall=float(recall[number]),
                f1=float(f1[number]),
                count=int(support[number]),
                average_precision=float(figures[0, number]) if support[number] else None,
                threshold=threshold_of.get(name),
            )
            for number, name in enumerate(classes)
        },
        confusion=Confusion(labels=[], rows=[]),
    )


def guessing(task: Task, answers: Answers) -> Guessing:
    """By ranking the images at random, many times."""
    labels = [answer.image.label for answer in answers.by_id.values()]
    truth = _targets(task, labels, list(task.class_counts(dict.fromkeys(labels, 1))))
    dice, ranks = np.random.default_rng(0), np.arange(1, len(truth) + 1)[:, None]
    shuffled = (dice.permutation(truth) for _ in range(_RESAMPLES))
    by_class = [(t * t.cumsum(0) / ranks).sum(0) / truth.sum(0) for t in shuffled]
    scores = _mean_over_classes(np.array(by_class))
    mean, spread = float(scores.mean()), max(float(scores.std()), 1e-9)
    return Guessing(
        mean, lambda score: float(stats.norm.sf(score, mean, spread)), "guessing at random"
    )


def paired(task: Task, challenger: Answers, rival: Answers) -> Paired:
    """Both models are scored on the same resamples, so only their differences add to the spread."""
    shared = sorted(set(challenger.classes) & set(rival.classes))
    our_table, their_table = (_table(task, a, rival.by_id, shared) for a in (challenger, rival))
    if not our_table.truth.any():
        return NOTHING_COMPARED
    ours, theirs = _with_resamples(our_table), _with_resamples(their_table)

    def difference(images: int, our: Figures, their: Figures, *changed: int) -> Resampled:
        spread = float((our - their)[1:].std())
        return Resampled(images, float(their[0]), float(our[0]), spread, *changed)

    by_class = {
        name: difference(int(count), ours[:, number], theirs[:, number])
        for number, (name, count) in enumerate(zip(shared, our_table.truth.sum(0), strict=True))
        if count
    }
    changes = [challenger.by_id[id].correct - answer.correct for id, answer in rival.by_id.items()]
    means = _mean_over_classes(ours), _mean_over_classes(theirs)
    return Paired(
        difference(len(changes), *means, changes.count(1), changes.count(-1)), by_class, {}
    )

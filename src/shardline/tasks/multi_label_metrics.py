"""The figures of a model that gives each image any number of labels."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import special

from shardline.records.evaluations import ClassScore, Confusion, Metrics, Score
from shardline.sources.columnar import Coded, Rows
from shardline.tasks import calibration, groups, single_label_metrics, statistics
from shardline.tasks.paired import NOTHING_COMPARED, Paired, Resampled
from shardline.tasks.task import Answer, Answers, Guessing, Marks, Probabilities, Targets, Task

Figures = npt.NDArray[np.float64]

_RESAMPLES = 200


class _Table(NamedTuple):
    """A row for each image and a column for each class. One that the model lacks has 0."""

    probabilities: Probabilities
    truth: Targets
    groups: Rows


def _table(task: Task, answers: Answers, ids: Iterable[str], classes: Sequence[str]) -> _Table:
    chosen = [answers.by_id[id] for id in ids]
    known = np.pad(np.array([answer.probabilities for answer in chosen]), [(0, 0), (0, 1)])
    columns = Coded(np.arange(len(classes)), list(classes)).numbered(answers.classes)
    truth = _targets(task, [answer.image.label for answer in chosen], classes)
    return _Table(known[:, columns], truth, groups.numbered(chosen))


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

    Its weights are never 0, so no resample lacks a class. They are the same for every model, and
    for all images of a group.
    """
    weights = np.random.default_rng(0).exponential(size=(1 + _RESAMPLES, len(table.truth)))
    weights[0] = 1
    return average_precisions(table, weights[:, table.groups])


def _mean_over_classes(figures: Figures) -> Figures:
    """Of those that some image has."""
    tested = figures[:, ~np.isnan(figures[0])]
    return np.asarray(tested.sum(1) / max(1, tested.shape[1]))


def mean_average_precision(probabilities: Probabilities, marks: Marks) -> float:
    """Over the classes that some image has."""
    table = _Table(probabilities, marks.astype(np.int8), np.arange(len(marks)))
    return float(_mean_over_classes(average_precisions(table, np.ones((1, len(marks)))))[0])


def score(task: Task, answers: Answers) -> Score:
    """Over the classes that these images have."""
    table = _table(task, answers, answers.by_id, _classes_of(task, answers) or answers.classes)
    return _score(answers, _with_resamples(table))


def _classes_of(task: Task, answers: Answers) -> list[str]:
    return list(task.class_counts({a.image.label: 1 for a in answers.by_id.values()}))


def _score(answers: Answers, figures: Figures) -> Score:
    means = _mean_over_classes(figures)
    whole_answers = single_label_metrics.score(list(answers.by_id.values()))
    interval = statistics.normal_interval(float(means[0]), float(means[1:].std()))
    return whole_answers.replace(
        mean_average_precision=float(means[0]),
        mean_average_precision_interval=[0.0, 1.0] if whole_answers.units == 1 else interval,
    )


def compute(
    task: Task, answers: Answers, classes: Sequence[str], thresholds: Probabilities
) -> Metrics:
    """`thresholds` are for the model's own classes."""
    every: list[Answer] = list(answers.by_id.values())
    table, count = _table(task, answers, answers.by_id, classes), len(every)
    said = _targets(task, [answer.predicted for answer in every], classes)
    right, support = (table.truth & said).sum(0), table.truth.sum(0)
    precision, recall, f1 = statistics.precision_recall_f1(right, said.sum(0), support)
    figures = _with_resamples(table)
    likelihoods = np.where(table.truth, table.probabilities, 1 - table.probabilities)
    bins = calibration.bins(table.probabilities, table.truth)
    limits = np.broadcast_to(thresholds, len(answers.classes)).tolist()
    threshold_of = dict(zip(answers.classes, limits, strict=True))
    return Metrics(
        **dict(_score(answers, figures)),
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
    truth = _targets(task, labels, _classes_of(task, answers))
    dice, ranks = np.random.default_rng(0), np.arange(1, len(truth) + 1)[:, None]
    shuffled = (dice.permutation(truth) for _ in range(_RESAMPLES))
    by_class = [(t * t.cumsum(0) / ranks).sum(0) / truth.sum(0) for t in shuffled]
    scores = _mean_over_classes(np.array(by_class))
    mean, spread = float(scores.mean()), max(float(scores.std()), 1e-9)
    numbers = groups.numbered(answers.by_id.values())
    worth = min((groups.effective_count(column, numbers) for column in truth.T), default=len(truth))
    spread *= math.sqrt(len(truth) / worth)
    return Guessing(
        mean, lambda score: float(special.ndtr((mean - score) / spread)), "guessing at random"
    )


def paired(task: Task, challenger: Answers, rival: Answers) -> Paired:
    """Both models are scored on the same resamples, so only their differences add to the spread."""
    shared = sorted(set(challenger.classes) & set(rival.classes))
    our_table, their_table = (_table(task, a, rival.by_id, shared) for a in (challenger, rival))
    if not our_table.truth.any():
        return NOTHING_COMPARED
    ours, theirs = _with_resamples(our_table), _with_resamples(their_table)

    def difference(members: Rows, our: Figures, their: Figures, *changed: int) -> Resampled:
        spread, distinct = float((our - their)[1:].std()), len(np.unique(members))
        return Resampled(len(members), float(their[0]), float(our[0]), spread, distinct, *changed)

    by_class = {
        name: difference(our_table.groups[has_it > 0], ours[:, number], theirs[:, number])
        for number, (name, has_it) in enumerate(zip(shared, our_table.truth.T, strict=True))
        if has_it.any()
    }
    changes = [challenger.by_id[id].correct - answer.correct for id, answer in rival.by_id.items()]
    means = _mean_over_classes(ours), _mean_over_classes(theirs)
    return Paired(
        difference(our_table.groups, *means, changes.count(1), changes.count(-1)), by_class, {}
    )

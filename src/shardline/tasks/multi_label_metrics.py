"""Computes the metrics of a multi-label model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import special

from shardline.records.evaluations import ClassScore, Confusion, Metrics, Score
from shardline.table.columnar import Coded, Rows
from shardline.tasks import single_label_metrics, statistics
from shardline.tasks.answers import Answer, Answers, MultiHot, Probabilities, Targets
from shardline.tasks.paired import NOTHING_COMPARED, Paired, Resampled
from shardline.tasks.task import Guessing, Task

Figures = npt.NDArray[np.float64]

_RESAMPLES = 200


class _Table(NamedTuple):
    """Probabilities and true labels as images × classes, and each image's group number.

    A class that the model does not know has probability 0.
    """

    probabilities: Probabilities
    truth: Targets
    groups: Rows


def _table(task: Task, answers: Answers, ids: Iterable[str], classes: Sequence[str]) -> _Table:
    chosen = [answers.by_id[id] for id in ids]
    known = np.pad(np.array([answer.probabilities for answer in chosen]), [(0, 0), (0, 1)])
    columns = Coded(np.arange(len(classes)), list(classes)).numbered(answers.classes)
    truth = _targets(task, [answer.image.label for answer in chosen], classes)
    return _Table(known[:, columns], truth, statistics.group_numbers(chosen))


def _targets(task: Task, labels: list[str], classes: Sequence[str]) -> Targets:
    return task.targets(Coded(np.arange(len(labels)), labels), classes)


def average_precisions(table: _Table, weights: Figures) -> Figures:
    """Returns the weighted average precisions, as weightings × classes.

    `weights` is weightings × images. A class with no positive image gets NaN.
    """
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
    """Returns `average_precisions` unweighted in row 0, and then for Bayesian bootstrap resamples.

    The bootstrap's weights are never 0, so no resample lacks a class. They are the same for every
    model, and for all images of a group.
    """
    weights = np.random.default_rng(0).exponential(size=(1 + _RESAMPLES, len(table.truth)))
    weights[0] = 1
    return average_precisions(table, weights[:, table.groups])


def _mean_over_classes(figures: Figures) -> Figures:
    """Returns each row's mean over the classes that have a positive image."""
    tested = figures[:, ~np.isnan(figures[0])]
    return np.asarray(tested.sum(1) / max(1, tested.shape[1]))


def mean_average_precision(probabilities: Probabilities, multi_hot: MultiHot) -> float:
    """Returns the mean average precision over the classes that have a positive image."""
    table = _Table(probabilities, multi_hot.astype(np.int8), np.arange(len(multi_hot)))
    return float(_mean_over_classes(average_precisions(table, np.ones((1, len(multi_hot)))))[0])


def score(task: Task, answers: Answers) -> Score:
    """Returns the mean average precision over these images' classes, and exact-match accuracy."""
    table = _table(task, answers, answers.by_id, _classes_of(task, answers) or answers.classes)
    return _score(answers, table, _with_resamples(table))


def _classes_of(task: Task, answers: Answers) -> list[str]:
    return list(task.class_counts({a.image.label: 1 for a in answers.by_id.values()}))


def _effective_counts(table: _Table, figures: Figures) -> list[float]:
    """Returns the effective sample size of each class's average precision.

    That is the number of images on which a plain proportion would be as certain. It is the number
    of groups that have the class, or less if the bootstrap's variance says so. The bootstrap alone
    is overconfident on a few images, and shows no variance for a perfect ranking.
    """
    worths = []
    for has_it, (score, *resampled) in zip(table.truth.T > 0, figures.T, strict=True):
        worth = float(len(np.unique(table.groups[has_it])))
        if worth and (variance := np.var(resampled)) > 1e-12:
            worth = min(worth, max(1, score * (1 - score) / variance))
        worths.append(worth)
    return worths


def _score(answers: Answers, table: _Table, figures: Figures) -> Score:
    means, worths = _mean_over_classes(figures), np.array(_effective_counts(table, figures))
    mean, interval = float(means[0]), [0.0, 1.0]
    if worths.any():
        scores, worths = figures[0, worths > 0], worths[worths > 0]
        low, high = statistics.mean_interval(scores.tolist(), worths.tolist())
        # On few images, average precision is biased upwards by about one image's share. Averaging
        # over the classes does not remove that bias.
        upward_bias = float(np.mean((1 - scores) / (1 + worths)))
        together = statistics.normal_interval(mean, float(means[1:].std()))
        interval = [max(0.0, min(low, together[0]) - upward_bias), max(high, together[1])]
    return single_label_metrics.score(list(answers.by_id.values())).replace(
        mean_average_precision=mean, mean_average_precision_interval=interval
    )


def compute(
    task: Task, answers: Answers, classes: Sequence[str], thresholds: Probabilities
) -> Metrics:
    """Computes all metrics of these answers, over `classes`.

    `thresholds` are in the order of the model's own classes, `answers.classes`.
    """
    every: list[Answer] = list(answers.by_id.values())
    table, count = _table(task, answers, answers.by_id, classes), len(every)
    said = _targets(task, [answer.predicted for answer in every], classes)
    right, support = (table.truth & said).sum(0), table.truth.sum(0)
    precision, recall, f1 = statistics.precision_recall_f1(right, said.sum(0), support)
    figures = _with_resamples(table)
    scores, worths = np.nan_to_num(figures[0]), _effective_counts(table, figures)
    likelihoods = np.where(table.truth, table.probabilities, 1 - table.probabilities)
    bins = statistics.confidence_bins(table.probabilities, table.truth)
    limits = np.broadcast_to(thresholds, len(answers.classes)).tolist()
    threshold_of = dict(zip(answers.classes, limits, strict=True))
    return Metrics(
        **dict(_score(answers, table, figures)),
        guessing=guessing(task, answers).score,
        top_k=1,
        top_k_accuracy=sum(answer.rank == 1 for answer in every) / count,
        macro_f1=float(f1.sum() / max(1, (table.truth | said).any(0).sum())),
        log_loss=statistics.log_loss(likelihoods),
        calibration_error=statistics.calibration_error(bins),
        reliability=bins,
        per_class={
            name: ClassScore(
                precision=float(precision[number]),
                recall=float(recall[number]),
                f1=float(f1[number]),
                count=int(support[number]),
                worth=(worth := worths[number]),
                interval=statistics.proportion_interval(scores[number] * worth, worth),
                average_precision=float(figures[0, number]) if support[number] else None,
                threshold=threshold_of.get(name),
            )
            for number, name in enumerate(classes)
        },
        confusion=Confusion(labels=[], rows=[]),
    )


def guessing(task: Task, answers: Answers) -> Guessing:
    """Estimates the mean average precision of guessing, from many random rankings of the images."""
    labels = [answer.image.label for answer in answers.by_id.values()]
    truth = _targets(task, labels, _classes_of(task, answers))
    rng, ranks = np.random.default_rng(0), np.arange(1, len(truth) + 1)[:, None]
    shuffled = (rng.permutation(truth) for _ in range(_RESAMPLES))
    by_class = [(t * t.cumsum(0) / ranks).sum(0) / truth.sum(0) for t in shuffled]
    scores = _mean_over_classes(np.array(by_class))
    mean, std = float(scores.mean()), max(float(scores.std()), 1e-9)
    numbers = statistics.group_numbers(answers.by_id.values())
    worth = min(
        (statistics.effective_count(column, numbers) for column in truth.T), default=len(truth)
    )
    widening = math.sqrt(len(truth) / worth)

    def chance_of(score: float) -> float:
        """Returns the p-value of a score, by the normal curve or the shuffles, whichever is larger.

        On a few images, the scores have a longer tail than a normal curve.
        """
        lead = (score - mean) / widening
        return max(float(special.ndtr(-lead / std)), float(np.mean(scores - mean >= lead)))

    return Guessing(mean, chance_of)


def paired(task: Task, challenger: Answers, champion: Answers) -> Paired:
    """Compares two models' average precisions by a paired bootstrap.

    Both are scored on the same resamples, so only their differences add to the variance.
    """
    shared = sorted(set(challenger.classes) & set(champion.classes))
    our_table, their_table = (
        _table(task, a, champion.by_id, shared) for a in (challenger, champion)
    )
    if not our_table.truth.any():
        return NOTHING_COMPARED
    ours, theirs = _with_resamples(our_table), _with_resamples(their_table)

    def difference(images: int, worth: float, our: Figures, their: Figures) -> Resampled:
        std = float((our - their)[1:].std())
        return Resampled(images, float(their[0]), float(our[0]), std, worth)

    by_class = {}
    for number, (name, has_it) in enumerate(zip(shared, our_table.truth.T > 0, strict=True)):
        if has_it.any():
            counts = int(has_it.sum()), len(np.unique(our_table.groups[has_it]))
            by_class[name] = difference(*counts, ours[:, number], theirs[:, number])
    worth = len(by_class) / math.hypot(*(1 / part.groups for part in by_class.values()))
    means = _mean_over_classes(ours), _mean_over_classes(theirs)
    overall = difference(len(champion.by_id), min(worth, len(np.unique(our_table.groups))), *means)
    changes = [
        challenger.by_id[id].correct - answer.correct for id, answer in champion.by_id.items()
    ]
    return Paired(replace(overall, gained=changes.count(1), lost=changes.count(-1)), by_class)

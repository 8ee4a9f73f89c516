"""Computes the metrics of a single-label model."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardline.records.evaluations import ClassScore, Confusion, Metrics, Score
from shardline.tasks import statistics
from shardline.tasks.answers import Answer, Answers
from shardline.tasks.paired import Paired, tally
from shardline.tasks.task import Guessing

MATRIX_CLASSES = 30
"""The most classes in a confusion matrix.

More are unreadable, and from about 200 they overflow Vertex AI's metadata.
"""


def score(answers: Sequence[Answer]) -> Score:
    """Returns the accuracy, the share of answers that are wholly right, with its 95% interval."""
    is_right, numbers = [answer.correct for answer in answers], statistics.group_numbers(answers)
    accuracy, worth = sum(is_right) / len(answers), statistics.effective_count(is_right, numbers)
    return Score(
        count=len(answers),
        groups=statistics.group_count(numbers),
        accuracy=accuracy,
        accuracy_interval=statistics.proportion_interval(accuracy * worth, worth),
    )


def compute(answers: Sequence[Answer], classes: Sequence[str]) -> Metrics:
    """Computes all metrics of these answers. `classes` covers the test images' and the model's."""
    numbers = {name: number for number, name in enumerate(classes)}
    truth = [numbers[answer.image.label] for answer in answers]
    predicted = [numbers[answer.predicted] for answer in answers]
    hits = [true for true, said in zip(truth, predicted, strict=True) if true == said]
    right, said, support = (
        np.bincount(n, minlength=len(classes)) for n in (hits, predicted, truth)
    )
    precision, recall, f1 = statistics.precision_recall_f1(right, said, support)
    top_k = max(1, min(5, len(classes) - 2))
    likelihoods = np.array([answer.true_probability for answer in answers])
    bins = statistics.confidence_bins([a.confidence for a in answers], [a.correct for a in answers])
    recalls = _recalls(answers)
    worth_of = {name: recall.worth for name, recall in recalls.items()}
    return Metrics(
        **dict(score(answers)),
        mean_recall=float(recall[support > 0].mean()),
        mean_recall_interval=_mean_recall_interval(answers, recalls),
        guessing=int(support.max()) / len(answers),
        top_k=top_k,
        top_k_accuracy=sum(0 < answer.rank <= top_k for answer in answers) / len(answers),
        macro_f1=float(np.mean(f1[sorted({*truth, *predicted})])),
        log_loss=statistics.log_loss(likelihoods),
        calibration_error=statistics.calibration_error(bins),
        reliability=bins,
        per_class={
            name: ClassScore(
                precision=float(precision[number]),
                recall=float(recall[number]),
                f1=float(f1[number]),
                count=int(support[number]),
                worth=(worth := worth_of.get(name, 0)),
                interval=statistics.proportion_interval(recall[number] * worth, worth),
            )
            for name, number in numbers.items()
        },
        confusion=confusion(answers, classes),
    )


class _Recall(NamedTuple):
    share: float
    worth: float
    """The effective sample size: the number of independent images that would be as informative."""


def _recalls(answers: Sequence[Answer]) -> dict[str, _Recall]:
    """Returns the recall of each class that has images."""
    is_right, numbers = np.array([a.correct for a in answers]), statistics.group_numbers(answers)
    return {
        name: _Recall(
            float(is_right[at].mean()), statistics.effective_count(is_right[at], numbers[at])
        )
        for name, at in _places_by_class(answers).items()
    }


def _places_by_class(answers: Sequence[Answer]) -> dict[str, list[int]]:
    places = collections.defaultdict(list)
    for at, answer in enumerate(answers):
        places[answer.image.label].append(at)
    return places


def _mean_recall_interval(answers: Sequence[Answer], recalls: dict[str, _Recall]) -> list[float]:
    """Returns the 95% interval of the mean recall.

    A group with images of several classes correlates their recalls, which widens the interval.
    """
    counts = collections.Counter(answer.image.label for answer in answers)
    deviations = [
        (a.correct - recalls[a.image.label].share) / counts[a.image.label] for a in answers
    ]
    numbers = statistics.group_numbers(answers)
    worth_each = statistics.effective_count(deviations, numbers) / len(answers)
    worths = [min(recall.worth, counts[name] * worth_each) for name, recall in recalls.items()]
    return statistics.mean_interval([recall.share for recall in recalls.values()], worths)


def guessing(answers: Answers) -> Guessing:
    """Returns the mean recall of guessing, and a test of whether a score beats it.

    Whatever a model answers without seeing the images, its expected mean recall is 1 / classes.
    """
    every = list(answers.by_id.values())
    recalls, said = _recalls(every), collections.Counter(answer.predicted for answer in every)
    classes = max(2, len(recalls))
    blind = 1 / classes
    evenly = sum(blind * (1 - blind) / recall.worth for recall in recalls.values())
    shares = {name: said[name] / len(every) for name in recalls}
    as_this_model = sum(q * (1 - q) / recalls[name].worth for name, q in shares.items())
    # The effective sample size: a plain proportion of this many images would vary as much.
    worth = max(1, round(blind * (1 - blind) * len(recalls) ** 2 / max(evenly, as_this_model)))

    def chance_of(mean_recall: float) -> float:
        wrong = worth - round(mean_recall * worth)
        return float(statistics.binomial_at_most(wrong, worth, 1 - blind))

    return Guessing(blind, chance_of)


def classes_not_found(metrics: Metrics, significance: float) -> list[str]:
    """Returns the classes whose recall is significantly below that of guessing.

    Each class gets an exact binomial test, with Holm's correction for the number of classes.
    """
    rows = metrics.per_class
    tested = {name: row for name, row in rows.items() if row.count}
    p_values = []
    for row in tested.values():
        worth = round(row.worth)
        right = round(row.score * worth)
        p_values.append(float(statistics.binomial_at_most(right, worth, 1 / len(rows))))
    adjusted = statistics.holm(p_values)
    return [name for name, p in zip(tested, adjusted, strict=True) if p < significance]


def paired(challenger: Answers, champion: Answers) -> Paired:
    """Compares two models by counting the images that only one of them gets right."""
    theirs = list(champion.by_id.values())
    is_right = np.array([challenger.by_id[id].correct for id in champion.by_id])
    was_right = np.array([answer.correct for answer in theirs])
    numbers = statistics.group_numbers(theirs)
    by_class = {
        name: tally(is_right[at], was_right[at], numbers[at])
        for name, at in _places_by_class(theirs).items()
    }
    return Paired(tally(is_right, was_right, numbers), by_class)


def confusion(answers: Sequence[Answer], classes: Sequence[str]) -> Confusion:
    """Returns the confusion matrix, whose rows are the true classes.

    With more than `MATRIX_CLASSES` classes, the least confused share the last row and column.
    """
    labels = list(classes)
    if len(labels) > MATRIX_CLASSES:
        wrong = [answer for answer in answers if not answer.correct]
        errors = collections.Counter(name for a in wrong for name in (a.image.label, a.predicted))
        labels = sorted(sorted(labels, key=lambda name: -errors[name])[: MATRIX_CLASSES - 1])
    numbers = {name: number for number, name in enumerate(labels)}
    if others := len(classes) - len(labels):
        labels.append(f"({others:,} other classes)")
    rows = [[0] * len(labels) for _ in labels]
    for answer in answers:
        rows[numbers.get(answer.image.label, -1)][numbers.get(answer.predicted, -1)] += 1
    return Confusion(labels=labels, rows=rows)

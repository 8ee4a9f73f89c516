"""The figures of a model that gives each image one label."""

import collections
from collections.abc import Sequence

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from shardline.records.evaluations import ClassScore, ConfidenceBin, Confusion, Metrics
from shardline.tasks import statistics
from shardline.tasks.task import Answer

MATRIX_CLASSES = 30
"""More are unreadable, and from about 200 they overflow Vertex AI's metadata."""


def compute(answers: Sequence[Answer], classes: Sequence[str]) -> Metrics:
    """`classes` are those of the test images and of the model together."""
    numbers = {name: number for number, name in enumerate(classes)}
    truth = [numbers[answer.image.label] for answer in answers]
    predicted = [numbers[answer.predicted] for answer in answers]
    precision, recall, f1, support = precision_recall_fscore_support(
        truth, predicted, labels=range(len(classes)), zero_division=0.0
    )
    correct, count = sum(answer.correct for answer in answers), len(answers)
    top_k = max(1, min(5, len(classes) - 2))
    likelihoods = np.array([answer.true_probability for answer in answers])
    bins = reliability(answers)
    return Metrics(
        count=count,
        accuracy=correct / count,
        accuracy_interval=statistics.proportion_interval(correct, count),
        top_k=top_k,
        top_k_accuracy=sum(0 < answer.rank <= top_k for answer in answers) / count,
        macro_f1=float(np.mean(f1[sorted({*truth, *predicted})])),
        log_loss=float(-np.log(np.maximum(likelihoods, np.finfo(np.float32).eps)).mean()),
        calibration_error=sum(b.count * abs(b.accuracy - b.confidence) for b in bins) / count,
        reliability=bins,
        per_class={
            name: ClassScore(
                precision=float(precision[number]),
                recall=float(recall[number]),
                f1=float(f1[number]),
                count=int(support[number]),
            )
            for name, number in numbers.items()
        },
        confusion=confusion(answers, classes),
    )


def reliability(answers: Sequence[Answer]) -> list[ConfidenceBin]:
    """Accuracy against confidence, in ten bins of equal width. Empty ones are left out."""
    bins = collections.defaultdict(list)
    for answer in answers:
        bins[min(9, int(10 * answer.confidence))].append(answer)
    return [
        ConfidenceBin(
            confidence=sum(answer.confidence for answer in members) / len(members),
            accuracy=sum(answer.correct for answer in members) / len(members),
            count=len(members),
        )
        for _, members in sorted(bins.items())
    ]


def confusion(answers: Sequence[Answer], classes: Sequence[str]) -> Confusion:
    """Rows are true classes. Past a limit, the least confused share a last row and column."""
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

"""The figures of a model that gives each image one label."""

import collections
from collections.abc import Sequence

import numpy as np
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support

from shardline.records.evaluations import ClassScore, Confusion, Metrics
from shardline.tasks import calibration, statistics
from shardline.tasks.paired import Paired, Tally
from shardline.tasks.task import Answer, Answers, Guessing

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
    bins = calibration.bins([a.confidence for a in answers], [a.correct for a in answers])
    return Metrics(
        count=count,
        accuracy=correct / count,
        accuracy_interval=statistics.proportion_interval(correct, count),
        top_k=top_k,
        top_k_accuracy=sum(0 < answer.rank <= top_k for answer in answers) / count,
        macro_f1=float(np.mean(f1[sorted({*truth, *predicted})])),
        log_loss=calibration.log_loss(likelihoods),
        calibration_error=calibration.error(bins),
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


def guessing(answers: Answers) -> Guessing:
    """The commonest class of the test images is the best that a blind model can answer."""
    labels = collections.Counter(answer.image.label for answer in answers.by_id.values())
    (name, most), count = labels.most_common(1)[0], labels.total()

    def chance_of(accuracy: float) -> float:
        return float(stats.binom.sf(round(accuracy * count) - 1, count, most / count))

    return Guessing(most / count, chance_of, f"always guessing {name!r}")


def paired(challenger: Answers, subset: int, rival: Answers) -> Paired:
    """By the images that only one of the two gets right."""
    overall = Tally()
    by_class: dict[str, Tally] = collections.defaultdict(Tally)
    unrestricted: dict[str, Tally] = collections.defaultdict(Tally)
    for id, theirs in rival.by_id.items():
        label, ours = theirs.image.label, challenger.by_id[id]
        right, rival_right = ours.among[subset] == label, theirs.among[0] == label
        overall.add(right, rival_right)
        by_class[label].add(right, rival_right)
        unrestricted[label].add(ours.correct, rival_right)
    return Paired(overall, by_class, unrestricted)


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

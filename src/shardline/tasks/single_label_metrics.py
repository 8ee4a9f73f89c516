"""The figures of a model that gives each image one label."""

import collections
from collections.abc import Sequence

import numpy as np

from shardline.records.evaluations import ClassScore, Confusion, Metrics, Score
from shardline.tasks import calibration, groups, statistics
from shardline.tasks.paired import Paired, tally
from shardline.tasks.task import Answer, Answers, Guessing

MATRIX_CLASSES = 30
"""More are unreadable, and from about 200 they overflow Vertex AI's metadata."""


def score(answers: Sequence[Answer]) -> Score:
    """The share of answers that are wholly right."""
    is_right, numbers = [answer.correct for answer in answers], groups.numbered(answers)
    accuracy, worth = sum(is_right) / len(answers), groups.effective_count(is_right, numbers)
    return Score(
        count=len(answers),
        groups=groups.count(numbers),
        accuracy=accuracy,
        accuracy_interval=statistics.proportion_interval(accuracy * worth, worth),
    )


def compute(answers: Sequence[Answer], classes: Sequence[str]) -> Metrics:
    """`classes` are those of the test images and of the model together."""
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
    bins = calibration.bins([a.confidence for a in answers], [a.correct for a in answers])
    return Metrics(
        **dict(score(answers)),
        top_k=top_k,
        top_k_accuracy=sum(0 < answer.rank <= top_k for answer in answers) / len(answers),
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

    is_it = [answer.image.label == name for answer in answers.by_id.values()]
    worth = round(groups.effective_count(is_it, groups.numbered(answers.by_id.values())))

    def chance_of(accuracy: float) -> float:
        wrong = worth - round(accuracy * worth)
        return float(statistics.binomial_at_most(wrong, worth, 1 - most / count))

    return Guessing(most / count, chance_of, f"always guessing {name!r}")


def paired(challenger: Answers, subset: int, rival: Answers) -> Paired:
    """By the images that only one of the two gets right."""
    theirs, ours = list(rival.by_id.values()), [challenger.by_id[id] for id in rival.by_id]
    is_right = np.array([answer.among[subset] == answer.image.label for answer in ours])
    was_right = np.array([answer.among[0] == answer.image.label for answer in theirs])
    is_right_freely, numbers = np.array([a.correct for a in ours]), groups.numbered(theirs)
    of_class = collections.defaultdict(list)
    for at, answer in enumerate(theirs):
        of_class[answer.image.label].append(at)
    by_class, unrestricted = (
        {name: tally(right[at], was_right[at], numbers[at]) for name, at in of_class.items()}
        for right in (is_right, is_right_freely)
    )
    return Paired(tally(is_right, was_right, numbers), by_class, unrestricted)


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

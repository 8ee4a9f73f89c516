"""Any number of labels for each image."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import override

from shardline.records.answers import Prediction
from shardline.records.datasets import TaskName
from shardline.records.evaluations import Metrics, Score
from shardline.table.columnar import Coded
from shardline.table.examples import Example
from shardline.tasks.task import (
    Answer,
    Answers,
    Guessing,
    Marks,
    Probabilities,
    Targets,
    Task,
    likeliest,
    log_of,
)

if TYPE_CHECKING:
    from shardline.tasks.paired import Paired

_EVEN = 0.5
_FEWEST_TO_FIT = 5
"""Of held-out images with a class, and without it. With fewer, its threshold stays at a half."""


class MultiLabel(Task):
    """A sigmoid and a threshold for each class, judged by mean average precision.

    A label is the JSON list of its classes, in order. A target has a 0 or a 1 for each class.
    """

    name: TaskName = "multi_label"
    score_name, class_score_name = "mean average precision", "average precision"
    headline_name = score_name
    has_thresholds = True

    def __init__(self, thresholds: Sequence[float] | None = None) -> None:
        self.thresholds = np.array(_EVEN if thresholds is None else thresholds, np.float32)

    @override
    def label_of(self, names: Sequence[str]) -> str:
        return json.dumps(sorted(set(names)), ensure_ascii=False)

    @override
    def names(self, label: str) -> list[str]:
        return list(json.loads(label or "[]"))

    @override
    def target_shape(self, classes: int) -> tuple[int, ...]:
        return (classes,)

    @override
    def targets(self, labels: Coded, classes: Sequence[str]) -> Targets:
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.zeros((len(labels.values), len(classes)), np.int8)
        for code in np.unique(labels.codes):
            table[code, [numbers[n] for n in self.names(labels.values[code]) if n in numbers]] = 1
        return table[labels.codes]

    @override
    def balancing_weights(self, counts: Sequence[int], images: int) -> tuple[float, ...]:
        """Of the images that have a class, against those that lack it."""
        return tuple(max(1, images - count) / max(1, count) for count in counts)

    @override
    def fitted_thresholds(self, logits: Probabilities, labels: Targets) -> list[float]:
        return [
            _with_best_f1(column, truth) for column, truth in zip(logits.T, labels.T, strict=True)
        ]

    @override
    def marks(self, targets: Targets, classes: int) -> Marks:
        return targets > 0

    @override
    def probabilities(self, logits: Probabilities) -> Probabilities:
        return np.asarray((1 + np.tanh(logits / 2)) / 2)

    @override
    def decided(self, probabilities: Probabilities) -> Marks:
        return probabilities >= self.thresholds

    @override
    def chance(self, probabilities: Probabilities, marks: Marks) -> Probabilities:
        """It takes the classes to be independent."""
        return np.asarray(np.where(marks, probabilities, 1 - probabilities).prod(-1))

    @override
    def surprise(self, probabilities: Probabilities, marks: Marks) -> float:
        return -float(log_of(np.where(marks, probabilities, 1 - probabilities)).sum())

    def _applying(self, probabilities: Probabilities, classes: Sequence[str]) -> list[str]:
        numbers = np.flatnonzero(self.decided(probabilities))
        return [classes[n] for n in numbers[np.argsort(-probabilities[numbers], kind="stable")]]

    @override
    def prediction(
        self, source: str, probabilities: Probabilities, classes: Sequence[str], top: int
    ) -> Prediction:
        labels = self._applying(probabilities, classes)
        ranked = likeliest(probabilities, classes, len(classes))
        shown = [guess for at, guess in enumerate(ranked) if at < top or guess.label in labels]
        return Prediction(source=source, **dict(ranked[0]), labels=labels, top=shown)

    @override
    def answers(
        self, scored: Iterable[tuple[Example, Probabilities]], classes: Sequence[str]
    ) -> dict[str, Answer]:
        answers, names = {}, np.array(classes, object)

        def chance(probabilities: Probabilities, labels: list[str]) -> float:
            return float(self.chance(probabilities, np.isin(names, labels)))

        for image, probabilities in scored:
            said, truth = self._applying(probabilities, classes), self.names(image.label)
            is_true = np.isin(names[np.argsort(-probabilities, kind="stable")], truth)
            answers[image.id] = Answer(
                image,
                self.label_of(said),
                set(said) == set(truth),
                chance(probabilities, said),
                chance(probabilities, truth),
                1 + int(is_true.argmax()) if is_true.any() else 0,
                probabilities=probabilities,
            )
        return answers

    @override
    def classes_not_found(self, metrics: Metrics, significance: float) -> list[str]:
        """None: a ranking that has learnt nothing is as good as guessing, and no worse."""
        return []

    @override
    def is_comparable(self, label: str, shared: set[str]) -> bool:
        return bool(shared)

    # The module that these call imports SciPy and scikit-learn, which a scan can do without.

    @override
    def score_of(self, probabilities: Probabilities, marks: Marks) -> float:
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.mean_average_precision(probabilities, marks)

    @override
    def score(self, answers: Answers) -> Score:
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.score(self, answers)

    @override
    def metrics(self, answers: Answers, classes: Sequence[str]) -> Metrics:
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.compute(self, answers, classes, self.thresholds)

    @override
    def guessing(self, answers: Answers) -> Guessing:
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.guessing(self, answers)

    @override
    def paired(self, challenger: Answers, rival: Answers) -> "Paired":
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.paired(self, challenger, rival)


def _with_best_f1(logits: Probabilities, truth: Targets) -> float:
    """Midway between the last image that is better included, and the first that is not."""
    if min(truth.sum(), (1 - truth).sum()) < _FEWEST_TO_FIT:
        return _EVEN
    order = np.argsort(-logits, kind="stable")
    ranked, found = logits[order].astype(float), np.cumsum(truth[order], dtype=int)
    f1 = found[:-1] / (found[-1] + np.arange(1, len(found)))
    last = int(np.where(ranked[:-1] > ranked[1:], f1, 0).argmax())
    return float(np.clip((1 + np.tanh((ranked[last] + ranked[last + 1]) / 4)) / 2, 0.01, 0.99))

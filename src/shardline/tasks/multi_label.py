"""The multi-label task: each image has any number of labels."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import override

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.answers import Prediction
from shardline.records.datasets import TaskName
from shardline.records.evaluations import Metrics, Score
from shardline.table.columnar import Coded
from shardline.table.examples import Example
from shardline.tasks.answers import Answer, Answers, MultiHot, Probabilities, Targets
from shardline.tasks.task import Guessing, Task, likeliest, log_of

if TYPE_CHECKING:
    from shardline.tasks.paired import Paired

_EVEN = 0.5
_FEWEST_TO_FIT = 5
"""Fitting a class's threshold needs this many held-out images with it, and as many without.

With fewer, the threshold stays at 0.5.
"""


class MultiLabel(Task):
    """Multi-label classification, with a sigmoid and a threshold for each class.

    It is scored by mean average precision. A label is the sorted JSON list of its classes. A target
    has a 0 or a 1 for each class.
    """

    name: TaskName = "multi_label"
    score_name, class_score_name = "mean average precision", "average precision"
    headline_name = score_name
    is_multi_label = is_scored_by_ranking = True

    def __init__(self, thresholds: Sequence[float] | None = None) -> None:
        self.thresholds = np.array(_EVEN if thresholds is None else thresholds, np.float32)

    @override
    def label_of(self, names: Sequence[str]) -> str:
        return json.dumps(sorted(set(names)), ensure_ascii=False)

    @override
    def accepts(self, names: Sequence[str]) -> bool:
        return True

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
        """Returns for each class the weight of its positive images, relative to its negatives."""
        return tuple(max(1, images - count) / max(1, count) for count in counts)

    @override
    def fitted_thresholds(self, logits: Probabilities, labels: Targets) -> list[float]:
        return [
            _best_f1_threshold(column, truth)
            for column, truth in zip(logits.T, labels.T, strict=True)
        ]

    @override
    def multi_hot(self, targets: Targets, classes: int) -> MultiHot:
        return targets > 0

    @override
    def probabilities(self, logits: Array, ops: Ops = NUMPY) -> Array:
        return ops.sigmoid(logits)

    @override
    def logits(self, probabilities: Probabilities) -> Probabilities:
        return np.asarray(np.log(probabilities / (1 - probabilities)))

    @override
    def decided(self, probabilities: Array, ops: Ops = NUMPY) -> Array:
        return probabilities >= self.thresholds

    @override
    def chance(self, probabilities: Array, multi_hot: Array, ops: Ops = NUMPY) -> Array:
        """Returns the probability of exactly these labels, assuming independent classes."""
        return ops.prod(ops.where(multi_hot, probabilities, 1 - probabilities), -1)

    @override
    def log_odds(self, probabilities: Probabilities, class_number: int) -> float:
        return float(log_of(probabilities[class_number]) - log_of(1 - probabilities[class_number]))

    @override
    def logit_direction(self, class_number: int, classes: int) -> Probabilities:
        return np.asarray(np.arange(classes) == class_number, np.float32)

    @override
    def likeliest_targets(self, probabilities: Array, ops: Ops) -> Array:
        return ops.cast(probabilities > _EVEN, "int32")

    @override
    def smoothed_targets(self, targets: Array, classes: int, smoothing: float, ops: Ops) -> Array:
        return ops.cast(targets > 0, "float32") * (1 - smoothing) + smoothing / 2

    @override
    def cross_entropy(self, logits: Array, probabilities: Array, ops: Ops) -> Array:
        return ops.sum(ops.binary_crossentropy(probabilities, logits, from_logits=True), -1)

    @override
    def losses_and_gradients(
        self, logits: Probabilities, labels: Targets, smoothing: float, class_weights: Probabilities
    ) -> tuple[Probabilities, Probabilities]:
        targets = self.smoothed_targets(labels, logits.shape[1], smoothing, NUMPY)
        weights = np.where(labels > 0, class_weights, 1)
        losses = (np.logaddexp(0, logits) - targets * logits) * weights
        return losses.sum(1), (self.probabilities(logits) - targets) * weights

    @override
    def image_weights(self, class_weights: tuple[float, ...]) -> tuple[float, ...]:
        """Returns no weights: a class weight applies only to that class's term of the loss."""
        return ()

    @override
    def summed_log_loss(self, probabilities: Probabilities, multi_hot: MultiHot) -> float:
        return -float(log_of(np.where(multi_hot, probabilities, 1 - probabilities)).sum())

    def _predicted_classes(self, probabilities: Probabilities, classes: Sequence[str]) -> list[str]:
        numbers = np.flatnonzero(self.decided(probabilities))
        return [classes[n] for n in numbers[np.argsort(-probabilities[numbers], kind="stable")]]

    @override
    def prediction(
        self, source: str, probabilities: Probabilities, classes: Sequence[str], top: int
    ) -> Prediction:
        labels = self._predicted_classes(probabilities, classes)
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
            said, truth = self._predicted_classes(probabilities, classes), self.names(image.label)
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
        """Returns no classes: a ranking that has learnt nothing is no worse than guessing."""
        return []

    @override
    def is_comparable(self, label: str, shared: set[str]) -> bool:
        return bool(shared)

    # The metrics module is imported lazily: it loads SciPy, which a scan does not need.

    @override
    def score_of(self, probabilities: Probabilities, multi_hot: MultiHot) -> float:
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.mean_average_precision(probabilities, multi_hot)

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
    def paired(self, challenger: Answers, champion: Answers) -> "Paired":
        from shardline.tasks import multi_label_metrics

        return multi_label_metrics.paired(self, challenger, champion)


def _best_f1_threshold(logits: Probabilities, truth: Targets) -> float:
    """Returns the probability threshold that maximises one class's F1 on these images.

    It lies midway, in logits, between the last image included and the first one excluded.
    """
    if min(truth.sum(), (1 - truth).sum()) < _FEWEST_TO_FIT:
        return _EVEN
    order = np.argsort(-logits, kind="stable")
    ranked, found = logits[order].astype(float), np.cumsum(truth[order], dtype=int)
    f1 = found[:-1] / (found[-1] + np.arange(1, len(found)))
    last = int(np.where(ranked[:-1] > ranked[1:], f1, 0).argmax())
    return float(np.clip((1 + np.tanh((ranked[last] + ranked[last + 1]) / 4)) / 2, 0.01, 0.99))

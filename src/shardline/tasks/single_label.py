"""The single-label task: each image has exactly one label."""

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


class SingleLabel(Task):
    """Single-label classification: a softmax, trained by cross-entropy and scored by accuracy."""

    name: TaskName = "single_label"
    score_name, class_score_name, headline_name = "accuracy", "recall", "mean recall"
    is_multi_label = is_scored_by_ranking = False

    @override
    def label_of(self, names: Sequence[str]) -> str:
        (name,) = names
        return name

    @override
    def accepts(self, names: Sequence[str]) -> bool:
        return len(names) == 1

    @override
    def names(self, label: str) -> list[str]:
        return [label]

    @override
    def target_shape(self, classes: int) -> tuple[int, ...]:
        return ()

    @override
    def targets(self, labels: Coded, classes: Sequence[str]) -> Targets:
        return labels.numbered(classes)

    @override
    def balancing_weights(self, counts: Sequence[int], images: int) -> tuple[float, ...]:
        return tuple(images / (len(counts) * max(1, count)) for count in counts)

    @override
    def fitted_thresholds(self, logits: Probabilities, labels: Targets) -> None:
        return None

    @override
    def multi_hot(self, targets: Targets, classes: int) -> MultiHot:
        return np.asarray(targets[:, None] == np.arange(classes))

    @override
    def probabilities(self, logits: Array, ops: Ops = NUMPY) -> Array:
        return ops.softmax(logits)

    @override
    def logits(self, probabilities: Probabilities) -> Probabilities:
        return np.log(probabilities)

    @override
    def decided(self, probabilities: Array, ops: Ops = NUMPY) -> Array:
        return ops.argmax(probabilities, 1)[:, None] == ops.arange(probabilities.shape[1])

    @override
    def chance(self, probabilities: Array, multi_hot: Array, ops: Ops = NUMPY) -> Array:
        return ops.sum(ops.where(multi_hot, probabilities, 0.0), 1)

    @override
    def log_odds(self, probabilities: Probabilities, class_number: int) -> float:
        rest = np.delete(probabilities, class_number).sum()
        return float(log_of(probabilities[class_number]) - log_of(rest))

    @override
    def logit_direction(self, class_number: int, classes: int) -> Probabilities:
        """Returns a one-hot vector minus its mean, as raising all logits alike changes nothing."""
        return np.asarray((np.arange(classes) == class_number) - 1 / classes, np.float32)

    @override
    def likeliest_targets(self, probabilities: Array, ops: Ops) -> Array:
        return ops.cast(ops.argmax(probabilities, -1), "int32")

    @override
    def smoothed_targets(self, targets: Array, classes: int, smoothing: float, ops: Ops) -> Array:
        is_true = targets[:, None] == ops.arange(classes, dtype=targets.dtype)
        return ops.cast(is_true, "float32") * (1 - smoothing) + smoothing / classes

    @override
    def cross_entropy(self, logits: Array, probabilities: Array, ops: Ops) -> Array:
        return -ops.sum(probabilities * ops.log_softmax(logits), -1)

    @override
    def losses_and_gradients(
        self, logits: Probabilities, labels: Targets, smoothing: float, class_weights: Probabilities
    ) -> tuple[Probabilities, Probabilities]:
        gradients, rows, best = self.probabilities(logits), np.arange(len(labels)), logits.argmax(1)
        log_total = logits[rows, best] - np.log(gradients[rows, best])
        losses = log_total - (1 - smoothing) * logits[rows, labels] - smoothing * logits.mean(1)
        gradients -= smoothing / logits.shape[1]
        gradients[rows, labels] -= 1 - smoothing
        gradients *= class_weights[labels, None]
        return losses * class_weights[labels], gradients

    @override
    def image_weights(self, class_weights: tuple[float, ...]) -> tuple[float, ...]:
        return class_weights

    @override
    def summed_log_loss(self, probabilities: Probabilities, multi_hot: MultiHot) -> float:
        return -float(log_of(probabilities[multi_hot]).sum())

    @override
    def score_of(self, probabilities: Probabilities, multi_hot: MultiHot) -> float:
        return float((self.decided(probabilities) & multi_hot).any(1).mean())

    @override
    def prediction(
        self, source: str, probabilities: Probabilities, classes: Sequence[str], top: int
    ) -> Prediction:
        best = likeliest(probabilities, classes, top)
        return Prediction(source=source, **dict(best[0]), top=best if top > 1 else None)

    @override
    def answers(
        self, scored: Iterable[tuple[Example, Probabilities]], classes: Sequence[str]
    ) -> dict[str, Answer]:
        numbers = {name: number for number, name in enumerate(classes)}
        answers = {}
        for image, probabilities in scored:
            best, true = int(probabilities.argmax()), numbers.get(image.label)
            likelihood, rank = 0.0, 0
            if true is not None:  # Ties go to the first class, as they do in `argmax`.
                likelihood = float(probabilities[true])
                ties = (probabilities[:true] == likelihood).sum()
                rank = 1 + int((probabilities > likelihood).sum() + ties)
            answers[image.id] = Answer(
                image, classes[best], best == true, float(probabilities[best]), likelihood, rank
            )
        return answers

    @override
    def is_comparable(self, label: str, shared: set[str]) -> bool:
        return label in shared

    # The metrics module is imported lazily: it loads SciPy, which a scan does not need.

    @override
    def score(self, answers: Answers) -> Score:
        from shardline.tasks import single_label_metrics

        return single_label_metrics.score(list(answers.by_id.values()))

    @override
    def metrics(self, answers: Answers, classes: Sequence[str]) -> Metrics:
        from shardline.tasks import single_label_metrics

        return single_label_metrics.compute(list(answers.by_id.values()), classes)

    @override
    def guessing(self, answers: Answers) -> Guessing:
        from shardline.tasks import single_label_metrics

        return single_label_metrics.guessing(answers)

    @override
    def classes_not_found(self, metrics: Metrics, significance: float) -> list[str]:
        from shardline.tasks import single_label_metrics

        return single_label_metrics.classes_not_found(metrics, significance)

    @override
    def paired(self, challenger: Answers, champion: Answers) -> "Paired":
        from shardline.tasks import single_label_metrics

        return single_label_metrics.paired(challenger, champion)

"""Exactly one label for each image."""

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


class SingleLabel(Task):
    """A softmax over the classes, trained by cross-entropy and judged by accuracy."""

    name: TaskName = "single_label"
    score_name, class_score_name, headline_name = "accuracy", "recall", "mean recall"
    has_thresholds = False

    @override
    def label_of(self, names: Sequence[str]) -> str:
        (name,) = names
        return name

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
    def marks(self, targets: Targets, classes: int) -> Marks:
        return np.asarray(targets[:, None] == np.arange(classes))

    @override
    def probabilities(self, logits: Probabilities) -> Probabilities:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(odds / odds.sum(1, keepdims=True))

    @override
    def decided(self, probabilities: Probabilities) -> Marks:
        return self.marks(probabilities.argmax(1), probabilities.shape[1])

    @override
    def chance(self, probabilities: Probabilities, marks: Marks) -> Probabilities:
        return np.asarray((probabilities * marks).sum(1))

    @override
    def surprise(self, probabilities: Probabilities, marks: Marks) -> float:
        return -float(log_of(probabilities[marks]).sum())

    @override
    def score_of(self, probabilities: Probabilities, marks: Marks) -> float:
        return float((self.decided(probabilities) & marks).any(1).mean())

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

    # The module that these call imports SciPy and scikit-learn, which a scan can do without.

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
    def paired(self, challenger: Answers, rival: Answers) -> "Paired":
        from shardline.tasks import single_label_metrics

        return single_label_metrics.paired(challenger, rival)

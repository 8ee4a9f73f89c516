"""What the rest of Shardline may ask about labels, for one per image and for several."""

import collections
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from typing_extensions import override

from shardline.records.answers import Guess, Prediction
from shardline.records.datasets import TaskName
from shardline.records.evaluations import Metrics, Score
from shardline.table.columnar import Coded
from shardline.table.examples import Example

if TYPE_CHECKING:
    from shardline.tasks.paired import Paired

Probabilities = npt.NDArray[np.float32]
Targets = npt.NDArray[np.integer[Any]]
"""Labels as a loss takes them. The first axis is the images."""

Marks = npt.NDArray[np.bool_]
"""Labels in the shape of probabilities: a row per image, and true where a class applies."""

PADDING = -1
"""Fills the target of the blank examples that make up a last batch."""


_EVEN = 0.5
_FEWEST_TO_FIT = 5
"""Of held-out images with a class, and without it. With fewer, its threshold stays at a half."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A model's answer on a test image: a few numbers, and never its pixels."""

    image: Example
    predicted: str
    """In the form of the image's label."""
    correct: bool
    confidence: float
    true_probability: float
    rank: int
    """Of the true class, from 1; 0 if the model does not know that class."""
    probabilities: Probabilities | None = field(default=None, compare=False)
    """Of every class of the model, for a task that is judged by ranking."""
    review: str = ""
    """Why the model marked it for review, if it did."""


class Answers(NamedTuple):
    """One model's, by image id."""

    by_id: Mapping[str, Answer]
    classes: Sequence[str]


class Guessing(NamedTuple):
    """What a model that does not look at the images would get as its `Metrics.headline`."""

    score: float
    chance_of: Callable[[float], float]
    """That it scores at least so much."""


class Task(Protocol):
    """All in NumPy. `training.losses` has what is done with tensors."""

    name: TaskName
    score_name: str
    class_score_name: str
    headline_name: str
    has_thresholds: bool

    def label_of(self, names: Sequence[str]) -> str:
        """The text that the examples table holds for an image of these classes."""

    def names(self, label: str) -> list[str]:
        """The inverse of `label_of`."""

    def shown(self, label: str) -> str:
        """A label for people to read."""
        return ", ".join(self.names(label)) or "(none)"

    def class_counts(self, labels: Mapping[str, int]) -> dict[str, int]:
        """From the number of images with each label. Its order is that of the model's outputs."""
        counts: collections.Counter[str] = collections.Counter()
        for label, count in labels.items():
            counts.update(dict.fromkeys(self.names(label), count))
        return dict(sorted(counts.items()))

    def target_shape(self, classes: int) -> tuple[int, ...]:
        """Of one image's target."""

    def targets(self, labels: Coded, classes: Sequence[str]) -> Targets:
        """For a column of labels."""

    def balancing_weights(self, counts: Sequence[int], images: int) -> tuple[float, ...]:
        """For `train.class_weights=balanced`, from each class's number of training images."""

    def fitted_thresholds(self, logits: Probabilities, labels: Targets) -> list[float] | None:
        """For a model that gave these logits on held-out images."""

    def marks(self, targets: Targets, classes: int) -> Marks:
        """The same labels, with a column for each class."""

    def probabilities(self, logits: Probabilities) -> Probabilities:
        """For each image and class."""

    def decided(self, probabilities: Probabilities) -> Marks:
        """The answer for each image."""

    def chance(self, probabilities: Probabilities, marks: Marks) -> Probabilities:
        """For each image, how likely it is that exactly these are its labels."""

    def confidence(self, probabilities: Probabilities) -> Probabilities:
        """For each image, how likely its answer is to be right."""
        return self.chance(probabilities, self.decided(probabilities))

    def surprise(self, probabilities: Probabilities, marks: Marks) -> float:
        """The summed loss, whose gradient by the logits is `probabilities - marks`."""

    def score_of(self, probabilities: Probabilities, marks: Marks) -> float:
        """The figure that `score_name` names."""

    def prediction(
        self, source: str, probabilities: Probabilities, classes: Sequence[str], top: int
    ) -> Prediction:
        """What `predict` says of one image."""

    def answers(
        self, scored: Iterable[tuple[Example, Probabilities]], classes: Sequence[str]
    ) -> dict[str, Answer]:
        """Judges a model's outputs against the labels. By image id."""

    def score(self, answers: Answers) -> Score:
        """The part of `metrics` that is worth having for a few images."""

    def metrics(self, answers: Answers, classes: Sequence[str]) -> Metrics:
        """Of one model on one test set. `classes` are those of both together."""

    def guessing(self, answers: Answers) -> Guessing:
        """On the images of these answers."""

    def classes_not_found(self, metrics: Metrics, significance: float) -> list[str]:
        """Those in which the model does significantly worse than guessing."""

    def is_comparable(self, label: str, shared: set[str]) -> bool:
        """Whether two models that share these classes can be compared on such an image."""

    def paired(self, challenger: Answers, rival: Answers) -> "Paired":
        """On the rival's images."""


def log_of(likelihoods: Probabilities) -> npt.NDArray[np.float64]:
    """Finite, even for 0."""
    return np.log(np.maximum(likelihoods, 1e-30, dtype=np.float64))


def likeliest(probabilities: Probabilities, classes: Sequence[str], count: int) -> list[Guess]:
    """So many classes, the likeliest first."""
    return [
        Guess(label=classes[number], probability=float(probabilities[number]))
        for number in np.argsort(-probabilities, kind="stable")[:count]
    ]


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

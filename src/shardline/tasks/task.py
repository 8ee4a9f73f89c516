"""What the rest of Shardline may ask about labels, for one per image and for several."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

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
    alarms: tuple[bool, ...] = ()
    """For each of the model's watches: whether the image was given its classes, or is marked."""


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

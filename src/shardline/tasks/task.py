"""What the rest of Shardline may ask about labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from shardline.records.answers import Guess
from shardline.records.datasets import TaskName
from shardline.records.evaluations import Metrics
from shardline.sources.example import Example

Tensor = Any
Probabilities = npt.NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Answer:
    """A model's answer on a test image: a few numbers, never pixels or a whole distribution."""

    image: Example
    predicted: str
    correct: bool
    confidence: float
    true_probability: float
    rank: int
    """Of the true class, from 1; 0 if the model does not know that class."""
    among: tuple[str, ...] = ()
    """The prediction within each of the subsets of classes that were asked for."""


class Pair(NamedTuple):
    """Whether two models are right about one image, choosing among the classes that both know."""

    challenger: bool
    rival: bool


class Task(Protocol):
    """Methods on tensors import TensorFlow when they are called, so that a scan never does."""

    @property
    def name(self) -> TaskName:
        """As manifests and model cards store it."""

    @property
    def padding(self) -> int:
        """The encoded label of the blank examples that fill up a last batch."""

    def classes(self, labels: Iterable[str]) -> list[str]:
        """The model's outputs, in order, for a dataset with these labels."""

    def encode(self, label: str, numbers: Mapping[str, int]) -> int:
        """A label as a record holds it, given each class's number."""

    def balancing_weights(self, counts: Sequence[int]) -> tuple[float, ...]:
        """For `train.class_weights=balanced`, from each class's number of training images."""

    def losses(
        self, logits: Tensor, labels: Tensor, smoothing: float, class_weights: Sequence[float]
    ) -> Tensor:
        """One per image. No weights count as all ones; the loss of padding is 0."""

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One boolean per image; false for padding."""

    def outputs(self, logits: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
        """What the SavedModel answers. It has `probabilities`, with a column per class."""

    def guesses(
        self, probabilities: Probabilities, classes: Sequence[str], count: int
    ) -> list[Guess]:
        """What `predict` says of one image, likeliest first."""

    def answers(
        self,
        scored: Iterable[tuple[Example, Probabilities]],
        classes: Sequence[str],
        subsets: Sequence[Sequence[str]] = (),
    ) -> dict[str, Answer]:
        """Judges a model's outputs against the labels. By image id."""

    def metrics(self, answers: Sequence[Answer], classes: Sequence[str]) -> Metrics:
        """The figures of one model on one test set."""

    def pair(self, challenger: Answer, subset: int, rival: Answer) -> Pair:
        """`subset` is the challenger's for this rival; the rival's answer has only that one."""

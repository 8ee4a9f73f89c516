"""The interface that hides whether images have one label or several from the rest of Shardline."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from shardline.base.array_ops import NUMPY, Array, Ops
from shardline.records.answers import Guess, Prediction
from shardline.records.datasets import TaskName
from shardline.records.evaluations import Metrics, Score
from shardline.table.columnar import Coded
from shardline.table.examples import Example
from shardline.tasks.answers import Answer, Answers, MultiHot, Probabilities, Targets

if TYPE_CHECKING:
    from shardline.tasks.paired import Paired


class Guessing(NamedTuple):
    """The `Metrics.headline` score of a model that does not look at the images."""

    score: float
    chance_of: Callable[[float], float]
    """Returns the probability that guessing reaches at least the given score."""


class Task(Protocol):
    """A kind of classification: how its labels are encoded, predicted and scored.

    A method that takes `ops` runs under NumPy and under Keras alike.
    """

    name: TaskName
    score_name: str
    class_score_name: str
    headline_name: str
    is_multi_label: bool
    """Whether an image's label is a list. It is meant for choosing how labels are formatted."""
    is_scored_by_ranking: bool
    """Whether its score ranks the images within each class, whatever the size of the class."""

    def label_of(self, names: Sequence[str]) -> str:
        """Returns the label text that the examples table holds for an image of these classes."""

    def accepts(self, names: Sequence[str]) -> bool:
        """Returns whether one image can have exactly these classes."""

    def names(self, label: str) -> list[str]:
        """Returns the class names in a label. It is the inverse of `label_of`."""

    def shown(self, label: str) -> str:
        """Formats a label for people to read."""
        return ", ".join(self.names(label)) or "(none)"

    def class_counts(self, labels: Mapping[str, int]) -> dict[str, int]:
        """Returns the number of images of each class, given the number with each label.

        The classes are in the order of the model's outputs.
        """
        counts: collections.Counter[str] = collections.Counter()
        for label, count in labels.items():
            counts.update(dict.fromkeys(self.names(label), count))
        return dict(sorted(counts.items()))

    def target_shape(self, classes: int) -> tuple[int, ...]:
        """Returns the shape of one image's target."""

    def targets(self, labels: Coded, classes: Sequence[str]) -> Targets:
        """Encodes a column of labels as training targets."""

    def balancing_weights(self, counts: Sequence[int], images: int) -> tuple[float, ...]:
        """Returns the weights for `train.class_weights=balanced`.

        `counts` has each class's number of training images, and `images` is the number of all.
        """

    def fitted_thresholds(self, logits: Probabilities, labels: Targets) -> list[float] | None:
        """Fits each class's decision threshold to held-out logits. None if the task uses none."""

    def multi_hot(self, targets: Targets, classes: int) -> MultiHot:
        """Converts targets to multi-hot labels, as images × classes."""

    def probabilities(self, logits: Array, ops: Ops = NUMPY) -> Array:
        """Returns the probability of each class, as images × classes."""

    def logits(self, probabilities: Probabilities) -> Probabilities:
        """Returns logits that give these probabilities, which must be neither 0 nor 1."""

    def decided(self, probabilities: Array, ops: Ops = NUMPY) -> Array:
        """Returns the answer for each image, as multi-hot labels."""

    def chance(self, probabilities: Array, multi_hot: Array, ops: Ops = NUMPY) -> Array:
        """Returns for each image how likely it is that exactly these are its labels."""

    def confidence(self, probabilities: Array, ops: Ops = NUMPY) -> Array:
        """Returns for each image how likely its answer is to be right."""
        return self.chance(probabilities, self.decided(probabilities, ops), ops)

    def log_odds(self, probabilities: Probabilities, class_number: int) -> float:
        """Returns the log odds of one class, from one image's probabilities."""

    def logit_direction(self, class_number: int, classes: int) -> Probabilities:
        """Returns the weights by which the logits add up to the evidence for one class."""

    def likeliest_targets(self, probabilities: Array, ops: Ops) -> Array:
        """Returns the likeliest labels in the form of `targets`, in int32."""

    def smoothed_targets(self, targets: Array, classes: int, smoothing: float, ops: Ops) -> Array:
        """Returns the probabilities that a model should give for these targets."""

    def cross_entropy(self, logits: Array, probabilities: Array, ops: Ops) -> Array:
        """Returns each image's loss against the wanted probabilities. `ops` is Keras's."""

    def losses_and_gradients(
        self, logits: Probabilities, labels: Targets, smoothing: float, class_weights: Probabilities
    ) -> tuple[Probabilities, Probabilities]:
        """Returns each image's weighted cross-entropy, and its gradient by the logits, in NumPy."""

    def image_weights(self, class_weights: tuple[float, ...]) -> tuple[float, ...]:
        """Returns the class weights if each applies to whole images of its class; else none."""

    def summed_log_loss(self, probabilities: Probabilities, multi_hot: MultiHot) -> float:
        """Returns the summed log loss, whose logit gradient is `probabilities - multi_hot`."""

    def score_of(self, probabilities: Probabilities, multi_hot: MultiHot) -> float:
        """Returns the metric that `score_name` names, from arrays of images × classes."""

    def prediction(
        self, source: str, probabilities: Probabilities, classes: Sequence[str], top: int
    ) -> Prediction:
        """Builds the record that `predict` returns for one image, with its `top` classes."""

    def answers(
        self, scored: Iterable[tuple[Example, Probabilities]], classes: Sequence[str]
    ) -> dict[str, Answer]:
        """Checks each image's probabilities against its label. Returns the answers by image id."""

    def score(self, answers: Answers) -> Score:
        """Returns the overall score: the part of `metrics` that is meaningful for a few images."""

    def metrics(self, answers: Answers, classes: Sequence[str]) -> Metrics:
        """Returns all metrics of one model on one test set. `classes` covers those of both."""

    def guessing(self, answers: Answers) -> Guessing:
        """Returns what guessing would score on the images of these answers."""

    def classes_not_found(self, metrics: Metrics, significance: float) -> list[str]:
        """Returns the classes on which the model does significantly worse than guessing."""

    def is_comparable(self, label: str, shared: set[str]) -> bool:
        """Returns whether two models with these shared classes can be compared on this label."""

    def paired(self, challenger: Answers, champion: Answers) -> "Paired":
        """Compares two models on the images that the champion has answered."""


def log_of(likelihoods: Probabilities) -> npt.NDArray[np.float64]:
    """Returns the logarithm of probabilities, clipped so that it is finite even for 0."""
    return np.log(np.maximum(likelihoods, 1e-30, dtype=np.float64))


def likeliest(probabilities: Probabilities, classes: Sequence[str], count: int) -> list[Guess]:
    """Returns the `count` likeliest classes with their probabilities, the likeliest first."""
    return [
        Guess(label=classes[number], probability=float(probabilities[number]))
        for number in np.argsort(-probabilities, kind="stable")[:count]
    ]

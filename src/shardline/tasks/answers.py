"""A model's answers on labelled images, and the types of the arrays behind them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.table.examples import Example

Probabilities = npt.NDArray[np.float32]
Targets = npt.NDArray[np.integer[Any]]
"""Labels in the form that a loss takes. The first axis is the images."""

MultiHot = npt.NDArray[np.bool_]
"""Multi-hot labels, as images × classes: true where a class applies."""

PADDING = -1
"""The target of the blank examples that pad the last batch."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A model's prediction for one labelled image, and how right it was. It holds no pixels."""

    image: Example
    predicted: str
    """The predicted label, in the same form as the image's label."""
    correct: bool
    confidence: float
    true_probability: float
    rank: int
    """The rank of the true class, from 1; 0 if the model does not know that class."""
    probabilities: Probabilities | None = field(default=None, compare=False)
    """The probability of each of the model's classes. Set only for a task scored by ranking."""
    review: str = ""
    """The reason why the model marked the image for review; empty if it did not."""
    alarms: tuple[bool, ...] = ()
    """For each recall target: whether the image was given one of its classes, or marked for it."""
    anomaly_score: float | None = None


class Answers(NamedTuple):
    """One model's answers by image id, and that model's classes."""

    by_id: Mapping[str, Answer]
    classes: Sequence[str]

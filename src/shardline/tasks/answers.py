"""A model's answers on labelled images, and the types of the arrays behind them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardline.table.examples import Example

Probabilities = npt.NDArray[np.float32]
Targets = npt.NDArray[np.integer[Any]]
"""Labels as a loss takes them. The first axis is the images."""

MultiHot = npt.NDArray[np.bool_]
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

"""Finds which classes a model takes for which, also where an image has several labels."""

import collections
import itertools
from collections.abc import Iterable

from shardline.tasks.task import Task

Pair = tuple[str, str]
"""A class that was missed, and one that was given wrongly. Either is empty if there is none."""

_SHOWN = 12


def errors(task: Task, label: str, predicted: str) -> tuple[list[str], list[str]]:
    """Returns the classes that a prediction misses, and those that it gives wrongly."""
    true, said = set(task.names(label)), set(task.names(predicted))
    return sorted(true - said), sorted(said - true)


def pairs(task: Task, label: str, predicted: str) -> list[Pair]:
    """Returns each missed class of a prediction with each wrongly given one."""
    missed, extra = errors(task, label, predicted)
    return list(itertools.product(missed or [""], extra or [""])) if missed or extra else []


def commonest(task: Task, answers: Iterable[tuple[str, str]]) -> list[tuple[Pair, int]]:
    """Returns the commonest pairs and their counts, given each image's label and prediction."""
    counts = collections.Counter(pair for answer in answers for pair in pairs(task, *answer))
    return counts.most_common(_SHOWN)

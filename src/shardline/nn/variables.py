"""Reads and sets Keras variables, and gives them names that hold from one process to the next."""

import collections
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

Variable = Any
"""A Keras variable. Keras publishes no types."""
Arrays = list[npt.NDArray[Any]]


def read(variables: Iterable[Variable]) -> Arrays:
    """Copies of their values; under a strategy, the first replica's."""
    return [np.array(variable.value.numpy()) for variable in variables]


def assign(variables: Iterable[Variable], arrays: Arrays) -> None:
    """Sets them on every replica."""
    for variable, array in zip(variables, arrays, strict=True):
        variable.value.assign(array)


def by_name(variables: Iterable[Variable]) -> dict[str, Variable]:
    """Keras numbers layers by how many the process has made, so these are numbered afresh."""
    named, counts = {}, collections.Counter[str]()
    for variable in variables:
        role = re.sub(r"_\d+(?=/|$)", "", variable.path)
        named[f"{role}#{counts[role]}"] = variable
        counts[role] += 1
    return named

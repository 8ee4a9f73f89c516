"""Reads and sets Keras variables, and gives them names that are the same in every process."""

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
    """Returns copies of the variables' values. Under a strategy, they are the first replica's."""
    return [np.array(variable.numpy()) for variable in variables]


def assign(variables: Iterable[Variable], arrays: Arrays) -> None:
    """Sets the variables to these values, on every replica."""
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(np.asarray(array, variable.dtype))


def by_name(variables: Iterable[Variable]) -> dict[str, Variable]:
    """Returns the variables under names that are the same in every process.

    Keras numbers layers by how many the process has made, so those numbers are replaced.
    """
    named, counts = {}, collections.Counter[str]()
    for variable in variables:
        role = re.sub(r"_\d+(?=/|$)", "", variable.path)
        named[f"{role}#{counts[role]}"] = variable
        counts[role] += 1
    return named

"""Begins a model from its parent's weights, matching classes by name."""

from collections.abc import Callable
from typing import Any

from shardline.registry import models
from shardline.serving import model_files
from shardline.training import variables


def carry_over(
    parent: models.Model, child: Any, classes: list[str], build: Callable[[int], Any]
) -> None:
    """`build` makes the same network for a given number of classes. New classes start afresh."""
    arrays = variables.read(model_files.network(parent).whole.weights)
    if classes != parent.classes:
        # What differs in a network with one more class belongs to the classes, in any model.
        wider, fresh = build(len(parent.classes) + 1).weights, variables.read(child.weights)
        before = {name: number for number, name in enumerate(parent.classes)}
        kept = [number for number, name in enumerate(classes) if name in before]
        for at, (array, other) in enumerate(zip(arrays, wider, strict=True)):
            axes = [axis for axis, size in enumerate(array.shape) if size != other.shape[axis]]
            if axes:
                arrays[at] = fresh[at]
            if len(axes) == 1 and array.shape[axes[0]] == len(parent.classes):
                rows = array.swapaxes(0, axes[0])[[before[classes[number]] for number in kept]]
                arrays[at].swapaxes(0, axes[0])[kept] = rows
    variables.assign(child.weights, arrays)

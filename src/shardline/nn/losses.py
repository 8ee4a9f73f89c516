"""Applies a task's loss to Keras tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from shardline.tasks.answers import PADDING
from shardline.tasks.task import Task

Tensor = Any


def is_padding(labels: Tensor) -> Tensor:
    """Returns whether each row of a batch only fills it up."""
    return (labels[:, 0] if len(labels.shape) > 1 else labels) == PADDING


def per_image(
    task: Task, logits: Tensor, labels: Tensor, smoothing: float, class_weights: Sequence[float]
) -> Tensor:
    """Returns each image's loss against its labels. The loss of padding is 0."""
    targets = task.smoothed_targets(labels, logits.shape[-1], smoothing, ops)
    return ops.where(is_padding(labels), 0.0, cross_entropy(task, logits, targets, class_weights))


def cross_entropy(
    task: Task, logits: Tensor, targets: Tensor, class_weights: Sequence[float] = ()
) -> Tensor:
    """Returns each image's cross-entropy against the target probabilities.

    Class weights are applied by logit adjustment (Menon et al., 2021). That has the same optimum as
    a weighted loss, but no rare image dominates a batch, and it still works once all images are
    memorised.
    """
    if class_weights:
        logits -= np.log(class_weights, dtype=np.float32)
    return task.cross_entropy(logits, targets, ops)


def is_right(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    """Returns whether each image's labels are all right; false for padding."""
    agrees = task.likeliest_targets(task.probabilities(logits, ops), ops) == labels
    return ops.all(agrees, -1) if len(labels.shape) > 1 else agrees

"""Applies a task's targets, loss and answers to TensorFlow tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from keras import ops

from shardline.tasks.answers import PADDING
from shardline.tasks.task import Task

Tensor = Any


def targets_of_records(task: Task, numbers: Tensor, classes: int) -> Tensor:
    """Returns `Task.targets` in int32, from a sparse batch of the records' class numbers."""
    if not task.target_shape(classes):
        return tf.cast(numbers.values, tf.int32)
    places = tf.stack([numbers.indices[:, 0], numbers.values], 1)
    ones = tf.ones_like(numbers.values, tf.int32)
    multi_hot = tf.scatter_nd(places, ones, (numbers.dense_shape[0], classes))
    return tf.ensure_shape(multi_hot, (None, classes))


def per_image(
    task: Task, logits: Tensor, labels: Tensor, smoothing: float, class_weights: Sequence[float]
) -> Tensor:
    """Returns each image's loss against its labels. The loss of padding is 0."""
    targets = task.smoothed_targets(labels, logits.shape[-1], smoothing, ops)
    is_padding = (labels[:, 0] if len(labels.shape) > 1 else labels) == PADDING
    return tf.where(is_padding, 0.0, cross_entropy(task, logits, targets, class_weights))


def cross_entropy(
    task: Task, logits: Tensor, targets: Tensor, class_weights: Sequence[float] = ()
) -> Tensor:
    """Returns each image's cross-entropy against the target probabilities.

    Class weights are applied by logit adjustment (Menon et al., 2021). That has the same optimum as
    a weighted loss, but no rare image dominates a batch, and it still works once all images are
    memorised.
    """
    if class_weights:
        logits -= tf.math.log(tf.constant(class_weights, tf.float32))
    return task.cross_entropy(logits, targets, ops)


def is_right(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    """Returns whether each image's labels are all right; false for padding."""
    agrees = task.likeliest_targets(task.probabilities(logits, ops), ops) == labels
    return tf.reduce_all(agrees, -1) if labels.shape.rank > 1 else agrees


def outputs(task: Task, probabilities: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
    """Returns the SavedModel's outputs, except for those about review."""
    names = tf.constant(classes)
    answer = {
        "label": tf.gather(names, tf.argmax(probabilities, -1)),
        # Repeated for each image: TensorFlow Serving's row format splits every output by row.
        "classes": tf.tile(names[None], (tf.shape(probabilities)[0], 1)),
        "probabilities": probabilities,
        "confidence": task.confidence(probabilities, ops),
    }
    if task.is_multi_label:
        applies = task.decided(probabilities, ops)
        order = tf.argsort(tf.where(applies, -probabilities, 1.0), stable=True)
        answer["labels"] = tf.gather(tf.where(applies, list(classes), ""), order, batch_dims=1)
    return answer

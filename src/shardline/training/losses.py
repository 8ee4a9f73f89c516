"""What depends on the task, as TensorFlow operations: targets, losses and a model's outputs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shardline.tasks.multi_label import MultiLabel
from shardline.tasks.task import PADDING, Task

Tensor = Any


def targets_of_records(task: Task, numbers: Tensor, classes: int) -> Tensor:
    """`Task.targets` in int32, from a sparse batch of the records' class numbers."""
    if task.name == "single_label":
        return tf.cast(numbers.values, tf.int32)
    places = tf.stack([numbers.indices[:, 0], numbers.values], 1)
    ones = tf.ones_like(numbers.values, tf.int32)
    marks = tf.scatter_nd(places, ones, (numbers.dense_shape[0], classes))
    return tf.ensure_shape(marks, (None, classes))


def per_image(
    task: Task, logits: Tensor, labels: Tensor, smoothing: float, class_weights: Sequence[float]
) -> Tensor:
    """The losses. The loss of padding is 0."""
    if task.name == "single_label":
        count, is_padding = logits.shape[-1], labels == PADDING
        targets = tf.one_hot(labels, count, 1 - smoothing + smoothing / count, smoothing / count)
    else:
        is_padding = labels[:, 0] == PADDING
        targets = tf.cast(labels > 0, tf.float32) * (1 - smoothing) + smoothing / 2
    return tf.where(is_padding, 0.0, cross_entropy(task, logits, targets, class_weights))


def cross_entropy(
    task: Task, logits: Tensor, targets: Tensor, class_weights: Sequence[float] = ()
) -> Tensor:
    """For each image, against these probabilities. No weights count as all ones.

    A class's weight is a handicap on its logit (Menon et al., 2021). That has the optimum of a
    weighted loss, but no rare image jolts a batch, and it still holds once all are learnt by heart.
    """
    if class_weights:
        logits -= tf.math.log(tf.constant(class_weights, tf.float32))
    if task.name == "single_label":
        return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=targets).loss
    return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), -1)


def probabilities(task: Task, logits: Tensor) -> Tensor:
    """For each image and class."""
    return tf.nn.softmax(logits) if task.name == "single_label" else tf.sigmoid(logits)


def labels_for(task: Task, chances: Tensor) -> Tensor:
    """The likeliest ones."""
    if task.name == "single_label":
        return tf.argmax(chances, -1, tf.int32)
    return tf.cast(chances > 0.5, tf.int32)


def is_right(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    """One boolean per image; false for padding."""
    if task.name == "single_label":
        return tf.argmax(logits, -1, tf.int32) == labels
    return tf.reduce_all(tf.cast(logits > 0, tf.int32) == labels, -1)


def outputs(task: Task, logits: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
    """What the SavedModel answers, besides the marks for review."""
    names, logits = tf.constant(classes), tf.cast(logits, tf.float32)
    named = {
        "label": tf.gather(names, tf.argmax(logits, -1)),
        # Repeated for each image: TensorFlow Serving's row format splits every output by row.
        "classes": tf.tile(names[None], (tf.shape(logits)[0], 1)),
    }
    if not isinstance(task, MultiLabel):
        chances = tf.nn.softmax(logits)
        return named | {"probabilities": chances, "confidence": tf.reduce_max(chances, -1)}
    chances = tf.sigmoid(logits)
    applies = chances >= task.thresholds
    order = tf.argsort(tf.where(applies, -chances, 1.0), stable=True)
    return named | {
        "probabilities": chances,
        "confidence": tf.reduce_prod(tf.where(applies, chances, 1 - chances), -1),
        "labels": tf.gather(tf.where(applies, list(classes), ""), order, batch_dims=1),
    }

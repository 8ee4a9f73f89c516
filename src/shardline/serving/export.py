"""Writes a trained model's files: the SavedModel that serves, and the `.keras` file."""

from pathlib import Path

import tensorflow as tf

from shardline import tasks
from shardline.imaging import in_graph
from shardline.models.network import Network
from shardline.records.models import ModelCard
from shardline.registry import models
from shardline.tasks.task import Tensor

_FILES = tf.TensorSpec([None], tf.string, "image_bytes")


def write(network: Network, card: ModelCard, folder: Path) -> None:
    """If the card has `features`, the two halves are offered too: `embed` and `from_features`."""
    task, size = tasks.named(card.task, card.thresholds), card.framing.side
    first, second = (network.backbone, network.head) if card.features else (network.whole, None)

    def first_half(image_bytes: Tensor) -> Tensor:
        images = tf.map_fn(
            in_graph.traced(card.preprocessing, card.framing),
            image_bytes,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
            parallel_iterations=8,
        )
        return first(tf.cast(images, tf.float32), training=False)

    from_files = tf.function(first_half, [_FILES])  # Traced and stored once for both signatures.

    def answer(features: Tensor) -> dict[str, Tensor]:
        return task.outputs(second(features, training=False) if second else features, card.classes)

    signatures = {
        "serving_default": tf.function(
            lambda image_bytes: answer(from_files(image_bytes)), [_FILES]
        )
    }
    if second:
        rows = tf.TensorSpec(second.input_shape, tf.float32, "features")
        signatures["from_features"] = tf.function(answer, [rows])
        signatures["embed"] = tf.function(
            lambda image_bytes: {"features": from_files(image_bytes)}, [_FILES]
        )
    module = tf.Module()
    module.model_variables = [variable.value for variable in network.whole.variables]
    module.serve = signatures["serving_default"]
    tf.saved_model.save(module, str(folder / models.SAVED_MODEL), signatures)
    network.whole.save(folder / models.KERAS_FILE)

"""Writes a trained model's files: the SavedModel that serves, and the `.keras` file."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from shardline.data.preprocessing import Preprocessing
from shardline.registry import models
from shardline.training import serving_input


def write(model: Any, classes: list[str], preprocessing: Preprocessing, folder: Path) -> None:
    size = preprocessing.image_size

    def serve(image_bytes: Any) -> dict[str, Any]:
        images = tf.map_fn(
            lambda encoded: serving_input.prepare(encoded, preprocessing),
            image_bytes,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
            parallel_iterations=8,
        )
        logits = model(tf.cast(images, tf.float32), training=False)
        names = tf.constant(classes)
        return {
            "label": tf.gather(names, tf.argmax(logits, -1)),
            "probabilities": tf.nn.softmax(tf.cast(logits, tf.float32)),
            # Repeated for each image: TensorFlow Serving's row format splits every output by row.
            "classes": tf.tile(names[None], (tf.shape(logits)[0], 1)),
        }

    module = tf.Module()
    module.model_variables = [variable.value for variable in model.variables]
    module.serve = tf.function(
        serve, input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")]
    )
    tf.saved_model.save(module, str(folder / models.SAVED_MODEL), {"serving_default": module.serve})
    model.save(folder / models.KERAS_FILE)

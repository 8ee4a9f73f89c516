"""Writes a model as a TensorFlow SavedModel, and runs one."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from typing_extensions import override

from shardline import storage
from shardline.base.errors import ShardlineError, first_line
from shardline.exports import decoding_in_graph, keras_model
from shardline.exports.converting import Parts
from shardline.inference import review_rule
from shardline.inference.runtimes import Output, SplitRuntime
from shardline.nn.losses import Tensor
from shardline.records import store
from shardline.records.models import Description
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.tasks import inspection
from shardline.tasks.task import Task

_FILES = tf.TensorSpec([None], tf.string, "image_bytes")

_FEATURE_BATCH = 64


def write_saved_model(model: Model, folder: Path) -> None:
    """Writes a model into `folder` as a SavedModel, with its description.

    The LiteRT backbone and head are included if the model has them or can be converted.
    """
    if model.find("saved_model.pb"):
        with storage.local_copy(model.path(models.SAVED_MODEL)) as stored:
            shutil.copytree(stored, folder)
    else:
        trace(keras_model.parts(model), folder)
    extras = str(folder / models.LITE_FOLDER)
    files = {name: storage.read(path) for name, path in model.lite_files().items()}
    if not model.card.features:
        with contextlib.suppress(ShardlineError):  # The export then needs TensorFlow to run.
            files = keras_model.parts(model).under_litert().files
    for name, content in files.items():
        storage.write(storage.join(extras, name), content)
    store.write(extras, models.DESCRIPTION_FILE, model.description)


def unpack(model: Model, with_keras_file: bool = False) -> None:
    """Adds the SavedModel to a model's own folder. The description, written last, commits it."""
    with storage.staging(storage.join(model.root, "models")) as scratch:
        write_saved_model(model, scratch / models.SAVED_MODEL)
        if with_keras_file and not model.find(models.KERAS_FILE):
            keras_model.network(model).whole.save(scratch / models.KERAS_FILE)
        names = {file.name for file in storage.walk(str(scratch))} - model.card.crc32c.keys()
        for name in sorted(names, key=lambda name: name.endswith(models.DESCRIPTION_FILE)):
            storage.publish(scratch / name, model.path(name))


def trace(trained: Parts, folder: Path) -> None:
    """Traces a trained network, and saves it in `folder` as a SavedModel.

    Besides `serving_default`, it has the signatures `embed`, which runs the backbone, and
    `from_features`, which runs the head. `top_label` leaves out the outputs that grow with the
    number of classes, since a Vertex AI endpoint sends at most 1.5 MB.
    """
    model, size = trained.description, trained.description.resize_mode.side
    module = tf.Module()
    module.model_variables = [variable.value for variable in trained.network.whole.variables]

    def first_half(image_bytes: Tensor) -> Tensor:
        images = tf.map_fn(
            decoding_in_graph.trace_prepare(model.preprocessing, model.resize_mode),
            image_bytes,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
            parallel_iterations=8,
        )
        return trained.backbone(tf.cast(images, tf.float32), training=False)

    def second_half(features: Tensor) -> dict[str, Tensor]:
        logits = tf.cast(trained.head(features, training=False), tf.float32)
        probabilities, scores = trained.task.probabilities(logits, keras.ops), None
        if rule := model.inspection:
            probabilities, scores = inspection.apply(
                rule, model.classes, probabilities, trained.from_good_parts(features), keras.ops
            )
        outputs = _answers(trained.task, probabilities, model.classes)
        outputs |= {"anomaly_score": scores} if rule else {}
        numbers = review_rule.reason_numbers(
            model, trained.task, probabilities, trained.distance(features), scores, keras.ops
        )
        reasons = tf.gather(tf.constant(review_rule.REASONS), numbers)
        return outputs | {"needs_review": numbers > 0, "reason": reasons}

    # Each half is traced and stored once, for both of its signatures.
    embed = tf.function(first_half, [_FILES])
    rows = tf.TensorSpec(trained.backbone.output_shape, tf.float32, "features")
    answer = tf.function(second_half, [rows])
    module.serve = tf.function(lambda image_bytes: answer(embed(image_bytes)), [_FILES])

    def without_lists(image_bytes: Tensor) -> dict[str, Tensor]:
        outputs = answer(embed(image_bytes))
        return {
            name: outputs[name] for name in outputs.keys() - {"classes", "probabilities", "labels"}
        }

    signatures = {
        "top_label": tf.function(without_lists, [_FILES]),
        "serving_default": module.serve,
        "from_features": answer,
        "embed": tf.function(lambda image_bytes: {"features": embed(image_bytes)}, [_FILES]),
    }
    logging.getLogger("absl").setLevel(logging.WARNING)  # Or it logs a note on each weight's name.
    tf.saved_model.save(module, str(folder), signatures)


def _answers(task: Task, probabilities: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
    """Returns the SavedModel's outputs, except for those about review."""
    names = tf.constant(classes)
    answer = {
        "label": tf.gather(names, tf.argmax(probabilities, -1)),
        # Repeated for each image: TensorFlow Serving's row format splits every output by row.
        "classes": tf.tile(names[None], (tf.shape(probabilities)[0], 1)),
        "probabilities": probabilities,
        "confidence": task.confidence(probabilities, keras.ops),
    }
    if task.is_multi_label:
        applies = task.decided(probabilities, keras.ops)
        order = tf.argsort(tf.where(applies, -probabilities, 1.0), stable=True)
        answer["labels"] = tf.gather(tf.where(applies, list(classes), ""), order, batch_dims=1)
    return answer


def _load(folder: str) -> Any:
    try:
        with storage.local_copy(folder) as path, TemporaryDirectory() as scratch:
            # TensorFlow treats the path of a model's variables as a glob, so `[v2]` would fail.
            (link := Path(scratch, "model")).symlink_to(path)
            return tf.saved_model.load(str(link))
    except Exception as error:  # A damaged SavedModel fails in protobuf, C++ or Python.
        raise ShardlineError(f"The model {folder} cannot be read: {first_line(error)}") from error


class SavedModel(SplitRuntime):
    """Runs a SavedModel under TensorFlow.

    The methods `features` and `from_features` work only for a model whose card has `features`.
    """

    def __init__(self, folder: str, description: Description) -> None:
        super().__init__(description)
        self._loaded = _load(folder)

    @override
    def answer(self, stored: bytes) -> Output:
        return next(self._outputs(self._call("serving_default", image_bytes=[stored])))

    @override
    def features(self, stored: bytes) -> Vectors:
        return self._finite(self._call("embed", image_bytes=[stored])["features"].numpy()[0])

    @override
    def from_features(self, vectors: Vectors) -> Iterator[Output]:
        for start in range(0, len(vectors), _FEATURE_BATCH):
            batch = np.asarray(vectors[start : start + _FEATURE_BATCH])
            yield from self._outputs(self._call("from_features", features=batch))

    def _call(self, signature: str, **inputs: Any) -> Any:
        return self._loaded.signatures[signature](**{n: tf.constant(v) for n, v in inputs.items()})

    def _outputs(self, answer: Any) -> Iterator[Output]:
        rows = self._finite(answer["probabilities"].numpy())
        reasons = answer["reason"].numpy() if "reason" in answer else [b""] * len(rows)
        scores = [None] * len(rows)
        if self.description.inspection:
            scores = answer["anomaly_score"].numpy().tolist()
        return map(Output, rows, map(bytes.decode, reasons), scores)

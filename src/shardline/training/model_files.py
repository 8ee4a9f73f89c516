"""A trained network as the files of a stored model, and those as a network or a SavedModel."""

import contextlib
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from typing_extensions import override

from shardline import storage
from shardline.base import progress
from shardline.base.errors import ShardlineError, first_line
from shardline.heads.head import Head
from shardline.imaging.colour import Pixels
from shardline.records import store
from shardline.records.models import Description
from shardline.records.thresholds import MAY_MISS, UNFAMILIAR, UNSURE
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.serving import extractor, runtimes
from shardline.serving.familiarity import Spread
from shardline.serving.runtimes import InHalves, LiteModel, Output
from shardline.settings import Model as ModelSettings
from shardline.settings import catalog
from shardline.training import converting, decoding_in_graph, losses, networks, pooling
from shardline.training.converting import Parts, Unconvertible
from shardline.training.losses import Tensor
from shardline.training.networks import Network

_FILES = tf.TensorSpec([None], tf.string, "image_bytes")

_FEATURE_BATCH = 1024


def write(model: Model, trained: Parts, converted: bytes | None, folder: Path) -> dict[str, int]:
    """Its own files go into `folder`, and its backbone into the root, unless that has it.

    `converted` is the backbone for LiteRT, if that is at hand. Returns the backbone's checksums.
    """
    if trained.spread:
        (folder / models.SPREAD_FILE).write_bytes(trained.spread.encode())
    if trained.network.backbone:
        head = pooling.head_in(trained.head, model.card.layout)
        (folder / models.HEAD_WEIGHTS_FILE).write_bytes(head.encode())
    else:
        trained.network.whole.save(folder / models.KERAS_FILE)
    twin = models.with_backbone(model.root, model.card.features)
    if not converted and twin and (stored := twin.find(models.BACKBONE_FILE)):
        converted = storage.read(stored)
    try:
        if trained.network.backbone:
            converted = converted or converting.backbone_to_litert(trained.backbone)
        else:
            files = trained.under_litert(converted).files
            (folder / models.HEAD_FILE).write_bytes(files[models.HEAD_FILE])
            converted = files[models.BACKBONE_FILE]
    except Unconvertible as error:
        progress.say(f"{error} Predicting and serving will need TensorFlow.")
        _trace_saved_model(trained, folder / models.SAVED_MODEL)
    if twin:
        return twin.card.backbone_crc32c
    graphs = {models.BACKBONE_FILE: converted} if converted else {}
    return store_backbone(model, trained.network.backbone, graphs)


def store_backbone(model: Model, network: Any, graphs: dict[str, bytes]) -> dict[str, int]:
    """Its folder is named for the first model that has it, so that two jobs never share one."""
    folder = f"backbones/{model.id}"
    with storage.staging(storage.join(model.root, "backbones")) as scratch:
        if network:
            network.save(scratch / models.KERAS_BACKBONE_FILE)
        for name, content in graphs.items():
            (scratch / name).write_bytes(content)
        checksums = storage.checksums(str(scratch))
        storage.publish(scratch, storage.join(model.root, folder))
    return {f"{folder}/{name}": checksum for name, checksum in checksums.items()}


def network(model: Model) -> Network:
    """A stored model in Keras. A user's own layers need the user's own code."""
    if backbone := model.find(models.KERAS_BACKBONE_FILE):
        head = Head.decode(storage.read(model.path(models.HEAD_WEIGHTS_FILE)), model.card.layout)
        return networks.with_head(_read_keras(model, backbone), head)
    whole = _read_keras(model, model.path(models.KERAS_FILE))
    if model.card.recipe.mode == "scratch":
        return Network(whole)
    return Network(whole, whole.get_layer("backbone"), whole.get_layer("head"))


def _read_keras(model: Model, file: str) -> Any:
    recipe = model.card.recipe
    if catalog.kind(recipe.model) == "hub" and recipe.model != catalog.SMALL:
        import keras_hub  # noqa: F401 - It registers its layers.
    with storage.local_copy(file) as path:
        try:
            return keras.saving.load_model(path, compile=False)
        except (TypeError, ValueError) as error:
            if catalog.kind(recipe.model) != "user":
                raise ShardlineError(f"{file} cannot be read: {first_line(error)}") from error
        shape = model.card.framing.side, len(model.classes)
        whole = networks.build(ModelSettings(name=recipe.model), None, *shape, "float32").whole
        whole.load_weights(path)
        return whole


def parts(model: Model) -> Parts:
    """A stored model, to be converted."""
    file = model.find(models.SPREAD_FILE)
    spread = Spread.decode(storage.read(file)) if file else None
    return Parts(network(model), model.description, spread)


def on_gpu(model: Model) -> extractor.Network | None:
    """Its backbone under TensorFlow; None if that can use no GPU."""
    return under_tensorflow(model) if tf.config.list_physical_devices("GPU") else None


def under_tensorflow(model: Model) -> extractor.Network:
    """Its backbone, with the outputs that it has under LiteRT."""
    backbone = converting.with_inner_outputs(network(model).halves(model.card.framing.side)[0])
    one_image = tf.TensorSpec(backbone.input_shape[1:], tf.uint8)

    @tf.function(input_signature=[one_image])  # type: ignore[untyped-decorator]
    def forward(pixels: Tensor) -> Tensor:
        return backbone(tf.cast(pixels[None], tf.float32), training=False)

    def call(pixels: Pixels, *wanted: str) -> dict[str, Vectors]:
        outputs = forward(pixels)
        return {name: np.array(outputs[name])[0] for name in wanted or outputs}

    return call


def write_saved_model(model: Model, folder: Path) -> None:
    """With its description, and its halves for LiteRT if it has or can be given those."""
    if model.find("saved_model.pb"):
        with storage.local_copy(model.path(models.SAVED_MODEL)) as stored:
            shutil.copytree(stored, folder)
    else:
        _trace_saved_model(parts(model), folder)
    extras = str(folder / models.LITE_FOLDER)
    with contextlib.suppress(ShardlineError):  # It then needs TensorFlow, as it does in the root.
        if isinstance(runtime := runtimes.with_features(model), LiteModel):
            runtime.write(extras)
    store.write(extras, models.DESCRIPTION_FILE, model.description)


def unpack(model: Model, with_keras_file: bool = False) -> None:
    """Adds the SavedModel to a model's own folder. Its description comes last, and commits it."""
    with storage.staging(storage.join(model.root, "models")) as scratch:
        write_saved_model(model, scratch / models.SAVED_MODEL)
        if with_keras_file and not model.find(models.KERAS_FILE):
            network(model).whole.save(scratch / models.KERAS_FILE)
        names = {file.name for file in storage.walk(str(scratch))} - model.card.crc32c.keys()
        for name in sorted(names, key=lambda name: name.endswith(models.DESCRIPTION_FILE)):
            storage.publish(scratch / name, model.path(name))


def _trace_saved_model(trained: Parts, folder: Path) -> None:
    """Beside the whole, it offers its two halves: `embed` and `from_features`."""
    model, size = trained.description, trained.description.framing.side
    least_confidence = math.inf if model.least_confidence is None else model.least_confidence
    module = tf.Module()
    module.model_variables = [variable.value for variable in trained.network.whole.variables]

    def first_half(image_bytes: Tensor) -> Tensor:
        images = tf.map_fn(
            decoding_in_graph.traced(model.preprocessing, model.framing),
            image_bytes,
            fn_output_signature=tf.TensorSpec((size, size, 3), tf.uint8),
            parallel_iterations=8,
        )
        return trained.backbone(tf.cast(images, tf.float32), training=False)

    def second_half(features: Tensor) -> dict[str, Tensor]:
        logits = trained.head(features, training=False)
        outputs = losses.outputs(trained.task, logits, model.classes)
        is_far = trained.distance(features) > (model.most_distance or math.inf)
        reason = tf.where(_may_miss(trained, outputs["probabilities"]), MAY_MISS, "")
        reason = tf.where(outputs["confidence"] < least_confidence, UNSURE, reason)
        reason = tf.where(is_far, UNFAMILIAR, reason)
        return outputs | {"needs_review": reason != "", "reason": reason}

    # Each half is traced and stored once, for both of its signatures.
    embed = tf.function(first_half, [_FILES])
    rows = tf.TensorSpec(trained.backbone.output_shape, tf.float32, "features")
    answer = tf.function(second_half, [rows])
    module.serve = tf.function(lambda image_bytes: answer(embed(image_bytes)), [_FILES])
    signatures = {
        "serving_default": module.serve,
        "from_features": answer,
        "embed": tf.function(lambda image_bytes: {"features": embed(image_bytes)}, [_FILES]),
    }
    logging.getLogger("absl").setLevel(logging.WARNING)  # Or it remarks on each weight's name.
    tf.saved_model.save(module, str(folder), signatures)


def _may_miss(trained: Parts, chances: Tensor) -> Tensor:
    """For each image, whether a watch finds classes likely that its answer lacks."""
    model = trained.description
    if model.task == "multi_label":
        said = tf.cast(chances >= (model.thresholds or 0.5), tf.float32)
    else:
        said = tf.one_hot(tf.argmax(chances, 1), len(model.classes))
    may_miss = tf.zeros_like(chances[:, 0], tf.bool)
    for watch in model.watches or ():
        is_watched = np.isin(model.classes, watch.classes).astype(np.float32)
        is_likely = tf.reduce_sum(chances * is_watched, 1) >= watch.least_probability
        may_miss |= is_likely & (tf.reduce_sum(said * is_watched, 1) == 0)
    return may_miss


def _load(folder: str) -> Any:
    try:
        with storage.local_copy(folder) as path, TemporaryDirectory() as scratch:
            # TensorFlow takes the path of a model's variables for a pattern, so `[v2]` would fail.
            (link := Path(scratch, "model")).symlink_to(path)
            return tf.saved_model.load(str(link))
    except Exception as error:  # A damaged SavedModel fails in protobuf, C++ or Python.
        raise ShardlineError(f"The model {folder} cannot be read: {first_line(error)}") from error


class SavedModel(InHalves):
    """Only one whose card has `features` can give and take those."""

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
        return map(Output, rows, map(bytes.decode, reasons))

"""Reads a stored model back into Keras."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardline import storage
from shardline.base.errors import ShardlineError, first_line
from shardline.exports import converting
from shardline.exports.converting import Parts
from shardline.heads.ensemble import LINEAR_LAYER, Ensemble
from shardline.imaging.colour import Pixels
from shardline.inference import extractor
from shardline.inference.out_of_distribution import DistanceModel
from shardline.nn import networks, variables
from shardline.nn.losses import Tensor
from shardline.nn.networks import Network
from shardline.recipes import weights
from shardline.registry import models
from shardline.registry.features import Vectors
from shardline.registry.models import Model
from shardline.settings import Model as ModelSettings


def network(model: Model) -> Network:
    """Loads a stored model into Keras. A model with custom layers needs the user's code."""
    if models.KERAS_FILE not in model.card.crc32c:
        file = model.find(models.KERAS_BACKBONE_FILE)
        backbone = _read_keras(model, file) if file else _from_published_weights(model)
        head = Ensemble.decode(
            storage.read(model.path(models.HEAD_WEIGHTS_FILE)), model.card.layout
        )
        return networks.with_head(backbone, head)
    whole = _read_keras(model, model.path(models.KERAS_FILE))
    if model.card.recipe.mode == "scratch":
        return Network(whole)
    head = whole.get_layer("head")
    kernel, bias = variables.read(head.get_layer(LINEAR_LAYER).weights)
    return Network(whole, whole.get_layer("backbone"), head, Ensemble(kernel, bias))


def _from_published_weights(model: Model) -> Any:
    card = model.card
    settings = ModelSettings(name=card.recipe.model, weights=str(card.settings["model"]["weights"]))
    pairs = zip(settings.parts(), card.backbones, strict=True)
    paths = [weights.at_revision(model.root, part, one.revision) for part, one in pairs]
    return networks.pretrained(
        settings, paths, card.resize_mode.side, card.recipe.has_all_patches
    ).backbone


def _read_keras(model: Model, file: str) -> Any:
    recipe = model.card.recipe
    if any(backbone.needs_keras_hub for backbone in model.card.backbones):
        import keras_hub  # noqa: F401 - It registers its layers.
    with storage.local_copy(file) as path:
        try:
            return keras.saving.load_model(path, compile=False)
        except (TypeError, ValueError) as error:
            if not model.card.backbones[0].is_users_classifier:
                raise ShardlineError(f"{file} cannot be read: {first_line(error)}") from error
        shape = model.card.resize_mode.side, len(model.classes)
        whole = networks.build(ModelSettings(name=recipe.model), (), *shape, "float32").whole
        whole.load_weights(path)
        return whole


def parts(model: Model) -> Parts:
    """Loads a stored model as `Parts`, ready to be converted."""
    file = model.find(models.DISTANCE_MODEL_FILE)
    distance_model = DistanceModel.decode(storage.read(file)) if file else None
    return Parts(network(model), model.description, distance_model)


def on_gpu(model: Model) -> extractor.Network | None:
    """Returns the model's backbone under TensorFlow, or None if TensorFlow finds no GPU."""
    return under_tensorflow(model) if tf.config.list_physical_devices("GPU") else None


def under_tensorflow(model: Model) -> extractor.Network:
    """Returns a function that runs the backbone in TensorFlow, with the same outputs as LiteRT."""
    backbone = converting.with_inner_outputs(network(model).halves(model.card.resize_mode.side)[0])
    one_image = tf.TensorSpec(backbone.input_shape[1:], tf.uint8)

    @tf.function(input_signature=[one_image])  # type: ignore[untyped-decorator]
    def forward(pixels: Tensor) -> Tensor:
        return backbone(tf.cast(pixels[None], tf.float32), training=False)

    def call(pixels: Pixels, *wanted: str) -> dict[str, Vectors]:
        outputs = forward(pixels)
        return {name: np.array(outputs[name])[0] for name in wanted or outputs}

    return call

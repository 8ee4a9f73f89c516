"""Builds the network for `model.name`. Every one takes pixels in 0 to 255 and returns logits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
from keras import layers

from shardline.errors import InputError
from shardline.models import backbones, scratch, user_code
from shardline.models.weights import origin
from shardline.settings import Model, catalog

_WIDEST_FEATURES = 2048


@dataclass(frozen=True)
class Network:
    """A model from pixels to logits, and its two parts if it has a pretrained backbone."""

    whole: Any
    backbone: Any = None
    head: Any = None
    """With a pretrained backbone, `whole` is the two in a row."""

    def halves(self, side: int) -> tuple[Any, Any]:
        """From pixels to features, and from those to logits. They share `whole`'s weights.

        The features are what the last layer takes, or else the logits themselves.
        """
        if self.backbone:
            return self.backbone, self.head
        if outputs := getattr(self.whole, "outputs", None):  # A subclassed model has none.
            last, node, _ = outputs[0]._keras_history
            features, *others = last._inbound_nodes[node].input_tensors
            is_vector = len(features.shape) == 2 and features.shape[1] <= _WIDEST_FEATURES
            if is_vector and not others and isinstance(last, keras.Layer):
                return keras.Model(self.whole.inputs[0], features), last
        images = keras.Input((side, side, 3))
        return keras.Model(images, self.whole(images)), layers.Identity(dtype="float32")


def build(model: Model, weights: Path | None, size: int, classes: int, policy: str) -> Network:
    """In the current strategy's scope. Without a local copy of `weights`, they are random."""
    keras.config.set_dtype_policy(policy)
    try:
        return _build(model, weights, size, classes)
    finally:
        keras.config.set_dtype_policy("float32")


def _build(model: Model, weights: Path | None, size: int, classes: int) -> Network:
    kind = catalog.kind(model.name)
    if kind == "user":
        return Network(_from_user(model.name, size, classes))
    images = keras.Input((size, size, 3), name="images")
    if kind == "scratch":
        features = getattr(scratch, model.name)(images)
    else:
        features = backbones.features(model, weights, images)
    if not origin(model):
        logits = layers.Dense(classes, dtype="float32", name="logits")(features)
        return Network(keras.Model(images, logits, name="classifier"))

    backbone = keras.Model(images, features, name="backbone")
    # Statistics from a small batch of one user's images would undo what the weights learnt with.
    for layer in backbone._flatten_layers():
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    return with_head(backbone, classes)


def with_head(backbone: Any, classes: int) -> Network:
    """A linear one. Solving it puts the features' scale and the temperature into its weights."""
    layer = layers.Dense(classes, kernel_initializer="zeros", dtype="float32", name="logits")
    head = keras.Sequential([keras.Input(backbone.output_shape[1:]), layer], name="head")
    images = keras.Input(backbone.input_shape[1:], name="images")
    return Network(keras.Model(images, head(backbone(images)), name="classifier"), backbone, head)


def _from_user(name: str, size: int, classes: int) -> Any:
    expected = (
        "Expected function(num_classes, image_size) to return a keras.Model that maps "
        f"(batch, {size}, {size}, 3) pixels to (batch, {classes}) logits."
    )
    function = user_code.load(name)
    try:
        model = function(classes, size)
        shape = tuple(model(keras.Input((size, size, 3))).shape)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"model.name={name} failed: {str(error)[:400]}\n{expected}") from error
    if not isinstance(model, keras.Model) or shape[1:] != (classes,):
        raise InputError(f"model.name={name} gives outputs of shape {shape}.\n{expected}")
    last = model.layers[-1] if model.layers else model
    if (
        isinstance(last, layers.Softmax)
        or getattr(last, "activation", None) is keras.activations.softmax
    ):
        raise InputError(f"model.name={name} ends in a softmax; leave that out.\n{expected}")
    _require_saveable(name, model)
    return model


def _require_saveable(name: str, model: Any) -> None:
    """Saving comes only after training, whose time a failure there would waste."""
    try:
        keras.saving.serialize_keras_object(model)
    except (NotImplementedError, TypeError) as error:
        reason = " ".join(str(error).partition("Example:")[0].split())[:400]
        raise InputError(f"model.name={name} could not be saved once trained. {reason}") from error

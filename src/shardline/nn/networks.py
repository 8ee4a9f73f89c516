"""Builds the whole network for `model.name`, from pixels in 0 to 255 to logits."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
from keras import layers

from shardline import storage
from shardline.base.errors import InputError
from shardline.heads import ensemble
from shardline.heads.ensemble import Ensemble
from shardline.nn import backbones, head_layers, pooling
from shardline.recipes import transformers, user_code, weights
from shardline.recipes.backbones import of_name
from shardline.records.features import POOLED_ONLY, FeatureLayout
from shardline.settings import Model, catalog

LocalWeights = Sequence[Path | None]
"""For each of a model's backbones, a local copy of its weights. With none, all are random."""

_WIDEST_FEATURES = 2048


@dataclass(frozen=True)
class Network:
    """A Keras model from pixels to logits, and its two parts if it has pretrained backbones."""

    whole: Any
    backbone: Any = None
    """The Keras model from pixels to one row with the features of all backbones."""
    head: Any = None
    """The Keras model from such rows to logits. `whole` is `backbone` followed by `head`."""
    built_from: Ensemble | None = None
    """The ensemble that `head` was built from. Fine-tuning changes only the weights in `head`."""

    @property
    def layout(self) -> FeatureLayout:
        """The layout of the named features within a row."""
        return self.built_from.layout if self.built_from else POOLED_ONLY

    def ensemble(self) -> Ensemble:
        """Returns the heads with their current weights. It needs a pretrained backbone."""
        assert self.built_from
        return head_layers.read(self.head, self.built_from)

    def halves(self, side: int) -> tuple[Any, Any]:
        """Returns models from pixels to features, and from those to logits, with shared weights.

        Without a pretrained backbone, the features are what the last layer takes, or else the
        logits themselves.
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


def build(
    model: Model,
    local: LocalWeights,
    size: int,
    classes: int,
    policy: str,
    all_patches: bool = False,
) -> Network:
    """Builds a network for inputs of this size, under a Keras dtype policy.

    Call it in the scope of the strategy that is to train it. With `all_patches`, the features
    include `ALL_PATCHES` if a backbone has patches.
    """
    keras.config.set_dtype_policy(policy)
    try:
        return _build(model, local, size, classes, all_patches)
    finally:
        keras.config.set_dtype_policy("float32")


def _build(
    model: Model, local: LocalWeights, size: int, classes: int, all_patches: bool
) -> Network:
    described = of_name(model.name)
    if described[0].is_users_classifier:
        return Network(_from_user(model.name, size, classes))
    images, outputs = keras.Input((size, size, 3), name="images"), []
    for part, backbone, path in zip(
        model.parts(), described, local or [None] * len(described), strict=True
    ):
        if path and backbone.has_config_file:
            backbone = transformers.described_by(weights.config_in(str(path)), backbone)
        try:
            outputs.append(backbones.build(backbone, path, images))
        except backbones.LoadingError as error:
            raise weights.failure(part, error) from error
    features, layout = pooling.join_outputs(outputs, all_patches)
    if not weights.origin(model):
        logits = layers.Dense(classes, dtype="float32", name="logits")(layout.pooled(features))
        return Network(keras.Model(images, logits, name="classifier"))

    backbone = keras.Model(images, features, name="backbone")
    # Freeze batch norm: a small batch's statistics would differ from those used in pretraining.
    for layer in backbone._flatten_layers():
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    return with_head(backbone, ensemble.untrained(layout.width, classes, layout))


def with_head(backbone: Any, heads: Ensemble) -> Network:
    """Puts heads on a backbone. Call it in the scope of the strategy that is to train it."""
    head = head_layers.build(heads, backbone.output_shape[1])
    images = keras.Input(backbone.input_shape[1:], name="images")
    whole = keras.Model(images, head(backbone(images)), name="classifier")
    return Network(whole, backbone, head, heads)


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
    """Raises InputError if Keras cannot serialise the model, before any training time is spent."""
    try:
        keras.saving.serialize_keras_object(model)
    except (NotImplementedError, TypeError) as error:
        reason = " ".join(str(error).partition("Example:")[0].split())[:400]
        raise InputError(f"model.name={name} could not be saved once trained. {reason}") from error


def fetch_weights(root: str, model: Model) -> list[str | None]:
    """Stores each backbone's pretrained weights in the root if needed, and returns their paths."""
    return [_fetch(root, part) for part in model.parts()]


def _fetch(root: str, model: Model) -> str | None:
    (backbone,) = of_name(model.name)
    if weights.origin(model) in ("", catalog.INCLUDED):
        return None
    if path := weights.fetch_without_keras(root, model):
        return path
    if backbone.needs_keras_hub:
        return weights.ensure_cached(
            root, model, lambda folder: _save_preset(weights.origin(model), folder)
        )

    def save(folder: Path) -> None:
        network = backbones.application(backbone, (224, 224, 3), "imagenet")
        network.save_weights(folder / backbones.APPLICATION_FILE)

    return storage.join(weights.ensure_cached(root, model, save), backbones.APPLICATION_FILE)


def _save_preset(preset: str, folder: Path) -> None:
    import keras_hub

    keras_hub.models.Backbone.from_preset(preset).save_to_preset(str(folder))
    keras_hub.layers.ImageConverter.from_preset(preset).save_to_preset(str(folder))


@contextlib.contextmanager
def local_copies(paths: Sequence[str | None]) -> Iterator[LocalWeights]:
    """Yields local copies of the weights at the paths that `fetch_weights` returned."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(storage.local_copy(path)) if path else None for path in paths]


def pretrained(
    model: Model, paths: Sequence[str | None], side: int, all_patches: bool = False
) -> Network:
    """Returns backbones with the weights at `paths`, and untrained heads for two classes."""
    with local_copies(paths) as local:
        return build(model, local, side, 2, "float32", all_patches)

"""Builds the network for `model.name`. Every one takes pixels in 0 to 255 and returns logits."""

import contextlib
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from shardline import storage
from shardline.base.errors import InputError
from shardline.heads import head as heads
from shardline.heads.head import Head
from shardline.recipes import user_code, weights
from shardline.recipes.weights import origin
from shardline.records.models import Framing
from shardline.settings import Model, catalog
from shardline.training import efficientnet_lite, pooling

_WIDEST_FEATURES = 2048

# Each with whether it expects -1 to 1. EfficientNet rescales its own input.
_APPLICATIONS = {
    "mobilenet_v2": (keras.applications.MobileNetV2, True),
    "xception": (keras.applications.Xception, True),
    "efficientnet_b0": (keras.applications.EfficientNetB0, False),
}
_APPLICATION_FILE = "backbone.weights.h5"
_IMAGENET = {
    "input_size": [3, 224, 224],
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "interpolation": "bicubic",
}
_DINOV2: dict[str, object] = {
    "model_type": "dinov2",
    "image_size": 518,
    "patch_size": catalog.DINOV2_PATCH,
    "num_hidden_layers": 12,
    "mlp_ratio": 4,
    "layerscale_value": 1.0,
    "use_swiglu_ffn": False,
    "hidden_dropout_prob": 0.0,
    "drop_path_rate": 0.0,
}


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
        features = _FROM_SCRATCH[model.name](images)
    else:
        features = _backbone_features(model, weights, images)
    if not origin(model):
        logits = layers.Dense(classes, dtype="float32", name="logits")(features)
        return Network(keras.Model(images, logits, name="classifier"))

    backbone = keras.Model(images, features, name="backbone")
    # Statistics from a small batch of one user's images would undo what the weights learnt with.
    for layer in backbone._flatten_layers():
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    width, layout = backbone.output_shape[1], pooling.layout_of(backbone)
    return with_head(backbone, heads.untrained(width, classes, layout))


def with_head(backbone: Any, weights: Head) -> Network:
    """In the current strategy's scope."""
    head = pooling.head_layers(weights, backbone.output_shape[1])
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


def _convolution(x: Any, filters: int, kernel: int, stride: int = 1) -> Any:
    x = layers.Conv2D(filters, kernel, stride, padding="same", use_bias=False)(x)
    # Keras's momentum of 0.99 needs hundreds of steps to settle; a small dataset has fewer.
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def _convnet(images: Any) -> Any:
    """Strided convolutions, as many as it takes to bring the image down to at most 7 × 7."""
    x = _convolution(
        layers.Rescaling(1 / 127.5, -1)(images), 32, 3, 2 if images.shape[1] > 64 else 1
    )
    for depth in range(max(1, math.ceil(math.log2(x.shape[1] / 7)))):
        x = _convolution(x, min(256, 64 << depth), 3, 2)
    x = _convolution(x, 64, 3)
    x = layers.Dense(128, use_bias=False)(layers.Flatten()(x))
    return layers.Dropout(0.3)(layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x)))


def _squeezenet(images: Any) -> Any:
    """SqueezeNet 1.1 (Iandola et al., 2016), with batch norm so that it trains from scratch."""
    x = _convolution(layers.Rescaling(1 / 127.5, -1)(images), 64, 3, 2)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
        for width in stage:
            x = _convolution(x, width, 1)
            x = layers.Concatenate()([_convolution(x, 4 * width, kernel) for kernel in (1, 3)])
    return layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))


_FROM_SCRATCH = {"convnet": _convnet, "squeezenet": _squeezenet}


def fetch_weights(root: str, model: Model) -> str | None:
    """The path of the model's pretrained weights, or None if it has none."""
    if not weights.origin(model):
        return None
    if path := weights.fetch_without_keras(root, model):
        return path
    if catalog.kind(model.name) == "hub":
        return weights.keep(root, model, lambda folder: _save_preset(weights.origin(model), folder))

    def save(folder: Path) -> None:
        network = _APPLICATIONS[model.name][0](include_top=False, input_shape=(224, 224, 3))
        network.save_weights(folder / _APPLICATION_FILE)

    return storage.join(weights.keep(root, model, save), _APPLICATION_FILE)


def pretrained_backbone(root: str, model: Model, framing: Framing) -> Any:
    """In float32."""
    with storage.local_copy(str(fetch_weights(root, model))) as local:
        return build(model, local, framing.side, 2, "float32").backbone


def _save_preset(preset: str, folder: Path) -> None:
    import keras_hub

    keras_hub.models.Backbone.from_preset(preset).save_to_preset(str(folder))
    keras_hub.layers.ImageConverter.from_preset(preset).save_to_preset(str(folder))


def _backbone_features(model: Model, path: Path | None, images: Any) -> Any:
    """One vector per image. `path` is a local copy of the weights; None starts at random."""
    build = _from_hub if catalog.kind(model.name) == "hub" else _from_application
    output = (_small if model.name == catalog.SMALL else build)(model, path, images)
    if len(output.shape) == 3:
        _, tokens, width = output.shape
        side = math.isqrt(tokens)
        if side**2 < tokens:  # A class token comes before the square of patches.
            return output[:, 0]
        output = layers.Reshape((side, side, width))(output)  # As in Swin, all are patches.
    return pooling.averaged(output) if len(output.shape) == 4 else output


def _small(model: Model, path: Path | None, images: Any) -> Any:
    # For a whole row. Three values at a time would take a quarter of an integer export's time.
    mean, spread = ([_IMAGENET[name]] * images.shape[2] for name in ("mean", "std"))
    scaled = layers.Rescaling(*_normalising(mean, spread))(images)
    with weights.explaining_failure(model):
        return efficientnet_lite.grid(scaled, path)


def _from_application(model: Model, path: Path | None, images: Any) -> Any:
    constructor, rescale = _APPLICATIONS[model.name]
    try:
        network = constructor(include_top=False, weights=None, input_shape=images.shape[1:])
    except ValueError as error:
        raise InputError(f"data.image_size is too small for {model.name}: {error}") from error
    if path:
        with weights.explaining_failure(model):
            network.load_weights(path)
    return network(layers.Rescaling(1 / 127.5, -1)(images) if rescale else images)


@contextlib.contextmanager
def _preset(model: Model, path: Path | None) -> Iterator[str]:
    """Without weights, a built-in preset needs no download either."""
    if path or model.name not in catalog.PRESETS:
        yield str(path or catalog.preset(model.name))
        return
    with tempfile.TemporaryDirectory() as folder:
        config: dict[str, object] = {"architecture": model.name, "pretrained_cfg": _IMAGENET}
        if width := catalog.DINOV2.get(model.name):
            config = _DINOV2 | {"hidden_size": width, "num_attention_heads": width // 64}
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def _scaling(preset: str, pretrained: bool) -> tuple[Any, Any] | None:
    """The scale and offset that the weights expect of their pixels."""
    import keras_hub

    if converter := keras_hub.layers.ImageConverter.from_preset(preset):
        return converter.scale or 1.0, converter.offset or 0.0
    if not pretrained:
        return 1 / 127.5, -1.0
    # keras-hub loads Transformers' ViT and DINOv2, but not their preprocessing.
    file = Path(preset, "preprocessor_config.json")
    config = json.loads(file.read_text()) if file.exists() else {}
    if "image_mean" not in config:
        return None
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    if not config.get("do_normalize", True):
        return scale, 0.0
    return _normalising(config["image_mean"], config["image_std"], scale)


def _normalising(mean: Any, spread: Any, scale: float = 1 / 255) -> tuple[Any, Any]:
    return (scale / np.array(spread)).tolist(), (-np.array(mean) / spread).tolist()


def _dinov2_patch(preset: str) -> int | None:
    file = Path(preset, "config.json")
    config = json.loads(file.read_text()) if file.exists() else {}
    return config["patch_size"] if config.get("model_type", "").startswith("dinov2") else None


def depth_from_top(backbone: Any) -> dict[int, int]:
    """By `id`, how many of a transformer's blocks lie above each variable; empty for others."""
    every = backbone._flatten_layers()
    blocks = [layer for layer in every if type(layer).__name__ == "DINOV2Layer"]
    embeddings = [layer for layer in every if type(layer).__name__ == "DINOV2Embedding"]
    blocks.sort(key=lambda block: int(block.name.rpartition("_")[2] or 0), reverse=True)
    return {id(v): depth for depth, part in enumerate(blocks + embeddings) for v in part.weights}


def _from_hub(model: Model, path: Path | None, images: Any) -> Any:
    import keras_hub

    tiles = catalog.tiles_each_way(model.name, images.shape[1])
    with weights.explaining_failure(model), _preset(model, path) as preset:
        options = {"load_weights": path is not None, "dtype": keras.config.dtype_policy().name}
        if patch := _dinov2_patch(preset):  # It can resample its position embeddings.
            side = images.shape[1] / tiles
            options["image_shape"] = (*[patch * max(1, round(side / patch))] * 2, 3)
        network = keras_hub.models.Backbone.from_preset(preset, **options)
        scaling = _scaling(preset, pretrained=path is not None)
    if model.name in catalog.DINOV2:
        # A `.keras` file would keep trained ones only roughly: resampled, and resampled back.
        network.embeddings.interpolated_position_embeddings.trainable = False
        scaling = scaling or _normalising(_IMAGENET["mean"], _IMAGENET["std"])
    shape = network.input_shape
    if isinstance(shape, dict) and len(shape) == 1:
        (shape,) = shape.values()
    if scaling is None or not isinstance(shape, tuple) or len(shape) != 4:
        raise InputError(f"{model.name} is not an image backbone with a known input scaling.")
    if tiles > 1:
        images = pooling.as_tiles(images, tiles)
    if shape[1] not in (None, images.shape[1]):
        images = layers.Resizing(*shape[1:3])(images)
    scaled = layers.Rescaling(*scaling)(images)
    if model.name in catalog.DINOV2:
        return pooling.in_detail(network, scaled, tiles)
    return network(
        dict.fromkeys(network.input, scaled) if isinstance(network.input, dict) else scaled
    )

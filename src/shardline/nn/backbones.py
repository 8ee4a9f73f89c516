"""Builds each kind of backbone in Keras, from its description in `settings/catalog.py`."""

import contextlib
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from shardline.base.errors import InputError
from shardline.inference import transformer
from shardline.nn import efficientnet_lite, pooling, vision_transformer
from shardline.nn.pooling import Outputs
from shardline.recipes import transformers, user_code
from shardline.records.features import POOLED, TEXT_ALIGNED
from shardline.settings import catalog
from shardline.settings.catalog import Backbone

Builder = Callable[[Backbone, Path | None, Any], Outputs]
"""Applies a backbone to a Keras tensor of images × side × side × RGB, from 0 to 255.

Its arguments are the description, a local copy of the weights (None for random ones) and the
tensor.
"""

APPLICATION_FILE = "backbone.weights.h5"
_BLOCKS = 4
"""The number of a vision transformer's blocks, evenly spaced, that give its features."""


class LoadingError(Exception):
    """A backbone's weights could not be loaded. Its cause is the library's own error."""


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loaders share no exception type.
        raise LoadingError(str(error).strip() or type(error).__name__) from error


def build(backbone: Backbone, weights: Path | None, images: Any) -> Outputs:
    """Applies a backbone to a Keras tensor of images, and checks that it gives what it declares."""
    builder = BUILDERS.get(backbone.builder) or user_code.load(backbone.builder)
    outputs = builder(backbone, weights, images)
    if POOLED not in outputs.features or not outputs.features.keys() <= set(backbone.outputs):
        raise InputError(
            f"{backbone.name} gives the features {list(outputs.features)}. It needs {POOLED!r}, "
            f"and must declare them all in `outputs`, which has {list(backbone.outputs)}."
        )
    return outputs


def _convolution(x: Any, filters: int, kernel: int, stride: int = 1) -> Any:
    x = layers.Conv2D(filters, kernel, stride, padding="same", use_bias=False)(x)
    # Keras's momentum of 0.99 needs hundreds of steps to settle; a small dataset has fewer.
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def _convnet(_: Backbone, __: Path | None, images: Any) -> Outputs:
    """Builds as many strided convolutions as it takes to bring the image down to at most 7 × 7."""
    x = _convolution(
        layers.Rescaling(1 / 127.5, -1)(images), 32, 3, 2 if images.shape[1] > 64 else 1
    )
    for depth in range(max(1, math.ceil(math.log2(x.shape[1] / 7)))):
        x = _convolution(x, min(256, 64 << depth), 3, 2)
    x = _convolution(x, 64, 3)
    x = layers.Dense(128, use_bias=False)(layers.Flatten()(x))
    x = layers.Dropout(0.3)(layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x)))
    return Outputs({POOLED: x})


def _squeezenet(_: Backbone, __: Path | None, images: Any) -> Outputs:
    """Builds SqueezeNet 1.1 (Iandola et al., 2016), with batch norm to train from scratch."""
    x = _convolution(layers.Rescaling(1 / 127.5, -1)(images), 64, 3, 2)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
        for width in stage:
            x = _convolution(x, width, 1)
            x = layers.Concatenate()([_convolution(x, 4 * width, kernel) for kernel in (1, 3)])
    return Outputs({POOLED: layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))})


def _efficientnet_lite(_: Backbone, weights: Path | None, images: Any) -> Outputs:
    # Repeated for a whole row: broadcasting 3 values takes a quarter of an integer export's time.
    mean, std = ([catalog.IMAGENET[name]] * images.shape[2] for name in ("mean", "std"))
    scaled = layers.Rescaling(*_scale_and_offset(mean, std))(images)
    with _loading():
        return pooling.from_last_layer(efficientnet_lite.grid(scaled, weights))


def application(backbone: Backbone, shape: tuple[int, ...], weights: str | None) -> Any:
    """Returns one of `keras.applications`, without its classifier."""
    constructor = getattr(keras.applications, str(backbone.config["constructor"]))
    return constructor(include_top=False, weights=weights, input_shape=shape)


def _from_application(backbone: Backbone, weights: Path | None, images: Any) -> Outputs:
    try:
        network = application(backbone, images.shape[1:], None)
    except ValueError as error:
        raise InputError(f"data.image_size is too small for {backbone.name}: {error}") from error
    if weights:
        with _loading():
            network.load_weights(weights)
    scaled = layers.Rescaling(1 / 127.5, -1)(images) if backbone.config["is_rescaled"] else images
    return pooling.from_last_layer(network(scaled))


def _from_keras_hub(backbone: Backbone, weights: Path | None, images: Any) -> Outputs:
    network, scaling = _load_preset(backbone, weights, images.shape[1])
    scaled = _preprocess(backbone, network, scaling, images)
    inputs = dict.fromkeys(network.input, scaled) if isinstance(network.input, dict) else scaled
    return pooling.from_last_layer(network(inputs))


def _dinov2(backbone: Backbone, weights: Path | None, images: Any) -> Outputs:
    tiles = backbone.tiles_each_way(images.shape[1])
    network, scaling = _load_preset(backbone, weights, images.shape[1] / tiles)
    # A `.keras` file resamples position embeddings and back, which would distort trained ones.
    network.embeddings.interpolated_position_embeddings.trainable = False
    scaling = scaling or _scale_and_offset(catalog.IMAGENET["mean"], catalog.IMAGENET["std"])
    images = pooling.as_tiles(images, tiles) if tiles > 1 else images
    numbers = _blocks_read(network.num_layers)
    stages = [network.layernorm(network.pyramid_outputs[f"stage{number}"]) for number in numbers]
    blocks = keras.Model(network.input, ops.concatenate(stages, 2))
    tokens = blocks({"images": _preprocess(backbone, network, scaling, images)})
    return pooling.from_tokens(tokens, len(numbers), 1 + network.num_register_tokens, tiles)


def _blocks_read(depth: int) -> list[int]:
    """Returns the numbers, from 1 and the last first, of the blocks that give features."""
    return sorted({math.ceil(depth * n / _BLOCKS) for n in range(1, _BLOCKS + 1)}, reverse=True)


def _transformer(backbone: Backbone, weights: Path | None, images: Any) -> Outputs:
    tiles = backbone.tiles_each_way(images.shape[1])
    side = backbone.patch_size * max(1, round(images.shape[1] / tiles / backbone.patch_size))
    with _loading():
        config: dict[str, Any] = (
            _json_in(str(weights), "config.json") if weights else dict(backbone.config)
        )
        if not (architecture := transformers.image_tower(config)):
            raise ValueError(_unknown_architecture(config))
        if weights:
            tensors = transformer.read_tensors(weights, "vision")
        else:
            tensors = vision_transformer.random_siglip(config["vision_config"])
        network = vision_transformer.VisionTransformer(architecture, tensors, side)
        scaling = _published_scaling(str(weights)) if weights else None
        if not (scaling or architecture.family == "siglip"):
            raise ValueError("it has no preprocessor_config.json that says how to scale its pixels")
        pixels, numbers = keras.Input((side, side, 3)), _blocks_read(network.depth)
        stages, pooled = network(layers.Rescaling(*scaling or (1 / 127.5, -1))(pixels), numbers)
    tower = keras.Model(pixels, [ops.concatenate(stages, 2), *([] if pooled is None else [pooled])])
    images = pooling.as_tiles(images, tiles) if tiles > 1 else images
    if images.shape[1] != side:
        images = layers.Resizing(side, side)(images)
    tokens, *summary = keras.tree.flatten(tower(images))
    outputs = pooling.from_tokens(tokens, len(numbers), network.prefix_tokens, tiles, *summary)
    if TEXT_ALIGNED in backbone.outputs:
        embedding = outputs.features[POOLED][:, : pooled.shape[1]]
        outputs.features[TEXT_ALIGNED] = layers.UnitNormalization(dtype="float32")(embedding)
    return outputs


def _unknown_architecture(config: dict[str, Any]) -> str:
    name = config.get("architecture") or config.get("model_type") or config.get("class_name")
    return (
        f"its architecture, {name or 'which it does not name'}, cannot be loaded. These can: "
        f"{transformers.FAMILIES} from Transformers or timm, and keras-hub's image backbones, "
        "such as timm's ResNet, EfficientNet and MobileNet"
    )


BUILDERS: dict[str, Builder] = {
    "convnet": _convnet,
    "squeezenet": _squeezenet,
    "efficientnet_lite": _efficientnet_lite,
    "application": _from_application,
    "keras_hub": _from_keras_hub,
    "dinov2": _dinov2,
    "transformer": _transformer,
}


def _load_preset(
    backbone: Backbone, weights: Path | None, side: float
) -> tuple[Any, tuple[Any, Any] | None]:
    """Returns a keras-hub backbone, and the scale and offset of its pixels if they are known."""
    import keras_hub

    with _loading(), _preset_folder(backbone, weights) as preset:
        options = {"load_weights": weights is not None, "dtype": keras.config.dtype_policy().name}
        config = _json_in(preset, "config.json")
        if config.get("model_type", "").startswith("dinov2"):  # It resamples its positions.
            patch, options["apply_layernorm"] = config["patch_size"], False  # `_dinov2` norms.
            options["image_shape"] = (*[patch * max(1, round(side / patch))] * 2, 3)
        try:
            network = keras_hub.models.Backbone.from_preset(preset, **options)
        except ValueError as error:
            if "no converter" in str(error):
                raise ValueError(_unknown_architecture(config)) from error
            raise
        return network, _scaling(preset, pretrained=weights is not None)


@contextlib.contextmanager
def _preset_folder(backbone: Backbone, weights: Path | None) -> Iterator[str]:
    """Yields the preset for keras-hub. Without weights, a built-in backbone needs no download."""
    if weights or not backbone.config:
        yield str(weights or backbone.weights)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(backbone.config))
        yield folder


def _json_in(preset: str, name: str) -> dict[str, Any]:
    file = Path(preset, name)
    return dict(json.loads(file.read_text())) if file.exists() else {}


def _scaling(preset: str, pretrained: bool) -> tuple[Any, Any] | None:
    """Returns the scale and offset that the weights expect of their pixels."""
    import keras_hub

    if converter := keras_hub.layers.ImageConverter.from_preset(preset):
        return converter.scale or 1.0, converter.offset or 0.0
    if not pretrained:
        return 1 / 127.5, -1.0
    return _published_scaling(preset)  # keras-hub does not read Transformers' preprocessing.


def _published_scaling(folder: str) -> tuple[Any, Any] | None:
    """Returns the scale and offset of the pixels that timm's or Transformers' files give."""
    if timm := _json_in(folder, "config.json").get("pretrained_cfg"):
        return _scale_and_offset(timm["mean"], timm["std"])
    config = _json_in(folder, "preprocessor_config.json")
    if "image_mean" not in config:
        return None
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    if not config.get("do_normalize", True):
        return scale, 0.0
    return _scale_and_offset(config["image_mean"], config["image_std"], scale)


def _scale_and_offset(mean: Any, std: Any, scale: float = 1 / 255) -> tuple[Any, Any]:
    return (scale / np.array(std)).tolist(), (-np.array(mean) / std).tolist()


def _preprocess(
    backbone: Backbone, network: Any, scaling: tuple[Any, Any] | None, images: Any
) -> Any:
    """Resizes and scales pixels as a keras-hub backbone takes them."""
    shape = network.input_shape
    if isinstance(shape, dict) and len(shape) == 1:
        (shape,) = shape.values()
    if scaling is None or not isinstance(shape, tuple) or len(shape) != 4:
        raise InputError(f"{backbone.name} is not an image backbone with a known input scaling.")
    if shape[1] not in (None, images.shape[1]):
        images = layers.Resizing(*shape[1:3])(images)
    return layers.Rescaling(*scaling)(images)


def depth_from_top(network: Any) -> dict[int, int]:
    """Returns how many of a transformer's blocks lie above each variable, by its `id`."""
    depths: dict[int, int] = {}
    for tower in network._flatten_layers():
        if isinstance(tower, keras.Model):  # Inner models come later, and so have the last word.
            numbered = [(_block_number(layer), layer) for layer in tower._flatten_layers()]
            numbers = sorted({n for n, _ in numbered if n is not None}, reverse=True)
            for number, layer in numbered:
                if number is not None:
                    depths |= dict.fromkeys(map(id, layer.weights), numbers.index(number))
    return depths


def _block_number(layer: Any) -> int | None:
    """Returns the number of a layer's block; -1 before the first, and None outside the blocks."""
    kind = type(layer).__name__
    if kind == "DINOV2Layer":
        return int(layer.name.rpartition("_")[2] or 0)
    if match := re.match(rf"{vision_transformer.BLOCK}_(\d+)_", layer.name):
        return int(match[1])
    is_embedding = kind == "DINOV2Embedding" or layer.name.startswith(vision_transformer.EMBEDDING)
    return -1 if is_embedding else None

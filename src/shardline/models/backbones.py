"""Published networks as feature extractors that take pixels in 0 to 255."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from shardline import storage
from shardline.errors import InputError
from shardline.models import weights
from shardline.settings import Model, catalog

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


def fetch(root: str, model: Model) -> str | None:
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


def _save_preset(preset: str, folder: Path) -> None:
    import keras_hub

    keras_hub.models.Backbone.from_preset(preset).save_to_preset(str(folder))
    keras_hub.layers.ImageConverter.from_preset(preset).save_to_preset(str(folder))


def features(model: Model, path: Path | None, images: Any) -> Any:
    """One vector per image. `path` is a local copy of the weights; None starts at random."""
    build = _from_hub if catalog.kind(model.name) == "hub" else _from_application
    output = build(model, path, images)
    if model.name in catalog.DINOV2:  # The mean patch adds a point or two to the class token.
        return layers.Concatenate()([output[:, 0], keras.ops.mean(output[:, 1:], axis=1)])
    if len(output.shape) == 4:
        return layers.GlobalAveragePooling2D()(output)
    return output[:, 0] if len(output.shape) == 3 else output  # A transformer's class token.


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

    with weights.explaining_failure(model), _preset(model, path) as preset:
        options = {"load_weights": path is not None, "dtype": keras.config.dtype_policy().name}
        if patch := _dinov2_patch(preset):  # It can resample its position embeddings.
            options["image_shape"] = (*[patch * max(1, round(images.shape[1] / patch))] * 2, 3)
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
    if shape[1] not in (None, images.shape[1]):
        images = layers.Resizing(*shape[1:3])(images)
    scaled = layers.Rescaling(*scaling)(images)
    return network(
        dict.fromkeys(network.input, scaled) if isinstance(network.input, dict) else scaled
    )

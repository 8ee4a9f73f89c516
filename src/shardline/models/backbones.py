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
        config = {"architecture": model.name, "pretrained_cfg": _IMAGENET}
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
    mean, spread = np.array(config["image_mean"]), np.array(config["image_std"])
    return (scale / spread).tolist(), (-mean / spread).tolist()


def _from_hub(model: Model, path: Path | None, images: Any) -> Any:
    import keras_hub

    with weights.explaining_failure(model), _preset(model, path) as preset:
        network = keras_hub.models.Backbone.from_preset(
            preset, load_weights=path is not None, dtype=keras.config.dtype_policy().name
        )
        scaling = _scaling(preset, pretrained=path is not None)
    shape = network.input_shape
    if isinstance(shape, dict) and len(shape) == 1:
        (shape,) = shape.values()
    if scaling is None or not isinstance(shape, tuple) or len(shape) != 4:
        raise InputError(f"{model.name} is not an image backbone with a known input scaling.")
    if shape[1] not in (None, images.shape[1]):
        raise InputError(f"{model.name} takes only one size; set data.image_size={shape[1]}.")
    scaled = layers.Rescaling(*scaling)(images)
    return network(
        dict.fromkeys(network.input, scaled) if isinstance(network.input, dict) else scaled
    )

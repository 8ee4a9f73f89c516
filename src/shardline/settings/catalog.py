"""Describes the backbones that `model.name` can name. `nn/backbones.py` builds them.

Everything that differs between backbones is a field of `Backbone`, so no other module needs to ask
which one it has.
"""

import difflib
import re
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, JsonValue

USUAL_SIZE = 224
JOINED_BY = " + "
"""Separates the backbones of a `model.name` that was given as a list."""
INCLUDED = "included"
"""A value of `Backbone.weights`: the builder sets pretrained weights, so nothing is fetched."""
USER_BACKBONE_PREFIX = "backbone:"

LARGEST_UNTILED = 335
"""The largest input side that is nearer to one tile of the usual size than to two."""

FOR_PHOTOS, FOR_MANY_PHOTOS, FOR_TINY_IMAGES = "dinov2_small", "resnet18", "convnet"
"""What `model.name=auto` begins with."""
WITH_TEXT = "siglip2_base"
"""The backbone that also knows words. `model.name=auto` tries it beside `FOR_PHOTOS`."""
STUDENT = "efficientnet_lite0"
"""The network of `model.size=small`."""

_PRESET_PREFIX = "preset:"
_IMPORT_PATH = r"\w+(\.\w+)*:\w+"


class Schedule(BaseModel, frozen=True):
    """What `train.epochs=auto` and `train.learning_rate=auto` stand for."""

    epochs: int = 8
    learning_rate: float = 1e-4
    """The top block's learning rate, for AdamW at a batch size of 32."""
    layer_decay: float = 1.0
    """Each block's learning rate, as a share of that of the block above it."""


TRANSFORMER_SCHEDULE = Schedule(epochs=6, learning_rate=5e-5, layer_decay=0.85)


class Backbone(BaseModel):
    """Describes a network that turns pixels into named features. A model's card stores it."""

    model_config = ConfigDict(frozen=True)

    name: str
    builder: str
    """A key of `nn.backbones.BUILDERS`, or the user's own `package.module:function`."""
    weights: str = ""
    """Where its published weights are: `hf://OWNER/MODEL`, a keras-hub preset, `imagenet` or
    `INCLUDED`. Empty for a network that is trained from scratch."""
    revision: str | None = None
    """The commit of the weights on the hub, if it is pinned or they have been downloaded."""
    config: dict[str, JsonValue] = {}
    """What the builder needs in order to make the architecture without any download."""
    outputs: tuple[str, ...] = ("pooled",)
    """The names of its features. Their shapes depend on the input size: see `FeatureLayout`."""
    patch_size: int = 0
    """A vision transformer's patch side, which must divide the input's side; otherwise 0."""
    largest_side: int = 0
    """The input side above which images are cut into tiles of about the usual size; 0 for never."""
    fine_tuning: Schedule = Schedule()
    heads: tuple[str, ...] = ()
    """The user's own heads, as `package.module:Class`, which are tried beside the built-in ones."""
    larger: str | None = FOR_PHOTOS
    """The backbone to recommend when more images would not help."""
    is_small: bool = False
    """Whether distilling it into the student would gain nothing."""
    suits_integers: bool = False
    """Whether its predictions survive quantising the activations to 8-bit integers too."""

    @property
    def is_users_classifier(self) -> bool:
        """Whether it stands for a function of the user's that makes a whole classifier."""
        return self.builder == "classifier"

    @property
    def needs_keras_hub(self) -> bool:
        """Whether its weights are a keras-hub preset, and its layers keras-hub's."""
        return self.builder in ("keras_hub", "dinov2")

    @property
    def has_config_file(self) -> bool:
        """Whether a `config.json` beside its weights describes its layers."""
        return self.needs_keras_hub or self.builder == "transformer"

    def tiles_each_way(self, side: int) -> int:
        """Returns the number of tiles per row, and per column, for an input of this side."""
        return round(side / USUAL_SIZE) if 0 < self.largest_side < side else 1


IMAGENET: dict[str, JsonValue] = {
    "input_size": [3, 224, 224],
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "interpolation": "bicubic",
}
"""ImageNet's preprocessing, as timm writes it."""


def _dinov2(size: str, width: int, revision: str, larger: str | None) -> Backbone:
    config: dict[str, JsonValue] = {
        "model_type": "dinov2",
        "image_size": 518,
        "patch_size": 14,
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": 12,
        "mlp_ratio": 4,
        "layerscale_value": 1.0,
        "use_swiglu_ffn": False,
        "hidden_dropout_prob": 0.0,
        "drop_path_rate": 0.0,
    }
    return Backbone(
        name=f"dinov2_{size}",
        builder="dinov2",
        weights=f"hf://facebook/dinov2-{size}",
        revision=revision,
        config=config,
        outputs=("pooled", "earlier_blocks", "patches"),
        patch_size=14,
        largest_side=518,
        fine_tuning=TRANSFORMER_SCHEDULE,
        larger=larger,
    )


def _application(name: str, constructor: str, is_rescaled: bool) -> Backbone:
    """Describes one of `keras.applications`. `is_rescaled` if it expects pixels from -1 to 1."""
    config: dict[str, JsonValue] = {"constructor": constructor, "is_rescaled": is_rescaled}
    return Backbone(name=name, builder="application", weights="imagenet", config=config)


BUILT_IN = {
    backbone.name: backbone
    for backbone in (
        Backbone(
            name="resnet18",
            builder="keras_hub",
            weights="hf://timm/resnet18.a1_in1k",
            revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
            config={"architecture": "resnet18", "pretrained_cfg": IMAGENET},
        ),
        _dinov2("small", 384, "ed25f3a31f01632728cabb09d1542f84ab7b0056", "dinov2_base"),
        _dinov2("base", 768, "f9e44c814b77203eaa57a6bdbbd535f21ede1415", None),
        Backbone(
            name=WITH_TEXT,
            builder="transformer",
            weights="hf://google/siglip2-base-patch16-224",
            revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
            config={
                "model_type": "siglip",
                "text_config": {"vocab_size": 256_000},
                "vision_config": {
                    "image_size": 224,
                    "patch_size": 16,
                    "hidden_size": 768,
                    "intermediate_size": 3072,
                    "num_hidden_layers": 12,
                },
            },
            outputs=("pooled", "earlier_blocks", "patches", "text_aligned"),
            patch_size=16,
            largest_side=LARGEST_UNTILED,
            fine_tuning=TRANSFORMER_SCHEDULE,
            larger=None,
        ),
        Backbone(
            name=STUDENT,
            builder="efficientnet_lite",
            weights="hf://timm/efficientnet_lite0.ra_in1k",
            revision="29046ba6cc39eacfd5c7e6ffc1ae6188cfaa7609",
            config={"architecture": "efficientnet_lite0"},
            is_small=True,
            suits_integers=True,
        ),
        Backbone(name="convnet", builder="convnet", is_small=True),
        Backbone(name="squeezenet", builder="squeezenet", is_small=True),
        _application("mobilenet_v2", "MobileNetV2", is_rescaled=True),
        _application("xception", "Xception", is_rescaled=True),
        _application("efficientnet_b0", "EfficientNetB0", is_rescaled=False),
    )
}

LICENCES = {
    BUILT_IN[name].weights: "Apache-2.0"
    for name in ("resnet18", "dinov2_small", "dinov2_base", WITH_TEXT, STUDENT)
}
"""The licences that the publishers of the built-in weights state, by `Backbone.weights`."""


def describe(name: str) -> Backbone:
    """Describes one backbone by its name. `recipes.backbones` also finds the user's own."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not name.startswith((_PRESET_PREFIX, "hf://")):
        return Backbone(name=name, builder="classifier")
    weights = name.removeprefix(_PRESET_PREFIX)
    return published_at(weights) or Backbone(name=name, builder="keras_hub", weights=weights)


def published_at(weights: str) -> Backbone | None:
    """Returns the built-in backbone whose weights are in this `hf://` repository, if any."""
    matches = (backbone for backbone in BUILT_IN.values() if backbone.weights == weights)
    return next(matches, None) if weights.startswith("hf://") else None


def name_for_config(config: Mapping[str, JsonValue]) -> str:
    """Returns the `model.name` for a `config.json` from timm, Transformers or keras-hub."""
    keys = ("architecture", "model_type", "class_name")
    key = next((key for key in keys if config.get(key)), keys[0])
    family = [b for b in BUILT_IN.values() if key in config and b.config.get(key) == config[key]]
    if not family or "vision_config" in config:  # Its config does not tell SigLIP from SigLIP 2.
        return f"{_PRESET_PREFIX}{config.get(key) or 'unknown'}"

    def width(values: Mapping[str, JsonValue]) -> int:
        return size if isinstance(size := values.get("hidden_size"), int) else 0

    return next((b for b in family if width(config) <= width(b.config)), family[-1]).name


def check_name(name: str) -> str:
    """Returns a valid `model.name`; otherwise raises ValueError with the nearest one."""
    for part in name.split(JOINED_BY) if name != "auto" else ():
        is_own = re.fullmatch(f"({USER_BACKBONE_PREFIX})?{_IMPORT_PATH}", part)
        if describe(part).is_users_classifier and not is_own:
            nearest = difflib.get_close_matches(part.lower(), BUILT_IN, n=1)
            raise ValueError(
                (f"did you mean {nearest[0]}? Otherwise " if nearest else "")
                + f"expected auto, {', '.join(BUILT_IN)}, hf://OWNER/MODEL, preset:NAME, "
                "package.module:function or backbone:package.module:NAME"
            )
    return name

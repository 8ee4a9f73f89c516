"""Recognises a vision transformer from the `config.json` that Transformers or timm publishes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardline.records.features import EARLIER_BLOCKS, PATCHES, POOLED, TEXT_ALIGNED
from shardline.settings import catalog
from shardline.settings.catalog import Backbone

FAMILIES = "SigLIP, SigLIP 2, DINOv2, DINOv3, CLIP and ViT"

_DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    "siglip": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    "siglip2": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    "clip": {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32},
    "vit": {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
    "dinov2": {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "patch_size": 14},
    "dinov2_with_registers": {"hidden_act": "gelu", "layer_norm_eps": 1e-6},
    "dinov3_vit": {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "num_attention_heads": 6},
}
"""Transformers leaves a value out of a config if it is the default of that `model_type`."""
_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "silu")

_TIMM_NAME = re.compile(
    r"vit_(?P<size>[a-z0-9]+(_plus)?)_patch(?P<patch>\d+)(_reg4)?"
    r"(_(?P<family>dinov2|dinov3|siglip|clip))?(?P<quick>_quickgelu)?(_qkvb)?(_(?P<side>\d{3}))?"
)
_TIMM_HEADS = {
    **{"tiny": 3, "xsmall": 4, "small": 6, "small_plus": 6, "medium": 8, "betwixt": 10, "base": 12},
    **dict.fromkeys(("large", "so400m", "huge", "giant", "giantopt", "gigantic"), 16),
    "huge_plus": 20,
}
_TIMM_TANH_GELU = re.compile(r"base_patch32|large_patch16_siglip_512|so400m_patch16|giantopt")
"""The SigLIP models that timm runs with the tanh form of GELU. It gives the rest the exact one."""


class Architecture(NamedTuple):
    """What a transformer's weights do not show about it. All else follows from their shapes."""

    family: str
    heads: int
    activation: str
    """By its name in Transformers."""
    epsilon: float
    patch_size: int = 0
    side: int = catalog.USUAL_SIZE
    """The input side that it was trained at."""
    rope_base: float = 0.0
    """The base of its rotary position embedding; 0 if its positions are learnt."""


def image_tower(config: Mapping[str, Any]) -> Architecture | None:
    """Returns the architecture of a config's vision transformer; None unless it can be loaded."""
    return _from_timm(config) if "architecture" in config else _from_transformers(config, "vision")


def text_tower(config: Mapping[str, Any]) -> Architecture | None:
    """Returns the architecture of a config's text encoder; None unless it has one that is used."""
    return _from_transformers(config, "text") if config.get("model_type") == "siglip" else None


def _from_transformers(config: Mapping[str, Any], tower: str) -> Architecture | None:
    kind = str(config.get("model_type")).removesuffix("_vision_model")
    if kind not in _DEFAULTS_BY_TYPE:
        return None
    values = _DEFAULTS_BY_TYPE[kind] | dict(config.get(f"{tower}_config", config))
    patch, side = values.get("patch_size", 16), values.get("image_size", catalog.USUAL_SIZE)
    if values["hidden_act"] not in _ACTIVATIONS or not isinstance(patch + side, int):
        return None
    return Architecture(
        family=re.split("_|(?<=siglip)", kind)[0],
        heads=values.get("num_attention_heads", 12),
        activation=values["hidden_act"],
        epsilon=values["layer_norm_eps"],
        patch_size=patch,
        side=side,
        rope_base=values.get("rope_theta", 100.0) if kind == "dinov3_vit" else 0.0,
    )


def _from_timm(config: Mapping[str, Any]) -> Architecture | None:
    """timm's config has only the name of the function that builds the model."""
    name, arguments = _TIMM_NAME.fullmatch(config["architecture"]), config.get("model_args", {})
    if not name or name["size"] not in _TIMM_HEADS:
        return None
    family, size = name["family"] or "vit", name["size"]
    is_giant_dinov2 = (family, size) == ("dinov2", "giant")
    activation = "quick_gelu" if name["quick"] else "gelu"
    if is_giant_dinov2 or size.endswith("_plus"):
        activation = "silu"
    elif family == "siglip" and _TIMM_TANH_GELU.search(name[0]):
        activation = "gelu_pytorch_tanh"
    return Architecture(
        family=family,
        heads=arguments.get("num_heads", 24 if is_giant_dinov2 else _TIMM_HEADS[size]),
        activation=activation,
        epsilon=1e-5 if family in ("clip", "dinov3") else 1e-6,
        patch_size=arguments.get("patch_size", int(name["patch"])),
        side=int(name["side"] or catalog.USUAL_SIZE),
        rope_base=100.0 if family == "dinov3" else 0.0,
    )


def described_by(config: Mapping[str, Any], backbone: Backbone) -> Backbone:
    """Completes a backbone's description from its weights' config, if that is a transformer's."""
    if not (found := image_tower(config)):
        return backbone
    is_in_keras_hub = found.family == "dinov2" and "model_type" in config
    suits_large_inputs = found.family.startswith("dino")
    return backbone.model_copy(
        update={
            "builder": "dinov2" if is_in_keras_hub else "transformer",
            "outputs": (
                POOLED,
                EARLIER_BLOCKS,
                PATCHES,
                *[TEXT_ALIGNED] * bool(text_tower(config)),
            ),
            "patch_size": found.patch_size,
            "largest_side": 518 if suits_large_inputs else max(catalog.LARGEST_UNTILED, found.side),
            "fine_tuning": catalog.TRANSFORMER_SCHEDULE,
        }
    )

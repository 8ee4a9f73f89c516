"""The models that `model.name` can name. Building them is the job of `training.networks`."""

import difflib
import re
from typing import Literal

Kind = Literal["scratch", "hub", "application", "user"]

SCRATCH = ("convnet", "squeezenet")
APPLICATIONS = ("mobilenet_v2", "xception", "efficientnet_b0")
DINOV2 = {"dinov2_small": 384, "dinov2_base": 768}
"""Each with the width of its tokens."""
DINOV2_PATCH = 14
_DINOV2_SIDE = 518
USUAL_SIZE = 224
SMALL = "efficientnet_lite0"
"""The network of `model.size=small`."""
PRESETS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "dinov2_small": "hf://facebook/dinov2-small",
    "dinov2_base": "hf://facebook/dinov2-base",
    SMALL: "hf://timm/efficientnet_lite0.ra_in1k",
}
BUILT_IN = (*PRESETS, *SCRATCH, *APPLICATIONS)

_HUB_PREFIX = "preset:"


def kind(name: str) -> Kind:
    """Which builder a name belongs to."""
    if name in SCRATCH:
        return "scratch"
    if name in APPLICATIONS:
        return "application"
    return "hub" if name in PRESETS or name.startswith((_HUB_PREFIX, "hf://")) else "user"


def preset(name: str) -> str:
    """What keras-hub calls a model of the kind `hub`."""
    return PRESETS.get(name, name.removeprefix(_HUB_PREFIX))


def check_name(name: str) -> str:
    """Returns a valid `model.name`; otherwise raises with the nearest one."""
    if name == "auto" or kind(name) != "user" or re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        return name
    nearest = difflib.get_close_matches(name.lower(), BUILT_IN, n=1)
    raise ValueError(
        (f"did you mean {nearest[0]}? Otherwise " if nearest else "")
        + f"expected auto, {', '.join(BUILT_IN)}, hf://OWNER/MODEL, preset:NAME or "
        "package.module:function"
    )


def tiles_each_way(name: str, side: int) -> int:
    """DINOv2 takes a larger picture than it learnt from in tiles, whose cost follows the area."""
    return round(side / USUAL_SIZE) if name in DINOV2 and side > _DINOV2_SIDE else 1

"""What tells some models apart."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from shardline.base.errors import set_flags
from shardline.settings.schema import Affects, Settings, affects

OF_PIXELS = ("data.image_size", "data.background", "data.bit_depth")
OF_HARDWARE = ("train.accelerator", "train.replicas", "train.tpu")


def shapes_a_model(key: str) -> bool:
    """Whether a setting gives another model from the same images."""
    return key in OF_PIXELS or affects(key) in (Affects.FEATURES, Affects.MODEL)


def among(given: Sequence[Mapping[str, JsonValue]]) -> list[dict[str, JsonValue]]:
    """For each, its values of the settings that are not the same for all. Names show elsewhere."""
    defaults = Settings().by_key()
    whole = [defaults | dict(values) for values in given]
    keys = [key for key in defaults if shapes_a_model(key) and key != "model.name"]
    differing = [key for key in keys if any(values[key] != whole[0][key] for values in whole)]
    return [{key: values[key] for key in differing} for values in whole]


def shown(settings: Mapping[str, object]) -> str:
    """As `key=value` words."""
    return set_flags(settings).replace(" --set ", " ").strip()

"""Finds the settings in which several models differ."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from shardline.base.errors import set_flags
from shardline.settings.schema import Affects, Settings, affects

OF_PIXELS = ("data.image_size", "data.background", "data.bit_depth")
OF_HARDWARE = ("train.accelerator", "train.replicas", "train.tpu")


def shapes_a_model(key: str) -> bool:
    """Returns whether changing a setting gives a different model from the same images."""
    return key in OF_PIXELS or affects(key) in (Affects.FEATURES, Affects.MODEL)


def differing_settings(given: Sequence[Mapping[str, JsonValue]]) -> list[dict[str, JsonValue]]:
    """Returns, for each model's settings, its values of those that differ among the models.

    Only settings that affect a model count. `model.name` is left out, as it is shown separately.
    """
    defaults = Settings().by_key()
    complete = [defaults | dict(values) for values in given]
    keys = [key for key in defaults if shapes_a_model(key) and key != "model.name"]
    differing = [key for key in keys if any(values[key] != complete[0][key] for values in complete)]
    return [{key: values[key] for key in differing} for values in complete]


def format_settings(settings: Mapping[str, object]) -> str:
    """Formats settings as space-separated `key=value` pairs."""
    return set_flags(settings).replace(" --set ", " ").strip()

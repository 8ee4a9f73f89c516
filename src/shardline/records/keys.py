"""Every key that decides whether work is reused, and the one notion of "changed".

A key follows from content, code and resolved settings, never from paths or times. Roots store these
keys, so the same inputs must give the same key in every release.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from shardline.records import migrations
from shardline.records.base import Record
from shardline.records.datasets import FULL_DEPTH, Preprocessing
from shardline.records.logs import Basis
from shardline.records.models import Recipe
from shardline.settings import Affects, Settings, parsing, schema

_TRAINING = (Affects.SHARDS, Affects.FEATURES, Affects.MODEL, Affects.VERDICT)


def digest(*values: object) -> str:
    """A short name that depends only on the JSON form of the values."""
    text = json.dumps(values, sort_keys=True, default=Record.model_dump)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_images(images: Iterable[tuple[str, str, str]]) -> str:
    """Equal exactly when the ids, labels and splits are. They come in order of id."""
    combined = hashlib.sha256()
    for id, label, split in images:
        combined.update(f"{id}\0{label}\0{split}\0".encode())
    return combined.hexdigest()[:32]


def of_pixels(preprocessing: Preprocessing) -> str:
    """With an image's id, this decides its stored pixels."""
    return f"{preprocessing.image_size}px-{digest(preprocessing)[:8]}"


def of_features(recipe: Recipe, backbone: str, preprocessing: Preprocessing, precision: str) -> str:
    """With an image's id, this decides its features. No label, class, split or shard does.

    `backbone` names the last change that training made to the backbone, if it has made any.
    """
    if recipe.weights:  # The user's own code may then be what makes a frozen backbone.
        backbone += recipe.code
    network = (recipe.model, recipe.weights, recipe.version, backbone)
    if recipe.head == "chosen":  # Its features go beyond a summary.
        precision += " in detail"
    return digest(network, of_pixels(preprocessing), recipe.resize_mode(preprocessing), precision)


def of_weights(arrays: Iterable[Any]) -> str:
    """Names a network by the values of its weights."""
    combined = hashlib.sha256()
    for array in arrays:
        combined.update(array.tobytes())
    return combined.hexdigest()[:16]


def of_training(
    images: str, preprocessing: Preprocessing, recipe: Recipe, parent: str | None, forced_by: str
) -> str:
    """Names a training, its checkpoints and its model. `forced_by` is a forced run's id."""
    # Without defaults, so that a new field changes no key.
    chosen = migrations.recipe_as_hashed(recipe.model_dump(exclude_defaults=True))
    return digest(images, of_pixels(preprocessing), digest(chosen), parent, forced_by)


def of_deployment(settings: Settings, champion: str | None) -> str:
    """Names what Vertex AI should hold."""
    values = settings.by_key().items()
    return digest({k: v for k, v in values if schema.affects(k) is Affects.DEPLOYMENT}, champion)


def changes(before: Basis, settings: Settings, recipe: Recipe, pixels: Preprocessing) -> list[str]:
    """Why the same images would now give another result, old and new; empty if they would not.

    `recipe` and `pixels` are today's, as resolved for the hardware and the files. Whether a
    setting has changed goes by what it resolves to, so spelling out a default changes nothing.
    """
    old, new = Settings().by_key() | before.settings, settings.by_key()
    edited = [k for k in parsing.KEYS if schema.affects(k) in _TRAINING and old[k] != new[k]]
    if (
        recipe == before.recipe
        and pixels == before.preprocessing
        and not any(map(_counts_as_it_is, edited))
    ):
        return []
    named = [
        f"{key} from {_shown(old[key])} to {_shown(new[key])}"
        for key in edited
        if not _resolves_alike(key, before.recipe, recipe)
    ]
    named += _beyond_settings(before, settings, recipe, pixels, edited)
    return named or list(_resolved_differently(before.recipe, recipe))


def _counts_as_it_is(key: str) -> bool:
    """The other settings count through the images, the preprocessing or the recipe."""
    others = ("data.decode_memory_mb", "model.size", "model.small_weights", "review.")
    return schema.affects(key) is Affects.VERDICT or key.startswith(others)


def _resolves_alike(key: str, before: Recipe, now: Recipe) -> bool:
    field = key.partition(".")[2]
    return field in Recipe.model_fields and getattr(before, field) == getattr(now, field)


def _beyond_settings(
    before: Basis, settings: Settings, recipe: Recipe, pixels: Preprocessing, edited: list[str]
) -> Iterator[str]:
    if recipe.model == before.recipe.model:
        if recipe.code != before.recipe.code:
            yield f"the code of {recipe.model}"
        if recipe.weights != before.recipe.weights and "model.weights" not in edited:
            yield f"the files of model.weights={settings.model.weights}"
    if pixels.bit_depth != before.preprocessing.bit_depth and "data.bit_depth" not in edited:
        yield f"the bits in use, now {pixels.bit_depth or FULL_DEPTH}"
    if (recipe.version, pixels.version) != (before.recipe.version, before.preprocessing.version):
        yield "how this release of Shardline shards or trains"


def _resolved_differently(before: Recipe, now: Recipe) -> Iterator[str]:
    for (name, old), (_, new) in zip(before, now, strict=True):
        if old != new:
            yield f"the automatic {name.replace('_', ' ')} from {_shown(old)} to {_shown(new)}"


def _shown(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value)

"""The keys that decide whether work is reused, and the single definition of "changed".

A key depends on content, code and resolved settings, never on paths or times. Roots store these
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
from shardline.records.models import EightBitRuntime, Recipe
from shardline.settings import Affects, Settings, parsing, schema

_TRAINING = (Affects.SHARDS, Affects.FEATURES, Affects.MODEL, Affects.VERDICT)


def digest(*values: object) -> str:
    """Returns a short hash that depends only on the JSON form of the values."""
    text = json.dumps(values, sort_keys=True, default=Record.model_dump)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_images(images: Iterable[tuple[str, str, str]]) -> str:
    """Returns a hash of images' (id, label, split) triples, which must be sorted by id."""
    combined = hashlib.sha256()
    for id, label, split in images:
        combined.update(f"{id}\0{label}\0{split}\0".encode())
    return combined.hexdigest()[:32]


def of_pixels(preprocessing: Preprocessing) -> str:
    """Returns the key that, together with an image's id, determines its stored pixels."""
    return f"{preprocessing.image_size}px-{digest(preprocessing)[:8]}"


def precision_of(runtime: EightBitRuntime | None) -> str:
    """Returns the `precision` of a frozen backbone's features: in 8 bits, or with None float32."""
    return {None: "float32", "LiteRT": "8 bits"}.get(runtime, f"8 bits under {runtime}")


def of_features(recipe: Recipe, backbone: str, preprocessing: Preprocessing, precision: str) -> str:
    """Returns the key that, together with an image's id, determines its features.

    It depends on no label, class, split or shard. `backbone` identifies the last change that
    training made to the backbone, and is empty if there was none.
    """
    if recipe.weights:  # The frozen backbone may be built by the user's own code.
        backbone += recipe.code
    network = (recipe.model, recipe.weights, recipe.version, backbone)
    if recipe.head == "chosen":  # It has more features than the pooled embedding.
        precision += " in detail"
    if recipe.has_all_patches:
        precision += " with all patches"
    return digest(network, of_pixels(preprocessing), recipe.resize_mode(preprocessing), precision)


def of_weights(arrays: Iterable[Any]) -> str:
    """Returns a hash of a network's weight arrays."""
    combined = hashlib.sha256()
    for array in arrays:
        combined.update(array.tobytes())
    return combined.hexdigest()[:16]


def of_training(
    images: str, preprocessing: Preprocessing, recipe: Recipe, parent: str | None, forced_by: str
) -> str:
    """Returns the key of a training job, its checkpoints and its model.

    `images` is an `of_images` hash. `forced_by` is the run's id if the run was forced.
    """
    # Defaults are left out, so that adding a field changes no key.
    chosen = migrations.recipe_as_hashed(recipe.model_dump(exclude_defaults=True))
    return digest(images, of_pixels(preprocessing), digest(chosen), parent, forced_by)


def of_deployment(settings: Settings, champion: str | None) -> str:
    """Returns a hash of the desired state of Vertex AI: deployment settings and champion."""
    values = settings.by_key().items()
    return digest({k: v for k, v in values if schema.affects(k) is Affects.DEPLOYMENT}, champion)


def changes(before: Basis, settings: Settings, recipe: Recipe, pixels: Preprocessing) -> list[str]:
    """Returns the reasons why the same images would give a different result than `before`.

    Each reason names the old and the new value. The list is empty if nothing has changed. `recipe`
    and `pixels` are the current ones, resolved for the hardware and the files. Settings are
    compared by their resolved values, so spelling out a default changes nothing.
    """
    old, new = Settings().by_key() | before.settings, settings.by_key()
    edited = [k for k in parsing.KEYS if schema.affects(k) in _TRAINING and old[k] != new[k]]
    if (
        recipe == before.recipe
        and pixels == before.preprocessing
        and not any(map(_counts_directly, edited))
    ):
        return []
    reasons = [
        f"{key} from {_format_value(old[key])} to {_format_value(new[key])}"
        for key in edited
        if not _resolves_to_same_value(key, before.recipe, recipe)
    ]
    reasons += _changes_outside_settings(before, settings, recipe, pixels, edited)
    return reasons or list(_automatic_changes(before.recipe, recipe))


def _counts_directly(key: str) -> bool:
    """Returns whether any edit of this setting counts as a change.

    Other settings count only through their effect on the images, preprocessing or recipe.
    """
    others = ("data.decode_memory_mb", "model.size", "model.small_weights", "review.")
    return schema.affects(key) is Affects.VERDICT or key.startswith(others)


def _resolves_to_same_value(key: str, before: Recipe, now: Recipe) -> bool:
    field = key.partition(".")[2]
    return field in Recipe.model_fields and getattr(before, field) == getattr(now, field)


def _changes_outside_settings(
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


def _automatic_changes(before: Recipe, now: Recipe) -> Iterator[str]:
    for (name, old), (_, new) in zip(before, now, strict=True):
        if old != new:
            yield (
                f"the automatic {name.replace('_', ' ')} "
                f"from {_format_value(old)} to {_format_value(new)}"
            )


def _format_value(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value)

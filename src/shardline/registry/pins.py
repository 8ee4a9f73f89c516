"""Pinned models, which are never pruned. A model is pinned for as long as it has a file here."""

import re
from collections.abc import Collection

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError
from shardline.datasets import dataset as datasets
from shardline.records import layout, store
from shardline.records.answers import Pinning
from shardline.records.base import now
from shardline.records.logs import Pin
from shardline.registry import models

_FOLDER = "registry/pins"


def pinned(root: str) -> list[str]:
    """Returns the ids of the pinned models. It reads no file, so a damaged pin still holds."""
    names = storage.children(storage.join(root, _FOLDER))
    return [m[1] for name in names if (m := re.fullmatch(rf"({layout.MODEL_ID})\.json", name))]


def with_datasets(root: str, ids: Collection[str]) -> list[str]:
    """Returns the pinned models that keep any of the datasets with these ids."""
    found = filter(None, (models.find(root, id) for id in pinned(root)))
    return [one.id for one in found if datasets.replacements(root, one.card.dataset)[-1] in ids]


def pin(root: str, typed_id: str, reason: str) -> Pinning:
    """Pins a model, and with it the dataset that it was trained and tested on."""
    model = models.load(root, typed_id)
    if model.id not in pinned(root):
        record = Pin(who=machine.user(), reason=reason, time=now())
        store.write(root, f"{_FOLDER}/{model.id}.json", record)
    dataset = datasets.find(root, model.card.dataset)
    return Pinning(model=model.id, dataset=dataset and dataset.id, pinned=pinned(root))


def unpin(root: str, typed_id: str) -> Pinning:
    """Lets a model be pruned again."""
    if (id := layout.resolve_id(root, "model", typed_id)) not in pinned(root):
        raise InputError(f"Model {id} is not pinned. `shardline status` lists those that are.")
    storage.delete(storage.join(root, f"{_FOLDER}/{id}.json"))
    return Pinning(model=id, dataset=None, pinned=pinned(root))


def lost_images(id: str) -> str:
    """Returns the warning that erasing takes images from a pinned model's dataset."""
    return (
        f"Erasing wins over the pin on model {id}: its dataset loses images, so its score may "
        "change."
    )

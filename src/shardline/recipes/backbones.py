"""Finds the descriptions of the backbones that a `model.name` stands for."""

from shardline.base.errors import InputError
from shardline.recipes import user_code
from shardline.settings import catalog
from shardline.settings.catalog import Backbone


def of_name(name: str) -> list[Backbone]:
    """Describes each backbone of a name. `backbone:module:NAME` imports the user's module."""
    backbones = list(map(_describe_one, name.split(catalog.JOINED_BY)))
    for backbone in backbones if len(backbones) > 1 else ():
        if not backbone.weights:
            raise InputError(
                f"model.name lists {backbone.name}, but only pretrained ones can join."
            )
    return backbones


def _describe_one(name: str) -> Backbone:
    if not name.startswith(catalog.USER_BACKBONE_PREFIX):
        return catalog.describe(name)
    found = user_code.load(name.removeprefix(catalog.USER_BACKBONE_PREFIX))
    if not isinstance(found, Backbone):
        raise InputError(f"model.name={name} should name a shardline.settings.catalog.Backbone.")
    return found

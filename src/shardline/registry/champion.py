"""The champion is the last entry of one numbered, create-only log."""

import itertools
from typing import NamedTuple

from shardline.base.errors import DamagedError, InputError, ShardlineError, repair_advice
from shardline.records import logs
from shardline.records.logs import ChampionEntry
from shardline.registry import models


class Current(NamedTuple):
    """The champion, and the number of the log's last entry; 0 before the first promotion."""

    model: str | None
    number: int


def current(root: str) -> Current:
    """Whoever appends to the log names this number, so that no change goes unseen."""
    log = logs.champions(root)
    number = log.length()
    entry = next(log.newest_first(number), None)
    return Current(entry.model if entry else None, number)


def history(root: str) -> list[ChampionEntry]:
    """Every entry, oldest first."""
    return list(logs.champions(root).newest_first())[::-1]


def succession(root: str) -> list[ChampionEntry]:
    """The promotions that nothing has undone, the champion's last."""
    standing: list[ChampionEntry] = []
    for entry in history(root):
        if entry.action == "promote":
            standing.append(entry)
        else:
            standing = [earlier for earlier in standing if earlier.model != entry.replaces]
    return standing


def rolled_back(root: str) -> set[str | None]:
    """The models that are never promoted automatically again."""
    return {entry.replaces for entry in history(root) if entry.action == "rollback"}


def rollbacks_in_force(root: str) -> list[str]:
    """Returns the models that have been rolled back since the last promotion."""
    since = itertools.takewhile(
        lambda e: e.action != "promote", logs.champions(root).newest_first()
    )
    return [entry.replaces for entry in since if entry.action == "rollback" and entry.replaces]


def promotion(root: str) -> ChampionEntry:
    """The one that made the champion, which has what it hands on. There must be a champion."""
    standing = succession(root)
    return standing[-1] if standing else history(root)[-1]


def model(root: str, id: str | None) -> models.Model | None:
    """A model that the log names. One that is missing or damaged is an error, never no champion."""
    try:
        return models.read(root, id).require_whole() if id else None
    except DamagedError as error:
        raise ShardlineError(
            f"Champion {id} in {root} cannot be used: {error.file} {error.problem}.\n"
            f"Restore it from a backup; or {repair_advice(root)}"
        ) from error


def or_named(root: str, typed_id: str | None) -> models.Model:
    """The model that the user named, or else the champion. It is whole."""
    if typed_id is not None:
        return models.load(root, typed_id)
    if found := model(root, current(root).model):
        return found
    raise InputError(
        f"There is no champion in {root}. Make one with `shardline run SOURCE`, or name a "
        "trained model with --model."
    )

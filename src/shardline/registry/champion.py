"""Reads the champion, which is named by the last entry of a numbered, create-only log."""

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
    """Returns the champion and the number of the log's last entry.

    A writer passes that number to `Log.append_after`, so that a concurrent change is detected.
    """
    log = logs.champions(root)
    number = log.length()
    entry = next(log.newest_first(number), None)
    return Current(entry.model if entry else None, number)


def history(root: str) -> list[ChampionEntry]:
    """Returns all entries of the champion log, oldest first."""
    return list(logs.champions(root).newest_first())[::-1]


def succession(root: str) -> list[ChampionEntry]:
    """Returns the promotions that have not been undone, oldest first. The champion's is last."""
    in_force: list[ChampionEntry] = []
    for entry in history(root):
        if entry.action == "promote":
            in_force.append(entry)
        else:
            in_force = [earlier for earlier in in_force if earlier.model != entry.replaces]
    return in_force


def rolled_back(root: str) -> set[str | None]:
    """Returns the models that were ever rolled back, which are never promoted automatically."""
    return {entry.replaces for entry in history(root) if entry.action == "rollback"}


def rollbacks_in_force(root: str) -> list[str]:
    """Returns the models that have been rolled back since the last promotion."""
    since = itertools.takewhile(
        lambda e: e.action != "promote", logs.champions(root).newest_first()
    )
    return [entry.replaces for entry in since if entry.action == "rollback" and entry.replaces]


def promotion(root: str) -> ChampionEntry:
    """Returns the entry that promoted the champion, which holds the values to carry forward.

    The root must have a champion.
    """
    in_force = succession(root)
    return in_force[-1] if in_force else history(root)[-1]


def model(root: str, id: str | None) -> models.Model | None:
    """Returns a model that the champion log names, or None if `id` is None.

    A missing or damaged model raises ShardlineError, and is never treated as "no champion".
    """
    try:
        return models.read(root, id).require_whole() if id else None
    except DamagedError as error:
        raise ShardlineError(
            f"Champion {id} in {root} cannot be used: {error.file} {error.problem}.\n"
            f"Restore it from a backup; or {repair_advice(root)}"
        ) from error


def named_or_champion(root: str, typed_id: str | None) -> models.Model:
    """Returns the model that the user named, or else the champion, after verifying its files."""
    if typed_id is not None:
        return models.load(root, typed_id)
    if found := model(root, current(root).model):
        return found
    raise InputError(
        f"There is no champion in {root}. Make one with `shardline run SOURCE`, or name a "
        "trained model with --model. `shardline predict PATH --classes A,B` needs no model."
    )

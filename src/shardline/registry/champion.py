"""Reads the champion, which is named by the last entry of a numbered, create-only log."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shardline.base.errors import DamagedError, InputError, ShardlineError, repair_advice
from shardline.records import logs
from shardline.records.base import seconds_of
from shardline.records.logs import ChampionEntry
from shardline.registry import models

_CLOCK_ERROR_SECONDS = 7 * 86_400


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


def in_force(root: str) -> Iterator[ChampionEntry]:
    """Yields the promotions that have not been undone, newest first. The champion's is first."""
    undone = set()
    for entry in logs.champions(root).newest_first():
        if entry.action != "promote":
            undone.add(entry.replaces)
        elif entry.model not in undone:
            yield entry


def was_rolled_back(model: models.Model) -> bool:
    """Returns whether a model was ever rolled back, and so is never promoted automatically."""
    for entry in logs.champions(model.root).newest_first():
        if entry.action == "rollback" and entry.replaces == model.id:
            return True
        if seconds_of(entry.time) < seconds_of(model.card.created) - _CLOCK_ERROR_SECONDS:
            break
    return False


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
    return next(in_force(root), None) or next(logs.champions(root).newest_first())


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

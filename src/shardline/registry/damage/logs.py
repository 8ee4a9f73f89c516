"""Damage to the entries of the logs."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import pydantic
import pydantic_core

from shardline import storage
from shardline.errors import DamagedError
from shardline.records import logs
from shardline.records.history import ChampionEntry, Entry, Gap
from shardline.records.logs import Log
from shardline.registry import journal, models
from shardline.registry.damage.finding import FROM_SPARE, Finding, Quarantine, check


def find(root: str) -> Iterator[Finding]:
    """Every number up to each log's last."""
    champions, promotions = logs.champions(root), _promotions(root)
    for number in range(1, max([champions.length(), *promotions]) + 1):
        repair = partial(_repair_champion_entry, champions, number, promotions.get(number))
        yield from check(partial(champions.read, number), repair)
    others: tuple[Log[Any], ...] = (logs.baselines(root), logs.datasets(root), logs.models(root))
    for log in others:
        for number in range(1, log.length() + 1):
            yield from check(partial(log.read, number), partial(_repair, log, number))


def _promotions(root: str) -> dict[int, ChampionEntry]:
    """The entries that runs say they wrote."""
    entries = {}
    for run in journal.every(root):
        ending, evaluation = run.result(journal.PROMOTE), run.result(journal.EVALUATE)
        if ending and ending.status == "promoted" and evaluation and _is_sealed_well(run):
            number = evaluation.verdict.champion_entry + 1
            entry = ChampionEntry.from_verdict(evaluation.verdict, ending.model, run.id)
            entries[number] = entry.replace(
                number=number, time=run.read_outcome(journal.PROMOTE).time
            )
    return entries


def _is_sealed_well(run: journal.StoredRun) -> bool:
    with contextlib.suppress(DamagedError):
        run.read_outcome(journal.EVALUATE, check_seal=True)
        return bool(run.read_outcome(journal.PROMOTE, check_seal=True))
    return False


def _repair(log: Log[Any], number: int, quarantine: Quarantine) -> str:
    if quarantine.restore_from_spare(log.file(number), Entry):
        return FROM_SPARE
    quarantine.take(log.file(number))
    log.put(Gap(gap="lost", number=number))
    return "Set aside; the log goes on without it."


def _repair_champion_entry(
    log: Log[ChampionEntry], number: int, from_run: ChampionEntry | None, quarantine: Quarantine
) -> str:
    if quarantine.restore_from_spare(log.file(number), Entry):
        return FROM_SPARE
    if entry := from_run or _from_its_start(log, number):
        quarantine.take(log.file(number))
        log.put(entry)
        return f"Restored from {f'run {entry.run}' if from_run else 'the part that was left'}."
    advice = "Check the champion with `shardline status`; `shardline promote ID` changes it."
    return f"{_repair(log, number, quarantine)} {advice}"


def _from_its_start(log: Log[ChampionEntry], number: int) -> ChampionEntry | None:
    """An entry that is cut short may still name its action and its models, which come first."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, pydantic.ValidationError):
        data = storage.read(storage.join(log.root, log.file(number)))
        left = pydantic_core.from_json(data, allow_partial=True)
        defaults = {"run": None, "reason": "Restored by a repair."}
        entry = ChampionEntry.model_validate(defaults | left | {"number": number})
        is_complete = entry.action == "promote" or entry.replaces
        if is_complete and entry.model and models.is_whole(log.root, entry.model):
            return entry
    return None

"""Logs whose last word names something that is gone."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.errors import DamagedError
from shardline.records import logs
from shardline.records.history import ChampionEntry, Gap
from shardline.records.logs import Log
from shardline.registry import champion, models
from shardline.registry.damage.finding import Finding, Quarantine, check


def find(root: str) -> Iterator[Finding]:
    """Older entries may name what has been pruned. A log that cannot be read is passed over."""
    with contextlib.suppress(DamagedError):
        if id := champion.current(root).model:
            yield from check(partial(models.read, root, id), partial(_withdraw, id), [id])
    with contextlib.suppress(DamagedError):
        yield from _in_newest(logs.datasets(root), lambda entry: datasets.read(root, entry.dataset))
    with contextlib.suppress(DamagedError):
        yield from _in_newest(logs.models(root), lambda entry: models.read(root, entry.model))
    with contextlib.suppress(DamagedError):
        if last := logs.baselines(root).last():

            def read() -> None:
                datasets.read(root, last.dataset)
                listings.read_stored(root, last.listing)

            yield from check(read, _forget_baseline, [last.run])


def _in_newest(log: Log[Any], read: Callable[[Any], object]) -> Iterator[Finding]:
    def repair(_: Quarantine) -> str:
        for entry in log.newest_first():
            with contextlib.suppress(DamagedError):
                read(entry)
                log.append(entry)
                return f"The newest of the {log.name} that are left takes its place."
        log.append(Gap(gap="voids_earlier"))
        return f"There are no {log.name} left; the next run makes one."

    if newest := log.last():
        yield from check(partial(read, newest), repair)


def _withdraw(id: str, quarantine: Quarantine) -> str:
    root = quarantine.root
    current, log = champion.current(root), logs.champions(root)
    candidates = [current.model, *(entry.model for entry in reversed(champion.succession(root)))]
    lost, successor = [id], None
    for candidate in dict.fromkeys(filter(None, candidates)):
        if models.is_whole(root, candidate):
            successor = candidate
            break
        lost.append(candidate)
    for model in dict.fromkeys(lost):
        reason = f"Model {model} is damaged or gone."
        log.append(
            ChampionEntry(
                action="withdraw", model=successor, replaces=model, run=None, reason=reason
            )
        )
    _forget_baseline(quarantine)
    outcome = f"the champion is {successor}" if successor else "there is no champion"
    return f"Model {id} is withdrawn, and {outcome}. The next run trains or judges again."


def _forget_baseline(quarantine: Quarantine) -> str:
    if logs.baselines(quarantine.root).last():
        logs.baselines(quarantine.root).append(Gap(gap="voids_earlier"))
    return 'The next run will not end "unchanged", and makes again what is gone.'

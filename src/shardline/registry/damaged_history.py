"""Finds and repairs damage to run journals and to the logs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pydantic
import pydantic_core

from shardline import storage
from shardline.base.errors import DamagedError, MissingError
from shardline.datasets import dataset as datasets
from shardline.datasets import listing as listings
from shardline.records import logs, migrations, roots, store
from shardline.records.logs import ChampionEntry, Entry, Gap, Log
from shardline.records.runs import RunRequest
from shardline.registry import champion, history, journal, models
from shardline.registry.journal import Step, StoredRun
from shardline.registry.quarantine import FROM_BACKUP, Finding, Quarantine, check

_RECENT_ENTRIES = 8


def find_in_runs(root: str) -> Iterator[Finding]:
    """Yields the damage to the root marker, and to each run's records and reports."""
    if storage.exists(storage.join(root, roots.MARKER_FILE)) or not migrations.predates_marker(
        root
    ):
        yield from check(
            partial(store.read, root, roots.MARKER_FILE, roots.Marker), _rewrite_marker
        )
    runs = journal.all_runs(root)
    damaged = storage.overlapped(root, lambda run: any(_find_in_run(run)), runs)
    for run in itertools.compress(runs, damaged):
        yield from _find_in_run(run)  # Afresh, since each repair changes what is found next.


def _find_in_run(run: StoredRun) -> Iterator[Finding]:
    read = partial(store.read, run.root, run.file("run.json"), RunRequest)
    yield from check(read, partial(_replace_request, run), [run.id])
    for step in journal.RECORDS:
        yield from _find_in_step(run, step)


def _find_in_step(run: StoredRun, step: Step[Any]) -> Iterator[Finding]:
    def read() -> None:
        try:
            run.read_outcome(step, check_checksum=True)
        except MissingError:
            if step.name in run.request.recorded:
                raise

    if findings := check(read, partial(_discard_step, run, step), [run.id]):
        yield from findings
    elif run.result(step):
        for file, checksum in run.read_outcome(step).crc32c.items():
            verify = partial(store.require_checksums, run.root, {file: checksum})
            yield from check(verify, partial(_discard_report, run, step, file), [run.id])


def _rewrite_marker(quarantine: Quarantine) -> str:
    quarantine.take(roots.MARKER_FILE)
    roots.mark(quarantine.root)
    # The marker also holds the root's permissions. Recover them from the `runs` folder.
    roots.match_privacy_of_source(quarantine.root, storage.join(quarantine.root, "runs"))
    return "Written again."


def _replace_request(run: StoredRun, quarantine: Quarantine) -> str:
    quarantine.take(run.file("run.json"))
    store.write(run.root, run.file("run.json"), run.request)
    return "Set aside, and written again from what could be read; its settings may be lost."


def _discard_step(run: StoredRun, step: Step[Any], quarantine: Quarantine) -> str:
    quarantine.take(run.file(f"{step.name}.json"))
    request = store.read(run.root, run.file("run.json"), RunRequest)
    recorded = [name for name in request.recorded if name != step.name]
    changed = request.replace(recorded=recorded, lost=[*request.lost, step.name])
    store.write(run.root, run.file("run.json"), changed)
    return "Set aside; the run stays in the history without it."


def _discard_report(run: StoredRun, step: Step[Any], file: str, quarantine: Quarantine) -> str:
    quarantine.take(file)
    outcome = run.read_outcome(step)
    others = {name: checksum for name, checksum in outcome.crc32c.items() if name != file}
    run.record(step, outcome.replace(crc32c=others))
    return f"Set aside; `shardline {step.name}` writes a new report."


def find_in_logs(root: str, only_recent: bool = False) -> Iterator[Finding]:
    """Yields the damaged or missing entries of every log, up to each log's last number.

    With `only_recent` it checks the last few entries, which takes no longer as the logs grow.
    """

    def numbers(last: int) -> range:
        return range(max(1, last + 1 - _RECENT_ENTRIES) if only_recent else 1, last + 1)

    runs = (
        history.recent_runs(root, count=_RECENT_ENTRIES) if only_recent else journal.all_runs(root)
    )
    champions, promotions = logs.champions(root), _promotions_from_runs(runs)
    for number in numbers(max([champions.length(), *promotions])):
        repair = partial(_repair_champion_entry, champions, number, promotions.get(number))
        yield from check(partial(champions.read, number), repair)
    others: tuple[Log[Any], ...] = (
        logs.baselines(root),
        logs.datasets(root),
        logs.models(root),
        logs.decisions(root),
        logs.erasures(root),
        logs.exports(root),
    )
    for log, length in zip(others, storage.overlapped(root, Log.length, others), strict=True):
        for number in numbers(length):
            yield from check(partial(log.read, number), partial(_repair_entry, log, number))


def _promotions_from_runs(runs: list[StoredRun]) -> dict[int, ChampionEntry]:
    """Returns the champion log entries that the runs' records imply, by entry number."""
    entries = {}
    for run in runs:
        if (
            (promotion := run.result(journal.PROMOTE))
            and promotion.status == "promoted"
            and (evaluation := run.result(journal.EVALUATE))
            and _has_valid_checksums(run)
        ):
            number = evaluation.verdict.champion_entry + 1
            entry = ChampionEntry.from_verdict(evaluation.verdict, promotion.model, run.id)
            entries[number] = entry.replace(
                number=number, time=run.read_outcome(journal.PROMOTE).time
            )
    return entries


def _has_valid_checksums(run: journal.StoredRun) -> bool:
    with contextlib.suppress(DamagedError):
        run.read_outcome(journal.EVALUATE, check_checksum=True)
        return bool(run.read_outcome(journal.PROMOTE, check_checksum=True))
    return False


def _repair_entry(log: Log[Any], number: int, quarantine: Quarantine) -> str:
    if quarantine.restore_from_backup(log.file(number), Entry):
        return FROM_BACKUP
    quarantine.take(log.file(number))
    log.put(Gap(gap="lost", number=number))
    return "Set aside; the log goes on without it."


def _repair_champion_entry(
    log: Log[ChampionEntry], number: int, from_run: ChampionEntry | None, quarantine: Quarantine
) -> str:
    if quarantine.restore_from_backup(log.file(number), Entry):
        return FROM_BACKUP
    if entry := from_run or _recover_truncated_entry(log, number):
        quarantine.take(log.file(number))
        log.put(entry)
        return f"Restored from {f'run {entry.run}' if from_run else 'the part that was left'}."
    advice = "Check the champion with `shardline status`; `shardline promote ID` changes it."
    return f"{_repair_entry(log, number, quarantine)} {advice}"


def _recover_truncated_entry(log: Log[ChampionEntry], number: int) -> ChampionEntry | None:
    """Recovers a truncated champion entry from its start, which has the action and the models."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, pydantic.ValidationError):
        data = storage.read(storage.join(log.root, log.file(number)))
        left = pydantic_core.from_json(data, allow_partial=True)
        defaults = {"run": None, "reason": "Restored by a repair."}
        entry = ChampionEntry.model_validate(defaults | left | {"number": number})
        is_complete = entry.action == "promote" or entry.replaces
        if is_complete and entry.model and models.is_whole(log.root, entry.model):
            return entry
    return None


def find_in_references(root: str) -> Iterator[Finding]:
    """Yields a finding for each log whose newest entry names something damaged or missing.

    Older entries are not checked, since they may name what has been pruned. A log that cannot be
    read is skipped.
    """
    with contextlib.suppress(DamagedError):
        if id := champion.current(root).model:
            yield from check(partial(models.read, root, id), partial(_withdraw, id), [id])
    with contextlib.suppress(DamagedError):
        yield from _find_in_newest_entry(
            logs.datasets(root), lambda entry: datasets.read(root, entry.dataset)
        )
    with contextlib.suppress(DamagedError):
        yield from _find_in_newest_entry(
            logs.models(root), lambda entry: models.read(root, entry.model)
        )
    with contextlib.suppress(DamagedError):
        if last := logs.baselines(root).last():

            def read() -> None:
                datasets.read(root, last.dataset)
                listings.read_stored(root, last.listing)

            yield from check(read, _forget_baseline, [last.run])


def _find_in_newest_entry(log: Log[Any], read: Callable[[Any], object]) -> Iterator[Finding]:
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
    candidates = [current.model, *(entry.model for entry in champion.in_force(root))]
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

"""Damage to the marker, and to the journals of runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from shardline import storage
from shardline.errors import MissingError
from shardline.records import migrations, store
from shardline.records.runs import RunRequest
from shardline.registry import journal
from shardline.registry.damage.finding import Finding, Quarantine, check
from shardline.registry.journal import Step, StoredRun
from shardline.roots import marker, privacy


def find(root: str) -> Iterator[Finding]:
    """Every record and report of every run."""
    if storage.exists(storage.join(root, marker.FILE)) or not migrations.predates_marker(root):
        yield from check(partial(store.read, root, marker.FILE, marker.Marker), _mark_again)
    for run in journal.every(root):
        read = partial(store.read, root, run.file("run.json"), RunRequest)
        yield from check(read, partial(_replace_request, run), [run.id])
        for step in journal.RECORDS:
            yield from _in_step(run, step)


def _in_step(run: StoredRun, step: Step[Any]) -> Iterator[Finding]:
    def read() -> None:
        try:
            run.read_outcome(step, check_seal=True)
        except MissingError:
            if step.name in run.request.recorded:
                raise

    if findings := check(read, partial(_give_up_step, run, step), [run.id]):
        yield from findings
    elif run.result(step):
        for file, checksum in run.read_outcome(step).crc32c.items():
            verify = partial(store.require_checksums, run.root, {file: checksum})
            yield from check(verify, partial(_give_up_report, run, step, file), [run.id])


def _mark_again(quarantine: Quarantine) -> str:
    quarantine.take(marker.FILE)
    marker.mark(quarantine.root)
    # The marker also says how private the root is, and the runs have been closed as far.
    privacy.match_source(quarantine.root, storage.join(quarantine.root, "runs"))
    return "Written again."


def _replace_request(run: StoredRun, quarantine: Quarantine) -> str:
    quarantine.take(run.file("run.json"))
    store.write(run.root, run.file("run.json"), run.request)
    return "Set aside, and written again from what could be read; its settings may be lost."


def _give_up_step(run: StoredRun, step: Step[Any], quarantine: Quarantine) -> str:
    quarantine.take(run.file(f"{step.name}.json"))
    request = store.read(run.root, run.file("run.json"), RunRequest)
    recorded = [name for name in request.recorded if name != step.name]
    changed = request.replace(recorded=recorded, lost=[*request.lost, step.name])
    store.write(run.root, run.file("run.json"), changed)
    return "Set aside; the run stays in the history without it."


def _give_up_report(run: StoredRun, step: Step[Any], file: str, quarantine: Quarantine) -> str:
    quarantine.take(file)
    outcome = run.read_outcome(step)
    others = {name: checksum for name, checksum in outcome.crc32c.items() if name != file}
    run.record(step, outcome.replace(crc32c=others))
    return f"Set aside; `shardline {step.name}` writes a new report."

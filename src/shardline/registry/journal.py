"""A run's journal: `runs/ID/` holds the request, and each step's result or typed error.

Reading here tolerates damage, so that one damaged run blocks no other. `verify` is strict.
"""

import contextlib
import functools
import os
import posixpath
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Concatenate, Generic, ParamSpec

from shardline import storage
from shardline.base import machine, progress, signals
from shardline.base.errors import DamagedError, InputError
from shardline.imaging import libraries
from shardline.records import keys, layout, roots, store
from shardline.records.base import Failure, Record, now
from shardline.records.evaluations import AuditResult, DriftResult
from shardline.records.runs import (
    Command,
    EvaluateResult,
    PromoteResult,
    Result,
    RunCounter,
    RunRequest,
    ScanResult,
    ShardResult,
    StepOutcome,
    TrainResult,
)
from shardline.settings import Settings, parsing
from shardline.storage import globs
from shardline.table import filenames

Arguments = ParamSpec("Arguments")

COUNTER_FILE = "cache/runs.json"

_OUR_ID = r"[0-9]{8}-[0-9]{6}-[0-9a-f]{4}\Z|-[0-9a-f]{6}\Z"
"""A pattern that matches the end of the ids that `new_id` and `id_for` return."""


@dataclass(frozen=True)
class Step(Generic[Result]):
    """A step's name, and the type of its result."""

    name: str
    result_type: type[Result]


SCAN = Step("scan", ScanResult)
SHARD = Step("shard", ShardResult)
TRAIN = Step("train", TrainResult)
EVALUATE = Step("evaluate", EvaluateResult)
PROMOTE = Step("promote", PromoteResult)
AUDIT = Step("audit", AuditResult)
DRIFT = Step("drift", DriftResult)
PIPELINE = Step("pipeline", Record)
"""A pseudo-step that holds a failure which no real step could record."""

STEPS = tuple(step.name for step in (SCAN, SHARD, TRAIN, EVALUATE, PROMOTE))
RECORDS: tuple[Step[Any], ...] = (SCAN, SHARD, TRAIN, EVALUATE, PROMOTE, AUDIT, DRIFT, PIPELINE)


@dataclass(frozen=True)
class StoredRun:
    """A past or current run, as stored. Its settings need not be valid in this release."""

    root: str
    id: str
    request: RunRequest

    def file(self, name: str) -> str:
        """Returns the path of one of the run's files, relative to the root."""
        return f"runs/{self.id}/{name}"

    def path(self, name: str) -> str:
        """Returns the full path of one of the run's files."""
        return storage.join(self.root, self.file(name))

    def read_outcome(
        self, step: Step[Result], *, check_checksum: bool = False
    ) -> StepOutcome[Result]:
        """Reads a step's outcome.

        Raises DamagedError if it is damaged, or the subclass MissingError if the step has not
        ended.
        """
        kind = StepOutcome[step.result_type]  # type: ignore[name-defined]
        return store.read(
            self.root, self.file(f"{step.name}.json"), kind, check_checksum=check_checksum
        )

    def result(self, step: Step[Result]) -> Result | None:
        """Returns a step's result, or None unless it has succeeded and its record is readable."""
        with contextlib.suppress(DamagedError):
            return self.read_outcome(step).result
        return None

    def failure(self, step: Step[Result]) -> Failure | None:
        """Returns the error of the step's last attempt, if it failed and recorded one."""
        with contextlib.suppress(DamagedError):
            return self.read_outcome(step).error
        return None

    def record(self, step: Step[Result], outcome: StepOutcome[Result]) -> None:
        """Stores a step's outcome, and then adds the step to the request's `recorded` list."""
        store.write(self.root, self.file(f"{step.name}.json"), outcome)
        with contextlib.suppress(OSError, DamagedError):  # The step's own record is committed.
            request = store.read(self.root, self.file("run.json"), RunRequest)
            recorded = sorted({*request.recorded, step.name})
            store.write(self.root, self.file("run.json"), request.replace(recorded=recorded))

    def replace_report(self, name: str, content: bytes) -> None:
        """Replaces one of the run's files, and its checksum in the record of the step that made it.

        The record has no checksum for the file meanwhile, so a kill leaves nothing damaged.
        """
        file, listing = self.file(name), {}
        for record in (self.file(f"{step.name}.json") for step in RECORDS):
            with contextlib.suppress(DamagedError):
                values = store.read_json(self.root, record)
                if isinstance(checksums := values.get("crc32c"), dict) and file in checksums:
                    del checksums[file]
                    store.write_json(self.root, record, values)
                    listing[record] = values, checksums
        storage.write(self.path(name), content)
        for record, (values, checksums) in listing.items():
            checksums[file] = storage.crc32c(self.path(name))
            store.write_json(self.root, record, values)


@dataclass(frozen=True)
class Run(StoredRun):
    """A run that this process takes part in."""

    settings: Settings
    writes: bool = True
    """Whether this process writes records. In a multi-host job, only the chief does."""

    @contextlib.contextmanager
    def recording_errors(self, step: Step[Result]) -> Iterator[None]:
        """Records an exception in the block as the step's outcome, and re-raises it."""
        try:
            yield
        except BaseException as error:
            if self.writes:
                with contextlib.suppress(OSError):  # The error may be that the disk is full.
                    self.record(step, StepOutcome(error=Failure.from_error(error), time=now()))
            raise


def recorded(
    step: Step[Result],
) -> Callable[
    [Callable[Concatenate[Run, Arguments], Result]], Callable[Concatenate[Run, Arguments], Result]
]:
    """Returns a decorator that makes a function a step, and journals its result or error."""

    def decorate(
        function: Callable[Concatenate[Run, Arguments], Result],
    ) -> Callable[Concatenate[Run, Arguments], Result]:
        @functools.wraps(function)
        def call(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            progress.begin(step.name)
            signals.stop_with_command()
            libraries.claim_process()
            started = time.monotonic()
            with run.recording_errors(step):
                result = function(run, *args, **kwargs)
                if run.writes:
                    run.record(
                        step, _success_outcome(run, step, result, time.monotonic() - started)
                    )
            return result

        return call

    return decorate


def _success_outcome(
    run: Run, step: Step[Result], result: Result, seconds: float
) -> StepOutcome[Result]:
    reports = (file for file in result.paths().values() if file.startswith(run.file("")))
    kind = StepOutcome[step.result_type]  # type: ignore[name-defined]
    return kind(
        result=result,
        seconds=round(seconds, 2),
        crc32c={file: storage.crc32c(storage.join(run.root, file)) for file in reports},
        time=now(),
    )


def what_a_retry_does(force: bool) -> str:
    """Returns the sentence that ends every message about interrupted work."""
    if force:
        return "Shards are kept, but --force trains from the start each time."
    return "The same command resumes from there."


def new_id() -> str:
    """Returns a new run id. Ids sort by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def is_valid_id(id: str) -> bool:
    """Returns whether a text can be a run's id, and so the name of its folder."""
    return bool(re.fullmatch(r"\w[\w.-]*", id))


def id_for(job: str) -> str:
    """Returns a run id for a pipeline job that was given none; empty if `job` is empty.

    The id ends in a hash of `job`, because scheduled jobs may share a name.
    """
    name = re.sub(r"[^\w.-]", "-", job.rpartition(" ")[0] or job)[:48].lstrip(".-") or "job"
    return job and f"{name}-{keys.digest(job)[:6]}"


def start(
    root: str,
    command: Command,
    settings: Settings,
    *,
    id: str = "",
    source: str = "",
    force: bool = False,
    writes: bool = True,
) -> Run:
    """Starts a run: checks and marks the root, and writes the run's request."""
    if id and not is_valid_id(id):
        raise InputError(f"A run's id holds letters, digits, '.', '_' and '-'; got {id!r}.")
    root, source = storage.absolute(root), source and storage.absolute(source)
    require_usable_root(root, source)
    request = RunRequest(
        command=command,
        source=source,
        force=force,
        given=settings.model_dump(mode="json", exclude_unset=True),
        settings=settings.model_dump(mode="json"),
        time=now(),
        recorded=[],
    )
    id = id or new_id()
    if writes:
        roots.mark(root)
        roots.match_privacy_of_source(root, source)
        request = request.replace(number=_number_for(root, command))
        store.write(root, f"runs/{id}/run.json", request)
    return Run(root, id, request, settings, writes)


def _number_for(root: str, command: Command) -> int:
    """Returns a new run's number. A whole pipeline increments it; a single step reuses the last."""
    try:
        number = store.read(root, COUNTER_FILE, RunCounter).number
    except DamagedError:
        number = max((run.request.number for run in all_runs(root)), default=0)
    if command == "run":
        store.write(root, COUNTER_FILE, RunCounter(number=(number := number + 1)))
    return number


def join_or_start(
    root: str, id: str, command: Command, settings: Mapping[str, object], source: str = ""
) -> Run:
    """Returns a component's run: the one that scan started, or a new one if there is none."""
    root = storage.absolute(root)
    request = store.read_if_present(root, f"runs/{id}/run.json", RunRequest) if id else None
    if request is None:
        return start(root, command, parsing.build(settings), id=id, source=source)
    run = Run(root, id, request, parsing.build(request.given))
    if settings and parsing.build(settings) != run.settings:
        raise InputError(f"Run {id} already has other settings. Give `run_id` or `settings`.")
    return run


def find(root: str, id: str) -> StoredRun | None:
    """Returns the run with this id, if any. A damaged request is rebuilt from the run's files."""
    try:
        request = store.read(root, f"runs/{id}/run.json", RunRequest, check_checksum=False)
    except DamagedError:
        return _reconstruct_run(root, id)
    return StoredRun(root, id, request)


def _reconstruct_run(root: str, id: str) -> StoredRun | None:
    """Reconstructs a run whose request is unreadable from the records of its steps.

    Returns None for a folder that the user made, and for a run that has written nothing yet.
    """
    files = {file.name: file for file in storage.files(storage.join(root, "runs", id))}
    steps = [step.name for step in RECORDS if f"{step.name}.json" in files]
    if not (steps or "run.json" in files):
        return None
    started = datetime.fromtimestamp(min(file.modified for file in files.values()), UTC)
    single_step_commands = {"scan shard": "shard"} | {
        step.name: step.name for step in (TRAIN, EVALUATE, AUDIT, DRIFT)
    }
    values = {
        "command": single_step_commands.get(" ".join(steps), "run"),
        "time": started.isoformat(timespec="milliseconds"),
        "recorded": steps,
    }
    blank = {"source": "", "force": False, "given": {}, "settings": {}, "lost": ["run"]}
    run = StoredRun(root, id, RunRequest.model_validate(values | blank))
    return run if re.search(_OUR_ID, id) or any(map(run.result, RECORDS)) else None


def all_runs(root: str) -> list[StoredRun]:
    """Returns all runs, oldest first."""
    return in_order(root, storage.children(storage.join(root, "runs")))


def in_order(root: str, ids: Iterable[str]) -> list[StoredRun]:
    """Returns these runs, oldest first. Among equal numbers, one with a future date is first."""
    found = machine.in_threads(lambda id: find(root, id), ids, 8)
    runs = sorted(filter(None, found), key=lambda run: (run.request.time, run.id))
    sort_keys, number, present = {}, 0, now()
    for run in runs:
        # A run whose request is lost takes the number of the run before it in time.
        number = number if "run" in run.request.lost else run.request.number
        sort_keys[run.id] = number, run.request.time <= present
    return sorted(runs, key=lambda run: sort_keys[run.id])


def last_evaluation(root: str, model: str) -> EvaluateResult | None:
    """Returns a model's newest evaluation on a dataset's test split, if any."""
    results = filter(None, (run.result(EVALUATE) for run in reversed(all_runs(root))))
    return next((result for result in results if result.model == model and result.dataset), None)


def data_settings(root: str, dataset: str) -> dict[str, object]:
    """Returns the data.* settings that were given to the last run that made this dataset."""
    for run in reversed(all_runs(root)):
        if (sharded := run.result(SHARD)) and sharded.id == dataset:
            given = parsing.flatten(run.request.given)
            return {k: v for k, v in given if k.startswith("data.") and k in parsing.KEYS}
    return {}


def require_usable_root(root: str, source: str = "") -> None:
    """Raises InputError if the root's path is not UTF-8, or overlaps the source."""
    if filenames.printable(root) != root:
        raise InputError(
            f"The path of the root, {filenames.printable(root)}, is not UTF-8, which TensorFlow "
            "needs. Rename that folder, or give another --root."
        )
    if source and (overlap := _describe_overlap(root, source)):
        raise InputError(f"{overlap}. Give --root a folder of its own.")


def _describe_overlap(root: str, source: str) -> str | None:
    if not storage.is_folder(source):
        if storage.exists(source) or not globs.is_pattern(source):
            return None
        source = globs.split(source)[0]
    root, source = (p if storage.is_remote(p) else os.path.realpath(p) for p in (root, source))
    if root == source:
        return f"The source and --root are both {root}"
    if posixpath.dirname(source) == root and posixpath.basename(source) in layout.AREAS:
        return f"The source {source} is one of the folders that the root writes to"
    if not root.startswith(storage.join(source, "")):
        return None
    # A root beside the class folders, or beside the splits' class folders, hides nothing.
    parts = root.removeprefix(storage.join(source, "")).split("/")
    depth = 2 if len(parts) > 1 and filenames.split_within(parts[0]) else 1
    folder = storage.join(source, *parts[:depth])
    if not filenames.is_hidden(parts[0]) and any(map(_is_image, storage.walk(folder))):
        return f"The root {root} overlaps {folder}, which holds images of the source"
    return None


def _is_image(file: storage.FileInfo) -> bool:
    return bool(filenames.named_as_image(file.name)) and not filenames.is_hidden(file.name)

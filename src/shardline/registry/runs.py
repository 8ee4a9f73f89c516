"""Runs: `runs/ID/` holds what was asked for, and each step's result or typed error."""

import contextlib
import functools
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from shardline import config_input, machine, progress, signals, storage
from shardline.config import Settings
from shardline.errors import InputError, ShardlineError
from shardline.storage import documents
from shardline.storage.documents import Document

Arguments = ParamSpec("Arguments")

STEPS = ("scan", "shard", "train", "evaluate", "promote")

_PATH_KEYS = (
    "manifest",
    "index",
    "findings",
    "saved_model",
    "report",
    "predictions",
    "tensorboard",
)


@dataclass(frozen=True)
class Run:
    root: str
    id: str
    command: str
    """`run` for the whole pipeline, otherwise the name of the one step asked for."""
    settings: Settings
    source: str = ""
    force: bool = False
    started: str = ""
    writes: bool = True
    """False on the hosts of a multi-host job other than the chief."""

    def file(self, name: str) -> str:
        """The path of one of its files, relative to the root."""
        return f"runs/{self.id}/{name}"

    def path(self, name: str) -> str:
        return storage.join(self.root, self.file(name))

    def record(self, step: str, outcome: Document) -> None:
        if self.writes:
            documents.write(self.path(f"{step}.json"), {**outcome, "time": documents.now()})

    def outcome(self, step: str) -> Document:
        """Holds `result` or `error`; neither if the step has not ended."""
        return documents.read_if_present(self.path(f"{step}.json")) or {}

    def result(self, step: str) -> Document | None:
        return self.outcome(step).get("result")

    @contextlib.contextmanager
    def recording_errors(self, step: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(OSError):  # The error may be that the disk is full.
                self.record(step, {"error": describe(error)})
            raise


def describe(error: BaseException) -> Document:
    if isinstance(error, ShardlineError):
        return {"kind": "input" if error.exit_status == 2 else "failure", "message": str(error)}
    if isinstance(error, KeyboardInterrupt):
        return {"kind": "failure", "message": "Interrupted. The same command carries on from here."}
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename}" if error.filename else ""
        return {"kind": "failure", "message": f"{error.strerror}{where}"}
    return {"kind": "crash", "message": f"{type(error).__name__}: {str(error).strip()[:1500]}"}


def step(
    function: Callable[Concatenate[Run, Arguments], Document],
) -> Callable[Concatenate[Run, Arguments], Document]:
    """Makes a function a step: its result or its error is recorded in the run under its name."""

    @functools.wraps(function)
    def recorded(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Document:
        progress.begin(function.__name__)
        signals.stop_with_command()
        started = time.monotonic()
        with run.recording_errors(function.__name__):
            result = function(run, *args, **kwargs)
            seconds = round(time.monotonic() - started, 2)
            run.record(function.__name__, {"result": result, "seconds": seconds})
        return result

    return recorded


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def id_for(job: str) -> str:
    """For a pipeline job that nobody named a run for. Scheduled jobs may share their name."""
    name = re.sub(r"[^\w.-]", "-", job.rpartition(" ")[0] or job)[:48]
    return job and f"{name}-{documents.digest(job)[:6]}"


def start(
    root: str,
    command: str,
    settings: Settings,
    *,
    id: str = "",
    source: str = "",
    force: bool = False,
    writes: bool = True,
) -> Run:
    if not re.fullmatch(r"\w[\w.-]*|", id):
        raise InputError(f"A run's id holds letters, digits, '.', '_' and '-'; got {id!r}.")
    source = storage.absolute(source) if source else ""
    run = Run(
        storage.absolute(root),
        id or new_id(),
        command,
        settings,
        source,
        force,
        documents.now(),
        writes,
    )
    asked = {"command": command, "source": source, "force": force}
    given = settings.model_dump(mode="json", exclude_unset=True)
    run.record("run", {**asked, "given": given, "settings": settings.model_dump(mode="json")})
    return run


def find(root: str, id: str) -> Run | None:
    asked = documents.read_if_present(storage.join(root, "runs", id, "run.json"))
    if asked is None:
        return None
    settings = config_input.build(asked["given"])
    return Run(root, id, asked["command"], settings, asked["source"], asked["force"], asked["time"])


def join_or_start(
    root: str, id: str, command: str, settings: Mapping[str, Any], source: str = ""
) -> Run:
    """For a component: the run that scan opened, or a new one when the component stands alone."""
    run = find(storage.absolute(root), id) if id else None
    if run is None:
        return start(root, command, config_input.build(settings), id=id, source=source)
    if settings and config_input.build(settings) != run.settings:
        raise InputError(f"Run {id} already has other settings. Give `run_id` or `settings`.")
    return run


def every(root: str) -> list[Run]:
    """Oldest first."""
    ids = storage.children(storage.join(root, "runs"))
    found = machine.in_threads(lambda id: find(root, id), ids, 8)
    return sorted(filter(None, found), key=lambda run: (run.started, run.id))


def last_evaluation(root: str, model: str) -> Document | None:
    results = (run.result("evaluate") for run in reversed(every(root)))
    return next((result for result in results if result and result["model"] == model), None)


def with_full_paths(root: str, result: Document) -> Document:
    """Stored paths are relative, so that a root can be moved. People want to open them."""
    full = {key: storage.join(root, result[key]) for key in _PATH_KEYS if result.get(key)}
    return {**result, **full}

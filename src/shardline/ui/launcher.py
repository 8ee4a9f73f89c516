"""Starts runs as processes of their own, which outlive the application.

A page can only repeat an earlier run. It cannot name a source or a setting, since those may name
any file or code, and the application has no login.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, NamedTuple

from shardline.base import progress
from shardline.base.errors import InputError
from shardline.records import store
from shardline.records.runs import StartedBy
from shardline.registry import journal
from shardline.registry.journal import StoredRun
from shardline.review.session import ReviewSession
from shardline.settings import parsing
from shardline.steps import advice

STARTED_BY_FILE = "started-by.json"


class _Started(NamedTuple):
    process: subprocess.Popen[bytes]
    output: IO[bytes]


def command_like(run: StoredRun | None, session: ReviewSession) -> str:
    """Returns the command that repeats a run, or starts a project's first. Empty if none can."""
    project = session.log.project
    source = run.request.source if run else project.folders[0] if project else ""
    earlier = dict(parsing.flatten(run.request.given if run else {}))
    given = {k: v for k, v in earlier.items() if k in parsing.KEYS and k != "data.accept_change"}
    given |= dict(parsing.flatten(session.settings.changed()))
    return source and advice.command("run", source, session.root, given)


class Launcher:
    """Starts one run at a time. Thread-safe."""

    def __init__(self, root: str) -> None:
        self._root, self._lock = root, threading.Lock()
        self._started: dict[str, _Started] = {}

    def running(self) -> str | None:
        """Returns the id of the run that was started here and has not ended, if any."""
        return next(
            (i for i, one in list(self._started.items()) if one.process.poll() is None), None
        )

    def output(self, id: str) -> str | None:
        """Returns what a run has printed so far; None if it was not started here."""
        if not (started := self._started.get(id)):
            return None
        file = started.output.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def start(self, command: str, more: Sequence[str], started_by: StartedBy) -> str:
        """Starts a command from `command_like` with `more` words, and returns the run's id."""
        with self._lock:
            if other := self.running():
                raise InputError(f"Run {other} has not ended yet.")
            id = journal.new_id()
            store.write(self._root, f"runs/{id}/{STARTED_BY_FILE}", started_by)
            words = [*shlex.split(command)[1:], *more, "--run-id", id]
            output = tempfile.TemporaryFile()  # noqa: SIM115 - It is read after the run has ended.
            process = subprocess.Popen(
                [sys.executable, "-m", "shardline.cli", *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={k: v for k, v in os.environ.items() if k != progress.VARIABLE},
                start_new_session=True,
            )
            self._started[id] = _Started(process, output)
            return id

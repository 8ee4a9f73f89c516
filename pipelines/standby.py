"""Starts each step's process early, so that it imports while the step before it works.

The process then does what the component's shell command would: it gives KFP's executor the
component's text and arguments.
"""

import contextlib
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from shardline.base import machine

_STEPS = {
    "scan": "scanning",
    "shard": "sharding",
    "train": "training",
    "evaluate": "evaluating",
    "promote": "promoting",
}
"""With their modules in `shardline.steps`, in the order that they run."""


class Standby(contextlib.AbstractContextManager["Standby"]):
    """Keeps one process ready, for the step that comes next."""

    def __init__(self, root: str, run_id: str) -> None:
        self._root, self._run_id, self._steps = root, run_id, iter(_STEPS)
        self._ready = self._start_next()

    def _start_next(self) -> subprocess.Popen[bytes] | None:
        if (step := next(self._steps, None)) is None:
            return None
        return subprocess.Popen(
            [sys.executable, "-m", __name__, step, self._root, self._run_id],
            stdin=subprocess.PIPE,
            env=os.environ | {"_KFP_RUNTIME": "true"},
        )

    def run(self, full_command: list[str], env_vars: object = None) -> int:
        """Stands in for KFP's `run_local_subprocess`, and returns the exit status."""
        _shell, _flags, _script, *text_and_arguments = full_command
        process, self._ready = self._ready, self._start_next()
        assert process is not None
        assert not env_vars
        with process:
            process.communicate(json.dumps(text_and_arguments).encode())
        return process.returncode

    def __exit__(self, *_: object) -> None:
        if self._ready:
            with self._ready:
                self._ready.kill()


def _wait_and_execute(step: str, root: str, run_id: str) -> None:
    try:
        with machine.importing():
            from kfp.dsl import constants, executor_main

            for module in ("component_api", _STEPS[step]):
                importlib.import_module(f"shardline.steps.{module}")
    except Exception as error:
        if sys.stdin.buffer.read():  # It is no failure until the run needs this step.
            _record_that_it_cannot_start(step, root, run_id, error)
        raise
    if not (given := sys.stdin.buffer.read()):  # The command has ended.
        return
    text, *arguments = json.loads(given)
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        (file := Path(scratch, "ephemeral_component.py")).write_text(text)
        sys.argv[1:] = [
            "--component_module_path",
            str(file),
            *arguments,
            constants.DISABLE_ARTIFACT_PREVIEWS_FLAG,
        ]
        logging.disable(logging.INFO)  # The executor would print pages of JSON.
        executor_main.executor_main()


def _record_that_it_cannot_start(step: str, root: str, run_id: str, error: Exception) -> None:
    from shardline.records.base import Failure
    from shardline.registry import endings

    message = f"The {step} step could not start: {Failure.from_error(error).message}"
    endings.record_failure(root, run_id, message)


if __name__ == "__main__":
    _wait_and_execute(*sys.argv[1:])

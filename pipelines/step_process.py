"""The process that executes a local pipeline's components, so that they share their imports.

It does what each component's shell command would do: it passes the component's source code and
arguments to KFP's executor.
"""

import contextlib
import importlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from shardline.base import machine

_MODULES = {
    "scan": "scanning",
    "shard": "sharding",
    "train": "training",
    "evaluate": "evaluating",
    "promote": "promoting",
}
"""Each step's module in `shardline.steps`."""
_NEVER_SHARED = {"tensorflow", "apache_beam"}
"""These libraries never release devices, memory or threads, so the process exits after a step
that loads one."""
AS_KFP_SETS = {"_KFP_RUNTIME": "true"}
_STREAMS = [1, 2]


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


_started_ahead: list[_Child] = []


def start_ahead() -> None:
    """Starts the step process early, so that its imports overlap with the command's own.

    The process exits when the command does.
    """
    _started_ahead.append(_spawn())


def _spawn() -> _Child:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | AS_KFP_SETS,
        )
    return _Child(process, ours)


def _socket_of(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


class StepProcess(contextlib.AbstractContextManager["StepProcess"]):
    """Runs components in a child process, which starts at once to make its imports early."""

    def __init__(self, root: str, run_id: str) -> None:
        self._root, self._run_id = root, run_id
        self.cause_of_death = ""
        """Why the process died during a step, for when that step could not record it."""
        self._start()

    def _start(self) -> None:
        """Starts or adopts a child, and gives it this process's environment, stdout and stderr."""
        self._process, self._connection = _started_ahead.pop() if _started_ahead else _spawn()
        self._is_busy = False
        # If the child has died, `run` returns its exit status.
        with contextlib.suppress(ConnectionError), _socket_of(self._connection) as channel:
            self._connection.send((self._root, self._run_id, os.environ | AS_KFP_SETS))
            socket.send_fds(channel, [b"\0"], _STREAMS)

    def run(self, full_command: list[str], env_vars: object = None) -> int:
        """Stands in for KFP's `run_local_subprocess`, and returns the exit status."""
        _shell, _flags, _script, *text_and_arguments = full_command
        assert not env_vars
        if self._process.returncode == 0:
            self._start()
        self._is_busy = True
        try:
            self._connection.send(text_and_arguments)
            self.cause_of_death = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self.cause_of_death = _describe_signal(-status) if status < 0 else ""
            return status
        if self.cause_of_death:
            return self._process.wait()
        self._is_busy = False
        return 0

    def __exit__(self, *_: object) -> None:
        self._connection.close()  # The child then exits by itself.
        if not self._is_busy:  # An interrupted step may take long to save its work.
            self._process.wait()


def _describe_signal(number: int) -> str:
    if number == signal.SIGKILL:
        return "It got SIGKILL, so it may have been killed for lack of memory."
    if number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return f"It was stopped by {signal.Signals(number).name}."
    return f"It died of signal {number}: {signal.strsignal(number)}."


def _serve(command: Connection) -> None:
    def receive() -> Any:
        if not command.poll():  # Later steps are not imported early: an unchanged run needs none.
            with contextlib.suppress(Exception):  # This matters only once the run needs the step.
                _import("scan")
        try:
            return command.recv()
        except (EOFError, ConnectionError):  # The command has ended.
            sys.exit()

    root, run_id, variables = receive()
    os.environ.update(variables)
    with _socket_of(command) as channel:
        for stream, given in zip(_STREAMS, socket.recv_fds(channel, 1, 2)[1], strict=True):
            os.dup2(given, stream)
            os.close(given)
    while True:
        text, *arguments = receive()
        try:
            _import(step := arguments[-1])
        except Exception as error:
            _record_that_it_cannot_start(step, root, run_id, error)
            raise
        try:
            _execute(text, arguments)
        except Exception as error:
            with contextlib.suppress(ConnectionError):  # A full disk may leave no other record.
                command.send(_error_message(error))
            raise
        if not _NEVER_SHARED.isdisjoint(sys.modules):
            return
        with contextlib.suppress(ConnectionError):
            command.send("")


def _import(step: str) -> None:
    with machine.importing():
        machine.import_arrow_without_pandas()
        for module in ("component_api", _MODULES[step]):
            importlib.import_module(f"shardline.steps.{module}")
        importlib.import_module("kfp.dsl.executor_main")


def _execute(text: str, arguments: list[str]) -> None:
    from kfp.dsl import constants, executor_main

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
        sys.path.remove(scratch)  # The executor added it.


def _error_message(error: Exception) -> str:
    from shardline.records.base import Failure

    return Failure.from_error(error).message.rstrip(".") + "."


def _record_that_it_cannot_start(step: str, root: str, run_id: str, error: Exception) -> None:
    from shardline.registry import outcomes

    outcomes.record_failure(
        root, run_id, f"The {step} step could not start: {_error_message(error)}"
    )


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    machine.collect_garbage_rarely()
    _serve(Connection(descriptor))

"""Calls a function in a second process, which sees no accelerator and has its own Keras.

Keras's back end is fixed for each process, and only TensorFlow's can convert or export a model. So
a process that trains with JAX has that work done there.
"""

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import ParamSpec, TypeVar, cast

from shardline.base import machine, signals
from shardline.base.errors import ShardlineError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HIDING = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}
_UNSET = ("TF_CONFIG", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "NEXT_PLUGGABLE_DEVICE_USE_C_API")


def with_tensorflow(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Calls a function that needs Keras on TensorFlow: here, unless Keras runs on JAX here."""
    keras = sys.modules.get("keras")
    if keras and keras.config.backend() != "tensorflow":
        return call(function, *args, **kwargs)
    return function(*args, **kwargs)


def call(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Calls a module's function in the other process. Arguments and results must be picklable."""
    process, connection = _start()
    try:
        connection.send(functools.partial(function, *args, **kwargs))
        result, error = connection.recv()
    except (EOFError, ConnectionError):
        _start.cache_clear()
        raise ShardlineError(
            f"The process that ran {function.__name__} ended with status {process.wait()}. It may "
            "have run out of memory."
        ) from None
    if error:
        raise error
    return cast(Result, result)


@functools.cache
def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=inherited | _HIDING,
        )
    atexit.register(process.kill)
    ours.send(sys.path)
    return process, ours


def _serve(caller: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller decides what Ctrl-C stops.
    signals.stop_with(parent)
    machine.prepare_tensorflow()
    with contextlib.suppress(EOFError, ConnectionError):  # The caller has ended.
        sys.path[:] = caller.recv()
        while True:
            with machine.importing():  # Unpickling a function imports its module.
                work = caller.recv()
            try:
                outcome: tuple[object, Exception | None] = work(), None
            except Exception as error:  # noqa: BLE001 - The caller raises it.
                error.add_note(traceback.format_exc())
                outcome = None, error
            caller.send(outcome)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))

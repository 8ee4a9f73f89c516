"""Lets work answer SIGTERM and Ctrl-C: with a checkpoint, or by cancelling what it started."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from shardline.base import pod

COMMAND_VARIABLE = "SHARDLINE_COMMAND_PID"


def stop_with_command() -> None:
    """Stops a step whose command was killed, so that it does not race that command's next try.

    The same for Kubeflow's launcher, which dies of an eviction's SIGTERM without passing it on.
    """
    if pod.is_ours() or os.environ.get(COMMAND_VARIABLE) == str(os.getppid()):
        stop_with(os.getppid())


def stop_with(parent: int) -> None:
    """Sends this process SIGTERM once the process that started it is gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def on_stop(answer: Callable[[], object]) -> Iterator[None]:
    """Within the block, SIGTERM and Ctrl-C call `answer` instead of ending the process."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
    before = {number: signal.signal(number, lambda *_: answer()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

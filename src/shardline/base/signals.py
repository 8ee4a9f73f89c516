"""Handles SIGTERM and Ctrl-C, so that work can save a checkpoint or cancel what it started."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from shardline.base import pod

COMMAND_VARIABLE = "SHARDLINE_COMMAND_PID"


def stop_with_command() -> None:
    """Makes this step stop if its command is killed, so that it cannot race the command's rerun.

    It also stops with Kubeflow's launcher, which exits on an eviction's SIGTERM without forwarding
    the signal.
    """
    if pod.is_ours() or os.environ.get(COMMAND_VARIABLE) == str(os.getppid()):
        stop_with(os.getppid())


@functools.cache
def stop_with(parent: int) -> None:
    """Starts a thread that sends this process SIGTERM once its parent process has exited.

    Steps that share a process share the thread, since a second signal could end the process while
    it records why it stopped.
    """

    def poll_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=poll_parent, daemon=True).start()


@contextlib.contextmanager
def on_stop(answer: Callable[[], object]) -> Iterator[None]:
    """Makes SIGTERM and Ctrl-C call `answer` within the block, instead of ending the process."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
    before = {number: signal.signal(number, lambda *_: answer()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Keeps a command's terminal clean: libraries' output goes to a log, errors become a few lines."""

import contextlib
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from shardline import progress, signals, storage
from shardline.cli.display import Display
from shardline.cli.output import plain_console
from shardline.errors import InputError, ShardlineError
from shardline.registry import journal
from shardline.roots import marker, privacy


@contextlib.contextmanager
def for_run(root: str, id: str, source: str, force: bool, *, logs: bool = True) -> Iterator[Path]:
    """`quiet` with the run's log, in a root that has been checked before anything is written."""
    marker.check_usable(root, source)
    log = storage.join(root, "runs", id, "log.txt") if logs else None
    with quiet(log, journal.what_a_retry_does(force)) as scratch:
        privacy.match_source(root, source)  # A step in a container sees no folder above that.
        yield scratch


@contextlib.contextmanager
def quiet(log: str | None = None, after_interrupt: str = "") -> Iterator[Path]:
    """Shows progress only, and yields the folder that progress is reported through."""
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        is_local = log is not None and not storage.is_remote(log)
        local_log = Path(log if log and is_local else f"{scratch}/log.txt")
        try:
            storage.write(str(local_log), b"")
        except OSError as error:
            raise InputError(
                f"Cannot write to the root: {error.strerror}: {error.filename}"
            ) from None
        events = Path(scratch, "progress.jsonl")
        os.environ[progress.VARIABLE] = str(events)
        os.environ[signals.COMMAND_VARIABLE] = str(os.getpid())
        try:
            with _redirected(local_log) as console, Display(console, events) as display:
                signal.signal(signal.SIGTERM, lambda *_: _pass_on_sigterm(display))
                yield Path(scratch)
        except KeyboardInterrupt:
            raise ShardlineError(f"Interrupted. {after_interrupt}".strip()) from None
        except BaseException as error:
            if log and not isinstance(error, InputError):
                error.add_note(f"Log: {log}")
            raise
        finally:
            del os.environ[progress.VARIABLE]
            if log and not is_local:
                with contextlib.suppress(OSError):  # The run's own error is the one to show.
                    storage.publish(local_log, log)


def _pass_on_sigterm(display: Display) -> None:
    """A step in another process saves its work and fails, which ends the pipeline."""
    if (pid := display.step_pid) and pid != os.getpid():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            return
    raise KeyboardInterrupt


@contextlib.contextmanager
def _redirected(log: Path) -> Iterator[Console]:
    """Redirects the file descriptors, since TensorFlow and child processes write to those."""
    with (
        open(log, "ab") as file,
        open(os.dup(1)) as out,
        open(os.dup(2), "w", errors="backslashreplace") as terminal,
    ):
        console = plain_console(terminal)
        with contextlib.suppress(OSError):
            console.size = os.get_terminal_size(terminal.fileno())
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
        try:
            yield console
        except BaseException:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            raise
        finally:
            for stream, original in ((sys.stdout, out), (sys.stderr, terminal)):
                with contextlib.suppress(OSError):  # The log's disk may be full.
                    stream.flush()
                os.dup2(original.fileno(), stream.fileno())

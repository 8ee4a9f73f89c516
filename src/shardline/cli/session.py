"""Keeps a command's terminal clean: draws progress bars, and sends other output to a log.

The log gets both the progress and whatever libraries print.
"""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from shardline import storage
from shardline.base import signals
from shardline.base.errors import InputError, ShardlineError
from shardline.base.progress import VARIABLE, BarOpened, Event, Said, StepBegan, parse
from shardline.cli.output import escape_controls, plain_console
from shardline.records import roots
from shardline.registry import journal

_LINE_SECONDS = 15
"""Seconds between the lines that an unfinished bar prints when there is no terminal."""


def _progress_text(task: progress.Task) -> str:
    seconds = task.finished_time or task.elapsed
    speed = task.completed / seconds if task.finished and seconds else task.speed
    parts = [f"{task.percentage:3.0f}%"]
    if speed and (seconds or 0) > 0.3:
        parts.append(f"{speed:,.{int(speed < 10)}f} {task.fields['unit']}/s")
    if task.finished:
        parts.append(f"{seconds or 0:.0f} s")
    elif (left := task.time_remaining) is not None:
        parts.append(f"{left // 60:.0f}:{left % 60:02.0f} left")
    return "  ".join(filter(None, [*parts, task.fields["note"]]))


def _log(line: str) -> None:
    """Writes a timestamped line to stderr, which goes to the log while a display is open."""
    with contextlib.suppress(OSError):  # The log's disk may be full.
        print(time.strftime("%H:%M:%S", time.gmtime()), line, file=sys.stderr, flush=True)


class _ProgressTextColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_progress_text(task) if task.total else "", no_wrap=True, overflow="ellipsis")


class Display:
    """Draws progress bars from a file of progress events, which a background thread follows."""

    def __init__(self, console: Console, events: Path) -> None:
        self.step_pid: int | None = None
        self._console, self._events = console, events
        self._bars = progress.Progress(
            progress.SpinnerColumn(finished_text="[green]✓"),
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(min_width=11)
            ),
            progress.BarColumn(bar_width=10 if console.width < 100 else 24),
            _ProgressTextColumn(),
            console=console,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._spinner: progress.TaskID | None = None
        self._printed_at = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._events.touch()
        self._bars.start()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        self._set_spinner(None)
        if self._console.is_terminal:
            self._bars.stop()

    def _follow(self) -> None:
        with self._events.open() as file:
            pending, over = "", False
            while not over:
                over = self._stop.wait(0.05)
                *lines, pending = (pending + file.read()).split("\n")
                for line in lines:
                    self._show(parse(line))

    def _set_spinner(self, name: str | None) -> None:
        """Shows a spinner called `name`, or removes the spinner if `name` is None.

        It covers work that has nothing to count, such as importing TensorFlow.
        """
        if self._spinner is not None:
            self._bars.remove_task(self._spinner)
        self._spinner = self._bars.add_task(name, total=None, unit="", note="") if name else None

    def _show(self, event: Event) -> None:
        if isinstance(event, StepBegan):
            self.step_pid = event.pid
            self._set_spinner(event.step.capitalize())
            _log(f"== {event.step}")
        elif isinstance(event, Said):
            self._console.print(escape_controls(event.say))
            _log(escape_controls(event.say))
        elif isinstance(event, BarOpened):
            self._set_spinner(None)
            self._tasks[event.bar] = self._bars.add_task(
                event.bar, total=event.total, unit=event.unit, note=""
            )
        elif (id := self._tasks.get(event.bar)) is not None:
            self._bars.advance(id, event.advance)
            if event.note:
                self._bars.update(id, note=event.note)
            task = next(task for task in self._bars.tasks if task.id == id)
            due = task.finished or time.monotonic() - self._printed_at > _LINE_SECONDS
            if due:
                _log(line := f"{task.description}: {_progress_text(task).strip()}")
                if not self._console.is_terminal:
                    self._console.print(line)
                self._printed_at = time.monotonic()


@contextlib.contextmanager
def for_run(root: str, id: str, source: str, force: bool, *, logs: bool = True) -> Iterator[Path]:
    """Checks the root before anything is written, then enters `quiet` with the run's log file."""
    journal.require_usable_root(root, source)
    log = storage.join(root, "runs", id, "log.txt") if logs else None
    with quiet(log, journal.what_a_retry_does(force)) as scratch:
        # Done here, because a step in a container cannot see the folders above the source.
        roots.match_privacy_of_source(root, source)
        yield scratch


@contextlib.contextmanager
def quiet(log: str | None = None, after_interrupt: str = "") -> Iterator[Path]:
    """Shows only progress on the terminal, and redirects all other output to a log.

    Yields a temporary folder, which holds the file of progress events. Without `log`, the output is
    discarded with that folder. `after_interrupt` is added to the error message after Ctrl-C.
    """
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
        os.environ[VARIABLE] = str(events)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Only errors.
        os.environ[signals.COMMAND_VARIABLE] = str(os.getpid())
        try:
            with _redirect_output(local_log) as console, Display(console, events) as display:
                signal.signal(signal.SIGTERM, lambda *_: _pass_on_sigterm(display))
                yield Path(scratch)
        except KeyboardInterrupt:
            raise ShardlineError(f"Interrupted. {after_interrupt}".strip()) from None
        except BaseException as error:
            if log and not isinstance(error, InputError):
                error.add_note(f"Log: {log}")
            raise
        finally:
            del os.environ[VARIABLE]
            if log and not is_local:
                with contextlib.suppress(OSError):  # The run's own error is the one to show.
                    storage.publish(local_log, log)


def _pass_on_sigterm(display: Display) -> None:
    """Forwards SIGTERM to the step's process, or raises KeyboardInterrupt if it has none.

    The step then saves its work and fails, which ends the pipeline.
    """
    if (pid := display.step_pid) and pid != os.getpid():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            return
    raise KeyboardInterrupt


@contextlib.contextmanager
def _redirect_output(log: Path) -> Iterator[Console]:
    """Redirects stdout and stderr to the log, and yields a console for the real terminal.

    It redirects the file descriptors, because TensorFlow and child processes write to those.
    """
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

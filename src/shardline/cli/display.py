"""Draws the progress that steps report: live bars on a terminal, plain lines elsewhere."""

import threading
import time
from pathlib import Path
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from shardline.cli.output import escape_controls
from shardline.progress import BarOpened, Event, Said, StepBegan, parse

_LINE_SECONDS = 15
"""How often an unfinished bar prints a line where there is no terminal."""


def _figures(task: progress.Task) -> str:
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


class _Figures(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_figures(task) if task.total else "", no_wrap=True, overflow="ellipsis")


class Display:
    """Follows a file of progress events from a thread of its own."""

    def __init__(self, console: Console, events: Path) -> None:
        self.step_pid: int | None = None
        self._console, self._events = console, events
        self._bars = progress.Progress(
            progress.SpinnerColumn(finished_text="[green]✓"),
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(min_width=11)
            ),
            progress.BarColumn(bar_width=10 if console.width < 100 else 24),
            _Figures(),
            console=console,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._waiting: progress.TaskID | None = None
        self._printed_at = time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._events.touch()
        self._bars.start()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._over.set()
        self._thread.join()
        self._wait_for(None)
        if self._console.is_terminal:
            self._bars.stop()

    def _follow(self) -> None:
        with self._events.open() as file:
            pending, over = "", False
            while not over:
                over = self._over.wait(0.05)
                *lines, pending = (pending + file.read()).split("\n")
                for line in lines:
                    self._show(parse(line))

    def _wait_for(self, name: str | None) -> None:
        """A spinner for the stretches with nothing to count, such as importing TensorFlow."""
        if self._waiting is not None:
            self._bars.remove_task(self._waiting)
        self._waiting = self._bars.add_task(name, total=None, unit="", note="") if name else None

    def _show(self, event: Event) -> None:
        if isinstance(event, StepBegan):
            self.step_pid = event.pid
            self._wait_for(event.step.capitalize())
        elif isinstance(event, Said):
            self._console.print(escape_controls(event.say))
        elif isinstance(event, BarOpened):
            self._wait_for(None)
            self._tasks[event.bar] = self._bars.add_task(
                event.bar, total=event.total, unit=event.unit, note=""
            )
        elif (id := self._tasks.get(event.bar)) is not None:
            self._bars.advance(id, event.advance)
            if event.note:
                self._bars.update(id, note=event.note)
            task = next(task for task in self._bars.tasks if task.id == id)
            due = task.finished or time.monotonic() - self._printed_at > _LINE_SECONDS
            if due and not self._console.is_terminal:
                self._console.print(f"{task.description}: {_figures(task).strip()}")
                self._printed_at = time.monotonic()

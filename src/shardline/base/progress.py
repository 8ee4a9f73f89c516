"""Progress events, which steps send and the command that started them displays.

KFP pipes a step's output, so a step has no terminal. It appends JSON lines to the file named by
`SHARDLINE_PROGRESS` instead. Without that variable, as on Vertex AI, the lines go to the log.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self, TypeVar, get_args

Item = TypeVar("Item")

VARIABLE = "SHARDLINE_PROGRESS"
CONTAINER_VARIABLE = "SHARDLINE_IN_CONTAINER"
"""The environment variable that is set in a container, whose process ids the command cannot use."""


class StepBegan(NamedTuple):
    """The start of a step. `pid` is the process to signal if the user stops the command."""

    step: str
    pid: int | None


class Said(NamedTuple):
    """A message for the user, which stays on the screen."""

    say: str


class BarOpened(NamedTuple):
    """The opening of a progress bar for `total` units of work."""

    bar: str
    total: int
    unit: str


class BarAdvanced(NamedTuple):
    """An advance of a progress bar, with an optional note to show beside it."""

    bar: str
    advance: int
    note: str


Event = StepBegan | Said | BarOpened | BarAdvanced
_BY_FIELDS = {kind._fields: kind for kind in get_args(Event)}


def parse(line: str) -> Event:
    """Returns the event that a JSON line encodes."""
    fields = json.loads(line)
    event: Event = _BY_FIELDS[tuple(fields)](**fields)
    return event


def _emit(event: Event) -> None:
    line = json.dumps(event._asdict()) + "\n"
    if path := os.environ.get(VARIABLE):
        # After Ctrl-C the command deletes the file, while its step may still be saving its work.
        with contextlib.suppress(FileNotFoundError), open(path, "a") as file:
            file.write(line)
    else:
        sys.stderr.write(line)


def begin(step: str) -> None:
    """Reports that a step has started."""
    _emit(StepBegan(step, None if CONTAINER_VARIABLE in os.environ else os.getpid()))


def say(text: str) -> None:
    """Shows the user a message while the step runs."""
    _emit(Said(text))


class Bar:
    """A progress bar. Several processes may advance the same one; one of them gives its total."""

    def __init__(self, name: str, total: int | None = None, unit: str = "images") -> None:
        self.name = name
        self._unsent = 0
        self._sent_at = time.monotonic()
        self._interval = 0.1 if VARIABLE in os.environ else 30.0
        if total is not None:
            _emit(BarOpened(name, total, unit))

    def advance(self, count: int = 1, note: str = "") -> None:
        """Advances the bar by `count`. A `note` is shown beside the bar, and stays there."""
        self._unsent += count
        if note or time.monotonic() - self._sent_at > self._interval:
            self._send(note)

    def track(
        self, items: Iterable[Item], size: Callable[[Item], int] = lambda _: 1
    ) -> Iterator[Item]:
        """Yields the items, and advances the bar by `size(item)` after each."""
        for item in items:
            yield item
            self.advance(size(item))

    def _send(self, note: str = "") -> None:
        _emit(BarAdvanced(self.name, self._unsent, note))
        self._unsent, self._sent_at = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unsent:
            self._send()

"""Steps say how far they are; the command that started them draws it.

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
"""Set where process ids mean nothing to the command."""


class StepBegan(NamedTuple):
    """`pid` is the process to signal if the user stops the command."""

    step: str
    pid: int | None


class Said(NamedTuple):
    """A line that stays on the screen."""

    say: str


class BarOpened(NamedTuple):
    """Work of a known size begins."""

    bar: str
    total: int
    unit: str


class BarAdvanced(NamedTuple):
    """A note stays beside the bar."""

    bar: str
    advance: int
    note: str


Event = StepBegan | Said | BarOpened | BarAdvanced
_BY_FIELDS = {kind._fields: kind for kind in get_args(Event)}


def parse(line: str) -> Event:
    """The event that was sent as this line."""
    fields = json.loads(line)
    event: Event = _BY_FIELDS[tuple(fields)](**fields)
    return event


def _emit(event: Event) -> None:
    line = json.dumps(event._asdict()) + "\n"
    if path := os.environ.get(VARIABLE):
        # After Ctrl-C the command has taken the file away, while its step still saves its work.
        with contextlib.suppress(FileNotFoundError), open(path, "a") as file:
            file.write(line)
    else:
        sys.stderr.write(line)


def begin(step: str) -> None:
    """Names the step under way."""
    _emit(StepBegan(step, None if CONTAINER_VARIABLE in os.environ else os.getpid()))


def say(text: str) -> None:
    """Tells the user something while the step goes on."""
    _emit(Said(text))


class Bar:
    """A bar. Several processes may advance the same one; one of them gives its total."""

    def __init__(self, name: str, total: int | None = None, unit: str = "images") -> None:
        self.name = name
        self._unsent = 0
        self._sent_at = time.monotonic()
        self._interval = 0.1 if VARIABLE in os.environ else 30.0
        if total is not None:
            _emit(BarOpened(name, total, unit))

    def advance(self, count: int = 1, note: str = "") -> None:
        """Counts work done. A note stays beside the bar."""
        self._unsent += count
        if note or time.monotonic() - self._sent_at > self._interval:
            self._send(note)

    def track(
        self, items: Iterable[Item], size: Callable[[Item], int] = lambda _: 1
    ) -> Iterator[Item]:
        """Yields the items, and counts each."""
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

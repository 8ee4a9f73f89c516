"""Steps say how far they are; the command that started them draws it.

KFP pipes a step's output, so a step has no terminal. It appends JSON lines to the file named by
`SHARDLINE_PROGRESS` instead. Without that variable, as on Vertex AI, the lines go to the log.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

Item = TypeVar("Item")

VARIABLE = "SHARDLINE_PROGRESS"
CONTAINER_VARIABLE = "SHARDLINE_IN_CONTAINER"
"""Set where process ids mean nothing to the command."""


def emit(**event: object) -> None:
    """Sends one event."""
    line = json.dumps(event) + "\n"
    if path := os.environ.get(VARIABLE):
        # After Ctrl-C the command has taken the file away, while its step still saves its work.
        with contextlib.suppress(FileNotFoundError), open(path, "a") as file:
            file.write(line)
    else:
        sys.stderr.write(line)


def begin(step: str) -> None:
    """Names the step under way, and the process to signal if the user stops the command."""
    emit(step=step, pid=None if CONTAINER_VARIABLE in os.environ else os.getpid())


def say(text: str) -> None:
    """A line that stays on the screen."""
    emit(say=text)


class Bar:
    """A bar. Several processes may advance the same one; one of them gives its total."""

    def __init__(self, name: str, total: int | None = None, unit: str = "images") -> None:
        self._name = name
        self._unsent = 0
        self._sent_at = time.monotonic()
        self._interval = 0.1 if VARIABLE in os.environ else 30.0
        if total is not None:
            emit(bar=name, total=total, unit=unit)

    def advance(self, count: int = 1, note: str = "") -> None:
        """Counts work done. A note stays beside the bar."""
        self._unsent += count
        if note or time.monotonic() - self._sent_at > self._interval:
            self._send(note)

    def track(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yields the items, and counts each."""
        for item in items:
            yield item
            self.advance()

    def _send(self, note: str = "") -> None:
        emit(bar=self._name, advance=self._unsent, note=note)
        self._unsent, self._sent_at = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unsent:
            self._send()

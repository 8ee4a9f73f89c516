"""Remembers a bucket's answers within a block of code, so that no request is repeated."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Answer = TypeVar("Answer")

_MOST_ANSWERS, _MOST_BYTES = 512, 256 << 10
_MOST_SECONDS = 5


class Snapshot:
    """The answers to recent requests about the paths below one folder. Threads may share it."""

    def __init__(self, folder: str) -> None:
        self._prefix = f"{folder.rstrip('/')}/"
        self._answers: dict[tuple[str, str], Future[Any]] = {}
        self._lock, self._taken_at = threading.Lock(), time.monotonic()

    def answer(self, kind: str, path: str, request: Callable[[], Answer]) -> Answer:
        """Calls `request`, unless this kind of request about this path was made just before."""
        if not path.startswith(self._prefix):
            return request()
        key, new = (kind, path), Future[Answer]()
        with self._lock:
            now = time.monotonic()
            if len(self._answers) > _MOST_ANSWERS or now - self._taken_at > _MOST_SECONDS:
                self._answers, self._taken_at = {}, now
            future: Future[Answer] = self._answers.setdefault(key, new)
        if future is new:
            try:
                new.set_result(result := request())
                is_kept = not isinstance(result, bytes) or len(result) <= _MOST_BYTES
            except BaseException as error:  # noqa: BLE001 - `result` raises it in each thread.
                new.set_exception(error)
                is_kept = isinstance(error, FileNotFoundError)
            if not is_kept:
                with self._lock:
                    self._answers.pop(key, None)
        return future.result()

    def drop(self, path: str) -> None:
        """Drops the answers about a file that has changed, and about the folders above it."""
        with self._lock:
            for key in [key for key in self._answers if path.startswith(key[1])]:
                del self._answers[key]

"""Bounds the memory that decoding takes, however many threads decode."""

import contextlib
import resource
import threading
from collections.abc import Iterator

from shardline import limits, machine


def automatic_bytes() -> int:
    """The default budget: a quarter of what this process may use, up to a fixed limit."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    shares = [machine.memory_bytes() // 4, *([address_space // 8] if address_space > 0 else [])]
    return min(limits.DECODE_BYTES, *shares)


def in_bytes(megabytes: object) -> int:
    """What a value of `data.decode_memory_mb` allows."""
    return megabytes * 10**6 if isinstance(megabytes, int) else automatic_bytes()


class Budget:
    """The bytes that the threads of one process hold."""

    def __init__(self) -> None:
        self._held = 0
        self._freed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, needed: int, most: int) -> Iterator[None]:
        """Waits until so many bytes are free of `most`."""
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + needed <= most)
            self._held += needed
        try:
            yield
        finally:
            with self._freed:
                self._held -= needed
                self._freed.notify_all()

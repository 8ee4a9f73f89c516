"""This machine: how much of it we may use, container limits included, and running work on it."""

import atexit
import collections
import contextlib
import gc
import itertools
import math
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

REMOTE_THREADS = 32
"""Requests in flight to Cloud Storage, where latency is the cost and not the processor."""

_LIBRARIES = (
    *("shardline", "tensorflow", "tensorflow-tpu", "libtpu", "keras", "keras-hub"),
    *("ai-edge-litert", "apache-beam", "kfp", "pillow", "numpy"),
)


def _cgroup_values(system: Path, *names: str) -> Iterator[list[int]]:
    """The numbers in each of these control files, for our control group and those above it."""
    base, groups = system / "sys/fs/cgroup", [Path()]
    with contextlib.suppress(OSError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(controllers, path.lstrip("/"))
            groups += [own, *own.parents]
    for group in groups:
        for name in names:
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit.
                yield [int(word) for word in (base / group / name).read_text().split()]


def cores() -> int:
    """How many this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [math.ceil(quota / period) for quota, period in _cgroup_values(Path("/"), "cpu.max")]
    return min([count or 1, *quotas])


def memory_bytes(system: Path = Path("/")) -> int:
    """How much this process may use. `system` is where /proc and /sys are."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [values[0] for values in _cgroup_values(system, "memory.max", "memory.limit_in_bytes")]
    return min([physical, *limits])


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For a large library, whose objects the collector would scan again and again, and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def versions() -> dict[str, str]:
    """Of the installed libraries that can change a result."""
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of so many items; the last may be shorter."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """An ordered, parallel `map` that runs only a little ahead, so memory stays bounded."""
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) >= 4 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for unwanted in pending:
                unwanted.cancel()


def in_chunks(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, chunk: int
) -> Iterator[Result]:
    """`in_threads` for work so small that handing out one item at a time would cost as much."""
    chunks = batched(items, chunk)
    for results in in_threads(lambda part: [function(item) for item in part], chunks, threads):
        yield from results


def prepare_tensorflow() -> None:
    """Sets the variables that TensorFlow and Keras read while they are being imported."""
    atexit.register(gc.freeze)  # A last collection of all their objects would take seconds.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Off by default on some processors.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "8")  # Per open shard; 64 by default.

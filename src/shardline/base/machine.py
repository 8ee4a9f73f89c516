"""The CPU and memory available to this process, thread helpers, and process tuning."""

import atexit
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import getpass
import importlib
import itertools
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

REMOTE_THREADS = 32
"""The number of concurrent requests to a bucket, where latency is the bottleneck, not the CPU."""

_SLOW_SECONDS = 80e-6
"""Reading and hashing a cached file of 30 kB takes about this long."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LIBRARIES = (
    *("shardline", "tensorflow", "tensorflow-tpu", "libtpu", "jax", "keras", "keras-hub"),
    *("ai-edge-litert", "apache-beam", "kfp", "pillow", "numpy"),
)


def _cgroup_values(system: Path, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in each of these cgroup files, for our cgroup and its ancestors."""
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


@functools.cache  # A call takes a third of a millisecond.
def cores(system: Path = Path("/")) -> int:
    """Returns how many CPU cores this process may use, given its container's limits.

    In a Kubernetes pod with no CPU limit, that is the pod's CPU request.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shares = [quota / period for quota, period in _cgroup_values(system, "cpu.max")]
    old_periods = _cgroup_values(system, "cpu.cfs_period_us")
    old_quotas = zip(_cgroup_values(system, "cpu.cfs_quota_us"), old_periods, strict=False)
    shares += [quota / period for (quota,), (period,) in old_quotas if quota > 0]
    if not shares and "KUBERNETES_SERVICE_HOST" in os.environ:
        # A CPU is 1,024 shares, and none is 2. Weights map 2 to 262,144 onto 1 to 10,000.
        asked = [float(number) for (number,) in _cgroup_values(system, "cpu.shares")]
        asked += [2 + (w - 1) * 262_142 / 9_999 for (w,) in _cgroup_values(system, "cpu.weight")]
        shares = [number / 1024 for number in asked if number > 2]
    return min([count or 1, *map(math.ceil, shares)])


def memory_bytes(system: Path = Path("/")) -> int:
    """Returns how much memory this process may use. `system` is the parent of /proc and /sys."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [values[0] for values in _cgroup_values(system, "memory.max", "memory.limit_in_bytes")]
    return min([physical, *limits])


@contextlib.contextmanager
def gc_disabled() -> Iterator[None]:
    """Disables the garbage collector within the block.

    Use it when creating many objects that form no cycles, which the collector would scan in vain.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_garbage_rarely() -> None:
    """Spares one of Shardline's own processes most garbage collections, and the one at exit.

    They scan the objects of the large libraries in vain, which adds a tenth of a second.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Speeds up importing a large library within the block, by exempting it from collection.

    The garbage collector would otherwise scan the library's objects repeatedly, and again at exit.
    """
    with gc_disabled():
        yield
        gc.freeze()


@contextlib.contextmanager
def hiding(*packages: str) -> Iterator[None]:
    """Makes importing these packages fail within the block, unless they are already imported.

    This stops a library from loading an optional dependency.
    """

    class Refusal(MetaPathFinder):
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name in packages:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)


def import_arrow_without_pandas() -> None:
    """Stops Arrow from importing pandas, which takes a third of a second where it is installed.

    Arrow then no longer recognises pandas objects, so call this only in Shardline's own processes.
    """
    with hiding("pandas"):
        importlib.import_module("pyarrow").array([])  # Arrow looks for pandas once, on first use.


def keep_freed_memory(largest_mb: int) -> None:
    """Tells glibc to keep freed buffers of up to this size for reuse. It allows at most 32 MB.

    By default it returns an image's or a batch's buffer to the kernel, which must zero the next.
    """
    largest = largest_mb << 20
    with contextlib.suppress(AttributeError):  # Other C libraries have no such settings.
        for parameter, size in ((_M_TRIM_THRESHOLD, 8 * largest), (_M_MMAP_THRESHOLD, largest)):
            ctypes.CDLL(None).mallopt(parameter, size)


def let_blas_threads_sleep() -> None:
    """Makes idle OpenBLAS threads sleep. Call it before NumPy is imported.

    By default they busy-wait after each matrix product, on cores that other threads need.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed libraries that can change a result."""
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields the items in lists of `size`. The last list may be shorter."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Maps `function` over the items in a thread pool, and yields the results in order.

    It runs only a few items ahead of the consumer, so memory stays bounded. Each call sees the
    context variables of the thread that started it.
    """
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        try:
            for item in items:
                pending.append(pool.submit(contextvars.copy_context().run, function, item))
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
    """Maps like `in_threads`, but gives each thread `chunk` items at a time.

    Use it for work so quick that dispatching a single item would cost as much as the work.
    """
    chunks = batched(items, chunk)
    for results in in_threads(lambda part: [function(item) for item in part], chunks, threads):
        yield from results


def in_threads_if_slow(
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Iterator[Result]:
    """Maps `function` over the items in order, in threads only if the first few calls are slow.

    On quick work, threads would only contend for the GIL.
    """
    first = list(itertools.islice(items, 64))
    started = time.perf_counter()
    trial = [function(item) for item in first]
    is_slow = time.perf_counter() - started > _SLOW_SECONDS * len(trial)
    yield from trial
    yield from in_chunks(function, items, cores() if is_slow else 1, 64)


def prepare_tensorflow() -> None:
    """Sets the variables that TensorFlow and Keras read while they are being imported."""
    atexit.register(gc.freeze)  # A last collection of all their objects would take seconds.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Off by default on some processors.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "8")  # Per open shard; 64 by default.


@contextlib.contextmanager
def importing_keras(backend: str = "tensorflow") -> Iterator[None]:
    """Configures and speeds up importing Keras and TensorFlow within the block, for training."""
    prepare_tensorflow()
    os.environ["KERAS_BACKEND"] = backend
    # Each would take up to a second, for wrappers that training never uses.
    unused = ["sklearn", "pandas"] if backend == "jax" else ["sklearn", "pandas", "jax"]
    with importing(), hiding(*unused):
        yield


def user() -> str:
    """Returns the current user's name, or `user UID` if there is none, as in some containers."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"

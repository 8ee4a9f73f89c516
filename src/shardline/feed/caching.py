"""Chooses what to cache, from the size of the data and the memory that we may really use."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass

from shardline import machine

ELEMENT_OVERHEAD = 600
"""Bytes that tf.data spends on each cached element besides its content."""

_RESERVED = 1 << 30
"""For TensorFlow itself and the model."""
_SHARE = 0.4
"""Of the rest, for the caches of all splits; activations and buffers need room too."""


@dataclass(frozen=True)
class Sizes:
    """Of everything that one host reads, over all splits."""

    pixels: float
    encoded: float
    remote: bool


def budget() -> float:
    """The bytes of memory that all caches together may take."""
    return _SHARE * max(0, machine.memory_bytes() - _RESERVED)


def choices(sizes: Sizes, memory: float, free_disk: float) -> list[str]:
    """The modes that fit, the one that saves most work first."""
    fits = {
        "pixels": sizes.pixels <= memory,
        "bytes": sizes.encoded <= memory,
        "disk": sizes.remote and sizes.encoded <= 0.8 * free_disk,
        "none": True,
    }
    return [mode for mode in fits if fits[mode]]


def fitting(sizes: Sizes) -> list[str]:
    """`choices` on this machine."""
    return choices(sizes, budget(), shutil.disk_usage(tempfile.gettempdir()).free)


def resolve(mode: str, sizes: Sizes) -> str:
    """The mode that a value of `train.cache` stands for."""
    return fitting(sizes)[0] if mode == "auto" else mode


def location(mode: str) -> str | None:
    """The argument for `Dataset.cache`, or None for no cache."""
    if mode != "disk":
        return None if mode == "none" else ""
    folder = tempfile.mkdtemp(prefix="shardline-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return f"{folder}/records"

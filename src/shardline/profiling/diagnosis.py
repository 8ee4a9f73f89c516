"""From rates in images per second to plain conclusions."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from shardline.records.answers import Stage

Trial = TypeVar("Trial")

INPUT_BOUND = 0.2
"""The share of time spent on input from which we say that training waits for it."""
GAIN = 1.1
"""A smaller gain could be noise."""


def input_share(feed: float, step: float, together: float) -> float:
    """At most what feed and step would cost strictly in turn; more than that is noise."""
    return max(0.0, min(1 - together / step, step / (feed + step)))


def stage_shares(
    read: float, decoded: float, feed: float, uncached: float, cache: str
) -> dict[Stage, float]:
    """Each stage's share of the feed's time. `decoded` and `uncached` include the stages before."""
    if cache == "pixels":
        return {"read": 0.0, "decode": 0.0, "augment": 1.0}
    reading = min(1 / read, 1 / feed) if cache == "none" else 0.0
    augmenting = max(0.0, 1 / uncached - 1 / decoded)
    seconds: dict[Stage, float] = {
        "read": reading,
        "decode": max(0.0, 1 / feed - reading - augmenting),
        "augment": augmenting,
    }
    return {stage: spent / sum(seconds.values()) for stage, spent in seconds.items()}


def better(
    best: Trial,
    rate: float,
    others: Iterable[Trial],
    measure: Callable[[Trial], float],
    ceiling: float = math.inf,
) -> tuple[Trial, float]:
    """Moves to another trial only if it wins clearly, and then again in a second, paired run.

    Whatever a trial measures above `ceiling` is taken for noise.
    """
    for other in others:
        if min(measure(other), ceiling) > GAIN * rate:
            rate, again = measure(best), measure(other)
            if again > GAIN * rate:
                best, rate = other, again
    return best, rate

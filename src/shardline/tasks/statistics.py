"""Intervals and tests.

In a paired comparison only the images on which two models differ count: those `gained` by the
challenger and those `lost`.
"""

import math

import numpy as np
import numpy.typing as npt
from scipy import special  # scipy.stats takes five times as long to import, in every step.

Z = float(special.ndtri(0.975))


def proportion_interval(successes: float, count: float) -> list[float]:
    """Wilson's 95% interval. With groups, the counts need not be whole."""
    centre = successes + Z**2 / 2
    reach = Z * math.sqrt(max(0, successes * (count - successes)) / count + Z**2 / 4)
    low, high = ((centre + sign * reach) / (count + Z**2) for sign in (-1, 1))
    return [low if successes else 0.0, high if successes < count else 1.0]


def binomial_at_most(
    successes: int | npt.NDArray[np.int64], trials: int, chance: float
) -> npt.NDArray[np.float64]:
    """The chance of no more successes than these. `special.bdtr` loses digits on many trials."""
    failures = trials - successes
    return np.where(failures > 0, special.betaincc(successes + 1, failures, chance), 1.0)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value."""
    return min(1.0, 2 * worse(min(gained, lost), max(gained, lost)))


def worse(gained: int, lost: int) -> float:
    """The exact one-sided p-value for a loss at least this large."""
    return float(binomial_at_most(gained, gained + lost, 0.5))


def difference_interval(gained: float, lost: float, count: float) -> list[float]:
    """Agresti and Min's 95% interval, which adds half an image to each cell of the 2 × 2 table."""
    total = count + 2
    difference = (gained - lost) / total
    variance = ((gained + lost + 1) / total - difference**2) / total
    return normal_interval(difference, math.sqrt(variance), -1.0)


def holm(p_values: list[float]) -> list[float]:
    """Corrects for the number of tests, so many classes bring no more false alarms than one."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[at] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[at]))
    return adjusted


def normal_interval(centre: float, spread: float, lowest: float = 0.0) -> list[float]:
    """At 95%, for a figure that is at most 1."""
    reach = Z * spread
    return [max(lowest, centre - reach), min(1.0, centre + reach)]


def precision_recall_f1(
    right: npt.NDArray[np.int64], said: npt.NDArray[np.int64], true: npt.NDArray[np.int64]
) -> list[npt.NDArray[np.float64]]:
    """From each class's counts of images. A share of no images is 0."""
    shares = (right, said), (right, true), (2 * right, said + true)
    return [part / np.maximum(whole, 1) for part, whole in shares]

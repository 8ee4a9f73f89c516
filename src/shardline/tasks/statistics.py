"""Intervals and tests.

In a paired comparison only the images on which two models differ count: those `gained` by the
challenger and those `lost`.
"""

import math

from scipy import stats

_Z = float(stats.norm.ppf(0.975))


def proportion_interval(successes: float, count: float) -> list[float]:
    """Wilson's 95% interval. With groups, the counts need not be whole."""
    centre = successes + _Z**2 / 2
    reach = _Z * math.sqrt(max(0, successes * (count - successes)) / count + _Z**2 / 4)
    low, high = ((centre + sign * reach) / (count + _Z**2) for sign in (-1, 1))
    return [low if successes else 0.0, high if successes < count else 1.0]


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value."""
    return min(1.0, 2 * worse(min(gained, lost), max(gained, lost)))


def worse(gained: int, lost: int) -> float:
    """The exact one-sided p-value for a loss at least this large."""
    return float(stats.binom.cdf(gained, gained + lost, 0.5))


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
    reach = _Z * spread
    return [max(lowest, centre - reach), min(1.0, centre + reach)]

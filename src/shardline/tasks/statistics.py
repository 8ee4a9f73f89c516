"""Intervals and tests.

In a paired comparison only the images on which two models differ count: those `gained` by the
challenger and those `lost`.
"""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from scipy import special  # scipy.stats takes five times as long to import, in every step.

Z = float(special.ndtri(0.975))


def least_share(successes: float, count: float, risk: float) -> float:
    """Clopper and Pearson's lower bound, which is too high with at most this chance.

    With groups, the counts need not be whole.
    """
    if successes <= 0:
        return 0.0
    return float(special.betaincinv(successes, max(0, count - successes) + 1, risk))


def proportion_interval(successes: float, count: float) -> list[float]:
    """The exact 95% interval. Wilson's covers as little as 84% for a nearly perfect model."""
    return [least_share(successes, count, 0.025), 1 - least_share(count - successes, count, 0.025)]


def mean_interval(shares: Sequence[float], counts: Sequence[float]) -> list[float]:
    """At 95%, for the mean of independent shares.

    Zou and Donner's is too narrow for many small counts, and that of one pooled share is where the
    shares differ much. This spans both.
    """
    intervals = [proportion_interval(s * n, n) for s, n in zip(shares, counts, strict=True)]
    below, above = np.linalg.norm(np.transpose(intervals) - shares, axis=1) / len(shares)
    mean, worth = float(np.mean(shares)), len(shares) ** 2 / sum(1 / count for count in counts)
    low, high = proportion_interval(mean * worth, worth)
    return [max(0.0, min(low, float(mean - below))), min(1.0, max(high, float(mean + above)))]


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

"""Images of one group succeed and fail together, so they count for less than as many others."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
from scipy import special

from shardline.sources.columnar import Rows
from shardline.tasks import statistics
from shardline.tasks.task import Answer


def numbered(answers: Iterable[Answer]) -> Rows:
    """Each image's group, from 0. An image with none is a group of its own."""
    numbers: dict[str | int, int] = {}
    names = (answer.image.group or at for at, answer in enumerate(answers))
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def count(groups: Rows) -> int | None:
    """None if every image stands alone."""
    distinct = len(np.unique(groups))
    return distinct if distinct < len(groups) else None


def effective_count(values: npt.ArrayLike, groups: Rows) -> float:
    """How many independent images would pin down the mean of these values as well.

    It is Korn and Graubard's, which also allows for the spread being taken from few groups.
    """
    if (distinct := count(groups)) is None or distinct == 1:
        return distinct or len(groups)
    deviations = np.asarray(values, float) - np.mean(np.asarray(values, float))
    alone = (deviations**2).sum()
    together = (np.bincount(groups, deviations) ** 2).sum() * distinct / (distinct - 1)
    if not alone:  # Nothing shows how alike a group's images are, so they count as one.
        return float(len(groups) ** 2 / (np.bincount(groups) ** 2).sum())
    few_groups = (statistics.Z / special.stdtrit(distinct - 1, 0.975)) ** 2
    return float(max(1, len(groups) * few_groups * alone / max(together, alone)))


def chance_of_at_most(nets: Rows) -> float:
    """Of a sum this low, if each group's net gain could as well have been a loss. It is exact."""
    sizes = np.abs(nets[nets != 0])
    ones = int((sizes == 1).sum())
    # Of each total of the gains.
    chances = np.diff(statistics.binomial_at_most(np.arange(ones + 1), ones, 0.5), prepend=0)
    for size in sizes[sizes > 1]:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, float(chances[: nets[nets > 0].sum() + 1].sum()))

"""Paired comparisons: two models' scores on the same images, and the difference's uncertainty."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from typing_extensions import override

from shardline.table.columnar import Mask, Rows
from shardline.tasks import statistics

_LARGEST_STEP = 1 / 8
"""The cap on `step`. Even with few groups, a drop in many images is not put down to one group."""


@dataclass(frozen=True)
class Tally:
    """The counts of a paired comparison of two models' accuracy.

    `gained` counts the images that only the challenger gets right, and `lost` those that only the
    champion does.
    """

    images: int = 0
    right: int = 0
    """The number of images that the champion gets right."""
    gained: int = 0
    lost: int = 0

    @property
    def champion(self) -> float:
        """The champion's accuracy."""
        return self.right / max(1, self.images)

    @property
    def challenger(self) -> float:
        """The challenger's accuracy."""
        return (self.right + self.gained - self.lost) / max(1, self.images)

    @property
    def difference(self) -> float:
        """The challenger's accuracy minus the champion's."""
        return (self.gained - self.lost) / max(1, self.images)

    @property
    def interval(self) -> list[float]:
        """The 95% confidence interval of the difference."""
        return statistics.difference_interval(self.gained, self.lost, self.images)

    @property
    def p_value(self) -> float:
        """The two-sided p-value of the difference, by McNemar's exact test."""
        return statistics.mcnemar(self.gained, self.lost)

    @property
    def p_value_of_drop(self) -> float:
        """The one-sided p-value of the challenger being at least this far behind."""
        return statistics.mcnemar_one_sided(self.gained, self.lost)

    @property
    def churn(self) -> float:
        """The estimated share of answers that changed by chance: gains and losses that cancel."""
        return (2 * min(self.gained, self.lost) + bool(self.gained)) / max(1, self.images)

    @property
    def step(self) -> float:
        """How far the score moves when one answer changes."""
        return 1 / max(1, self.images)

    def sampling_error(self, whole: "Difference") -> float:
        """Returns the standard deviation of the difference between two equally good models.

        A few images give a poor estimate of their own churn. So they are given at least the churn
        of the `whole` set that they are part of, and more if they are harder than that set.
        """
        usual = whole.churn * max(
            1.0, _champion_variance(self) / max(_champion_variance(whole), 0.01)
        )
        return math.sqrt(max(self.churn, usual) * self.step)


@dataclass(frozen=True, kw_only=True)
class GroupedTally(Tally):
    """A `Tally` whose interval and tests treat groups, not images, as independent."""

    changes: Rows
    """For each image: 1 if gained, -1 if lost, else 0."""
    group_numbers: Rows

    @property
    @override
    def interval(self) -> list[float]:
        count = statistics.effective_count(self.changes, self.group_numbers)
        worth = count / self.images
        return statistics.difference_interval(self.gained * worth, self.lost * worth, count)

    @property
    @override
    def p_value(self) -> float:
        return min(
            1.0, 2 * self.p_value_of_drop, 2 * statistics.sign_flip_p_value(-self._net_gains)
        )

    @property
    @override
    def p_value_of_drop(self) -> float:
        return statistics.sign_flip_p_value(self._net_gains)

    @property
    @override
    def step(self) -> float:
        """How far the score moves in one step. A group's answers that change together are one."""
        together = (self._net_gains**2).sum() / max(1, self.gained + self.lost)
        return max(1 / self.images, min(float(together) / self.images, _LARGEST_STEP))

    @property
    def _net_gains(self) -> Rows:
        return np.bincount(self.group_numbers, self.changes).astype(np.int64)


def _champion_variance(tally: "Difference") -> float:
    """Returns the Bernoulli variance of whether the champion gets one image right."""
    return tally.champion * (1 - tally.champion)


def tally(challenger: Mask, champion: Mask, group_numbers: Rows) -> Tally:
    """Counts a paired comparison, from masks of the images that each model got right."""
    changes = challenger.astype(np.int64) - champion
    counts = len(champion), int(champion.sum()), int((changes > 0).sum()), int((changes < 0).sum())
    if statistics.group_count(group_numbers):
        return GroupedTally(*counts, changes=changes, group_numbers=group_numbers)
    return Tally(*counts)


@dataclass(frozen=True)
class Resampled:
    """The counterpart of `Tally` for a score that is not a proportion, such as average precision.

    Its standard deviation comes from a bootstrap.
    """

    images: int
    champion: float
    challenger: float
    std: float
    """The standard deviation of the difference."""
    groups: float
    """The number of independent images that the score rests on."""
    gained: int = 0
    lost: int = 0
    churn: float = 0.0

    @property
    def difference(self) -> float:
        """The challenger's score minus the champion's."""
        return self.challenger - self.champion

    @property
    def step(self) -> float:
        """About how far the score moves when one answer changes."""
        return max(1 / self.images, min(1 / self.groups, _LARGEST_STEP))

    def sampling_error(self, whole: "Difference") -> float:
        """Returns the bootstrap's standard deviation of the difference. `whole` is not needed."""
        return self.std

    @property
    def interval(self) -> list[float]:
        """The 95% confidence interval of the difference."""
        # Widened, because the bootstrap underestimates the standard deviation on few groups.
        std = math.hypot(self.std, 1 / (self.groups + 1))
        return statistics.normal_interval(self.difference, std, -1.0)

    @property
    def p_value(self) -> float:
        """The two-sided p-value of the difference."""
        return 2 * min(self.p_value_of_drop, 1 - self.p_value_of_drop)

    @property
    def p_value_of_drop(self) -> float:
        """The one-sided p-value of a drop, by Student's t, as a class may have few images."""
        if self.groups < 2:
            return 0.5
        return float(special.stdtr(self.groups - 1, self.difference / max(self.std, 1e-9)))


Difference = Tally | Resampled


class Paired(NamedTuple):
    """The differences between two models, overall and for each class that both know.

    Each model answers as it would when served.
    """

    overall: Difference
    by_class: Mapping[str, Difference]


NOTHING_COMPARED = Paired(Tally(), {})

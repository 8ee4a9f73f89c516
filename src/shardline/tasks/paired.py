"""Two models' scores on the same images, and how sure the difference is."""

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
"""However few the groups, a fall in a large part of the images is not put down to one of them."""


@dataclass(frozen=True)
class Tally:
    """Counts of paired answers. `gained` and `lost` are from the side of the challenger."""

    images: int = 0
    right: int = 0
    """By the rival."""
    gained: int = 0
    lost: int = 0

    @property
    def champion(self) -> float:
        """The rival's accuracy."""
        return self.right / max(1, self.images)

    @property
    def challenger(self) -> float:
        """The challenger's accuracy."""
        return (self.right + self.gained - self.lost) / max(1, self.images)

    @property
    def difference(self) -> float:
        """Positive if the challenger is ahead."""
        return (self.gained - self.lost) / max(1, self.images)

    @property
    def interval(self) -> list[float]:
        """Of the difference, at 95%."""
        return statistics.difference_interval(self.gained, self.lost, self.images)

    @property
    def p_value(self) -> float:
        """Of a difference this large, either way."""
        return statistics.mcnemar(self.gained, self.lost)

    @property
    def p_value_of_drop(self) -> float:
        """Of the challenger being this far behind."""
        return statistics.worse(self.gained, self.lost)

    @property
    def churn(self) -> float:
        """The share of images that changed by luck: what was gained, and as much of the loss."""
        return (2 * min(self.gained, self.lost) + bool(self.gained)) / max(1, self.images)

    @property
    def step(self) -> float:
        """How far the score moves when one answer changes."""
        return 1 / max(1, self.images)

    def sampling_error(self, whole: "Difference") -> float:
        """The standard deviation of the difference between two equally good models.

        A few images show little of their own churn. So they are given at least that of the `whole`
        that they are part of, and more if they are harder.
        """
        usual = whole.churn * max(1.0, _unsettled(self) / max(_unsettled(whole), 0.01))
        return math.sqrt(max(self.churn, usual) * self.step)


@dataclass(frozen=True, kw_only=True)
class GroupedTally(Tally):
    """A `Tally` whose interval and tests count groups."""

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
        return min(1.0, 2 * self.p_value_of_drop, 2 * statistics.chance_of_at_most(-self._nets))

    @property
    @override
    def p_value_of_drop(self) -> float:
        return statistics.chance_of_at_most(self._nets)

    @property
    @override
    def step(self) -> float:
        """Answers that change together are one step."""
        together = (self._nets**2).sum() / max(1, self.gained + self.lost)
        return max(1 / self.images, min(float(together) / self.images, _LARGEST_STEP))

    @property
    def _nets(self) -> Rows:
        return np.bincount(self.group_numbers, self.changes).astype(np.int64)


def _unsettled(tally: "Difference") -> float:
    """The variance of one of the rival's answers."""
    return tally.champion * (1 - tally.champion)


def tally(challenger: Mask, champion: Mask, group_numbers: Rows) -> Tally:
    """From whether each model got each image right."""
    changes = challenger.astype(np.int64) - champion
    counts = len(champion), int(champion.sum()), int((changes > 0).sum()), int((changes < 0).sum())
    if statistics.group_count(group_numbers):
        return GroupedTally(*counts, changes=changes, group_numbers=group_numbers)
    return Tally(*counts)


@dataclass(frozen=True)
class Resampled:
    """`Tally` for a score that is no share of images, so that its spread comes from a bootstrap."""

    images: int
    champion: float
    challenger: float
    std: float
    """The standard deviation of the difference."""
    groups: float
    """How many independent images the score rests on."""
    gained: int = 0
    lost: int = 0
    churn: float = 0.0

    @property
    def difference(self) -> float:
        """Positive if the challenger is ahead."""
        return self.challenger - self.champion

    @property
    def step(self) -> float:
        """About how far the score moves when one answer changes."""
        return max(1 / self.images, min(1 / self.groups, _LARGEST_STEP))

    def sampling_error(self, whole: "Difference") -> float:
        """As for a `Tally`. The bootstrap has measured it."""
        return self.std

    @property
    def interval(self) -> list[float]:
        """Of the difference, at 95%."""
        std = math.hypot(self.std, 1 / (self.groups + 1))  # A few hide much of it.
        return statistics.normal_interval(self.difference, std, -1.0)

    @property
    def p_value(self) -> float:
        """Of a difference this large, either way."""
        return 2 * min(self.p_value_of_drop, 1 - self.p_value_of_drop)

    @property
    def p_value_of_drop(self) -> float:
        """Student's, since a class may have only a few images."""
        if self.groups < 2:
            return 0.5
        return float(special.stdtr(self.groups - 1, self.difference / max(self.std, 1e-9)))


Difference = Tally | Resampled


class Paired(NamedTuple):
    """Over the classes that both models know, each answering as it would be served."""

    overall: Difference
    by_class: Mapping[str, Difference]


NOTHING_COMPARED = Paired(Tally(), {})

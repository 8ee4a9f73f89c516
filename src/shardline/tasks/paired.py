"""Two models' scores on the same images, and how sure the difference is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from typing_extensions import override

from shardline.sources.columnar import Mask, Rows
from shardline.tasks import groups, statistics


@dataclass(frozen=True)
class Tally:
    """Counts of paired answers. `gained` and `lost` are from the side of the challenger."""

    images: int = 0
    right: int = 0
    """By the rival."""
    gained: int = 0
    lost: int = 0

    @property
    def rival(self) -> float:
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
    def p_value_of_fall(self) -> float:
        """Of the challenger being this far behind."""
        return statistics.worse(self.gained, self.lost)


@dataclass(frozen=True, kw_only=True)
class GroupedTally(Tally):
    """A `Tally` whose interval and tests count groups."""

    changes: Rows
    """For each image: 1 if gained, -1 if lost, else 0."""
    group_numbers: Rows

    @property
    @override
    def interval(self) -> list[float]:
        count = groups.effective_count(self.changes, self.group_numbers)
        worth = count / self.images
        return statistics.difference_interval(self.gained * worth, self.lost * worth, count)

    @property
    @override
    def p_value(self) -> float:
        return min(1.0, 2 * self.p_value_of_fall, 2 * groups.chance_of_at_most(-self._nets))

    @property
    @override
    def p_value_of_fall(self) -> float:
        return groups.chance_of_at_most(self._nets)

    @property
    def _nets(self) -> Rows:
        return np.bincount(self.group_numbers, self.changes).astype(np.int64)


def tally(challenger: Mask, rival: Mask, group_numbers: Rows) -> Tally:
    """From whether each model got each image right."""
    changes = challenger.astype(np.int64) - rival
    counts = len(rival), int(rival.sum()), int((changes > 0).sum()), int((changes < 0).sum())
    if groups.count(group_numbers):
        return GroupedTally(*counts, changes=changes, group_numbers=group_numbers)
    return Tally(*counts)


@dataclass(frozen=True)
class Resampled:
    """`Tally` for a score that is no share of images, so that its spread comes from a bootstrap."""

    images: int
    rival: float
    challenger: float
    spread: float
    """The standard deviation of the difference."""
    groups: int
    gained: int = 0
    lost: int = 0

    @property
    def difference(self) -> float:
        """Positive if the challenger is ahead."""
        return self.challenger - self.rival

    @property
    def interval(self) -> list[float]:
        """Of the difference, at 95%."""
        return statistics.normal_interval(self.difference, self.spread, -1.0)

    @property
    def p_value(self) -> float:
        """Of a difference this large, either way."""
        return 2 * min(self.p_value_of_fall, 1 - self.p_value_of_fall)

    @property
    def p_value_of_fall(self) -> float:
        """Student's, since a class may have only a few images."""
        if self.groups < 2:
            return 0.5
        return float(special.stdtr(self.groups - 1, self.difference / max(self.spread, 1e-9)))


Difference = Tally | Resampled


class Paired(NamedTuple):
    """Overall and by class, where both models choose among the classes that both know."""

    overall: Difference
    by_class: Mapping[str, Difference]
    unrestricted: Mapping[str, Difference]
    """By class, with the challenger free to answer with its new classes, as it is in production."""


NOTHING_COMPARED = Paired(Tally(), {}, {})

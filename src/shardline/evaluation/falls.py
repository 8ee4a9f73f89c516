"""How far each score may fall, and the account of falls that keeps small ones from adding up.

A bar at the best score so far would rise with every lucky champion, until no model could reach it.
So the bar follows a rise only as far as luck cannot explain it, and never comes down.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from shardline.evaluation.comparison import Comparison
from shardline.records.evaluations import Shortfall
from shardline.settings import Gate
from shardline.tasks.paired import Difference
from shardline.tasks.task import Task

STEPS_OF_LUCK = 2
"""So many answers may always change for the worse. A few borderline images do on most nights."""

_PART_MARGIN = 0.03
"""Of a class or a slice. Equally good models place the borders between classes differently."""
_NEW_CLASS_MARGIN, _NEW_CLASS_PART_MARGIN = 0.03, 0.1
"""Even a real new class takes a few answers from the old ones."""
_ROUNDING = 1e-9


class Fall(NamedTuple):
    """One score of the champion, and of the challenger on the same images."""

    key: str
    """Names its account."""
    score_name: str
    images: int
    before: float
    after: float
    allowed: float
    earlier: float
    """The champion's own shortfall."""

    @property
    def total(self) -> float:
        """Below the bar, or below the champion if that is higher."""
        return self.before - self.after + max(0.0, self.earlier)

    @property
    def is_too_far(self) -> bool:
        """A model that is level with the champion never is."""
        return self.before - self.after > _ROUNDING and self.total > self.allowed + _ROUNDING

    @property
    def shortfall(self) -> Shortfall:
        """The challenger's, if it becomes the champion."""
        share = max(self.earlier + self.before - self.after, -self.allowed)
        return Shortfall(share=round(share, 12), images=self.images)


class _Score(NamedTuple):
    name: str
    images: int
    before: float
    after: float
    step: float
    luck: float


def measured(
    comparison: Comparison, shortfalls: Mapping[str, Shortfall], gate: Gate, task: Task
) -> Iterator[Fall]:
    """The whole score first, then each class, their mean, and each slice."""
    if not comparison.overall.images:
        return

    def score(name: str, tally: Difference) -> _Score:
        luck = tally.luck(comparison.overall)
        return _Score(name, tally.images, tally.rival, tally.challenger, tally.step, luck)

    classes = [
        score(f"{task.class_score_name} for {name!r}", tally)
        for name, tally in comparison.paired.by_class.items()
    ]
    slices = [score(f"score where {part}", tally) for part, tally in comparison.by_slice.items()]
    margin, part_margin, account = gate.margin, _PART_MARGIN, str(comparison.evidence)
    if comparison.new_classes:
        margin, part_margin = margin + _NEW_CLASS_MARGIN, _NEW_CLASS_PART_MARGIN
        account += ", with new classes"
    families = [([score(task.score_name, comparison.overall)], margin), (classes, part_margin)]
    if task.headline_name != task.score_name:
        families.append(([_mean(task.headline_name, classes)], max(margin, _PART_MARGIN)))
    if slices and gate.slices is not False:
        families.append((slices, part_margin))

    for scores, least in families:
        for name, images, before, after, step, luck in scores:
            risk = gate.significance / (len(scores) * len(families))
            deviations = float(special.ndtri(1 - risk))
            allowed = max(least, STEPS_OF_LUCK * step, step + deviations * luck)
            if not least:
                allowed = 0.0
            key = f"{account}: {name}"
            yield Fall(key, name, images, before, after, allowed, _carried(shortfalls, key, images))


def not_compared(classes: Iterable[str], comparisons: list[Comparison]) -> list[str]:
    """Those with so few images that are new to both models that no fall could have shown."""
    compared = {
        name
        for some in comparisons
        for name, tally in some.paired.by_class.items()
        if some.evidence != "seen" and tally.images > STEPS_OF_LUCK
    }
    return sorted(set(classes) - compared)


def _mean(name: str, classes: list[_Score]) -> _Score:
    _, images, before, after, steps, lucks = zip(*classes, strict=True)
    step, luck = max(steps) / len(classes), math.hypot(*lucks) / len(classes)
    return _Score(name, sum(images), float(np.mean(before)), float(np.mean(after)), step, luck)


def _carried(shortfalls: Mapping[str, Shortfall], key: str, images: int) -> float:
    """More images allow less for luck, and what was put down to luck shrinks in step."""
    if (shortfall := shortfalls.get(key)) is None:
        return 0.0
    return shortfall.share * math.sqrt(min(1.0, shortfall.images / images))

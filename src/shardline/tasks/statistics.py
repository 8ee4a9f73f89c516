"""Intervals, tests and calibration, and the threshold from which answers can be trusted."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
from scipy import special  # scipy.stats takes five times as long to import, in every step.

from shardline.records.evaluations import ConfidenceBin
from shardline.records.thresholds import Balanced, Coverage, Review
from shardline.table.columnar import Rows
from shardline.tasks.answers import Answer

Z = float(special.ndtri(0.975))

_POINTS = 200
_EVEN = 0.5
_RISK = 0.05
"""That a threshold does not meet its target."""
_MOST_STARTS = 4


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


def normal_interval(centre: float, std: float, lowest: float = 0.0) -> list[float]:
    """At 95%, for a figure that is at most 1."""
    reach = Z * std
    return [max(lowest, centre - reach), min(1.0, centre + reach)]


def precision_recall_f1(
    right: npt.NDArray[np.int64], said: npt.NDArray[np.int64], true: npt.NDArray[np.int64]
) -> list[npt.NDArray[np.float64]]:
    """From each class's counts of images. A share of no images is 0."""
    shares = (right, said), (right, true), (2 * right, said + true)
    return [part / np.maximum(whole, 1) for part, whole in shares]


def group_numbers(answers: Iterable[Answer]) -> Rows:
    """Each image's group, from 0. An image with none is a group of its own."""
    numbers: dict[str | int, int] = {}
    names = (answer.image.group or at for at, answer in enumerate(answers))
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def group_count(groups: Rows) -> int | None:
    """None if every image stands alone."""
    distinct = len(np.unique(groups))
    return distinct if distinct < len(groups) else None


def effective_count(values: npt.ArrayLike, groups: Rows) -> float:
    """How many independent images would pin down the mean of these values as well.

    It is Korn and Graubard's, which also allows for the spread being taken from few groups.
    """
    if (distinct := group_count(groups)) is None or distinct == 1:
        return distinct or len(groups)
    deviations = np.asarray(values, float) - np.mean(np.asarray(values, float))
    alone = (deviations**2).sum()
    together = (np.bincount(groups, deviations) ** 2).sum() * distinct / (distinct - 1)
    if not alone:  # Nothing shows how alike a group's images are, so they count as one.
        return float(len(groups) ** 2 / (np.bincount(groups) ** 2).sum())
    few_groups = (Z / special.stdtrit(distinct - 1, 0.975)) ** 2
    return float(max(1, len(groups) * few_groups * alone / max(together, alone)))


def chance_of_at_most(nets: Rows) -> float:
    """Of a sum this low, if each group's net gain could as well have been a loss. It is exact."""
    sizes = np.abs(nets[nets != 0])
    ones = int((sizes == 1).sum())
    # Of each total of the gains.
    chances = np.diff(binomial_at_most(np.arange(ones + 1), ones, 0.5), prepend=0)
    for size in sizes[sizes > 1]:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, float(chances[: nets[nets > 0].sum() + 1].sum()))


def confidence_bins(confidences: npt.ArrayLike, outcomes: npt.ArrayLike) -> list[ConfidenceBin]:
    """Accuracy against confidence, in ten bins of equal width. Empty ones are left out."""
    said, was_right = np.ravel(confidences).astype(float), np.ravel(outcomes)
    numbers = np.minimum(9, (10 * said).astype(int))
    return [
        ConfidenceBin(
            confidence=float(said[members].mean()),
            accuracy=float(was_right[members].mean()),
            count=int(members.sum()),
        )
        for members in (numbers == number for number in np.unique(numbers))
    ]


def calibration_error(parts: Sequence[ConfidenceBin]) -> float:
    """The mean gap between the two."""
    gaps = sum(part.count * abs(part.accuracy - part.confidence) for part in parts)
    return gaps / sum(part.count for part in parts)


def pooled_bins(parts: Sequence[ConfidenceBin], least: int = 20) -> list[ConfidenceBin]:
    """Joins neighbours until each has `least` answers. The accuracy of a few is mostly chance."""
    groups: list[list[ConfidenceBin]] = [[]]
    for part in parts:
        groups[-1].append(part)
        if sum(member.count for member in groups[-1]) >= least:
            groups.append([])
    if len(groups) > 1:
        too_few = groups.pop()
        groups[-1] += too_few
    return [_joined(group) for group in groups if group]


def _joined(parts: Sequence[ConfidenceBin]) -> ConfidenceBin:
    count = sum(part.count for part in parts)
    return ConfidenceBin(
        confidence=sum(part.count * part.confidence for part in parts) / count,
        accuracy=sum(part.count * part.accuracy for part in parts) / count,
        count=count,
    )


def log_loss(likelihoods: npt.ArrayLike) -> float:
    """From the probabilities that were given to the truth. It is finite even if one is 0."""
    return float(-np.log(np.maximum(likelihoods, np.finfo(np.float32).eps)).mean())


def coverage_curve(
    confidences: npt.ArrayLike, is_right: npt.ArrayLike, weights: npt.ArrayLike = 1
) -> list[Coverage]:
    """Counts the answers and the right ones, from the surest answers to all of them.

    Equally sure ones are never parted. With `weights`, the mistakes are rounded up.
    """
    order = np.argsort(-np.asarray(confidences), kind="stable")
    ranked, each = np.asarray(confidences)[order], np.broadcast_to(weights, order.shape)[order]
    answered = np.cumsum(each).round()
    wrong = np.ceil(np.cumsum(each * np.logical_not(is_right)[order]).round(6))
    ends = np.flatnonzero(np.diff(ranked, append=-1))
    if len(ends) > _POINTS:
        ends = ends[np.linspace(0, len(ends) - 1, _POINTS).round().astype(int)]
    return [
        Coverage(
            confidence=float(ranked[end]),
            answered=int(answered[end]),
            right=max(0, int(answered[end] - wrong[end])),
        )
        for end in ends
    ]


def balanced_coverage(
    confidences: npt.ArrayLike, is_right: npt.ArrayLike, labels: Sequence[str], worth_each: float
) -> Balanced | None:
    """Weights the held-out answers so that the commonest label and all others count the same.

    Returns None unless over half of `labels`, the true ones, are the same. `worth_each` is as for
    `Review`.
    """
    ((commonest, count),) = collections.Counter(labels).most_common(1)
    total, others = len(labels), len(labels) - count
    if count <= others:
        return None
    if not others:  # Nothing shows that any other label would be noticed.
        curve = coverage_curve(confidences, np.zeros(total, bool))
        return Balanced(commonest=commonest, held_out=curve, worth_each=worth_each)
    weights = total / 2 / np.where([label == commonest for label in labels], count, others)
    return Balanced(
        commonest=commonest,
        held_out=coverage_curve(confidences, is_right, weights),
        worth_each=worth_each * 4 * count * others / total**2,  # Kish's effective sample size.
    )


def review_aimed_at(review: Review, precision: float) -> Review:
    """Returns the review rule with this target, and with the threshold that meets it."""
    thresholds = [
        least_confidence(curve.held_out, precision, curve.worth_each)
        for curve in (review, review.balanced or review)
    ]
    met = [threshold for threshold in thresholds if threshold is not None]
    return review.replace(
        precision=precision, least_confidence=max(met) if met == thresholds else None
    )


def fewest_to_show(precision: float, risk: float = _RISK) -> int:
    """Fewer independent answers could all be right by luck, though this target is not met."""
    return math.ceil(math.log(risk) / math.log(precision))


def held_out_needed(review: Review) -> int:
    """Returns how many held-out images, in the same groups and classes, could show the target."""
    worth_each = (review.balanced or review).worth_each
    return math.ceil(fewest_to_show(review.precision) / worth_each) if review.precision else 0


def least_confidence(
    held_out: Sequence[Coverage], precision: float, worth_each: float = 1.0
) -> float | None:
    """A threshold that meets the target with 95% confidence; None if none can be shown to.

    The lowest of all thresholds that pass a test would be a lucky one. So from each of a few
    starts, which share the risk, it is lowered only until a test first fails.
    """
    if not held_out or not precision:
        return 0.0
    total = held_out[-1].answered
    starts = int(np.clip(total * worth_each // (2 * fewest_to_show(precision)), 1, _MOST_STARTS))
    risk = _RISK / starts
    fewest = fewest_to_show(precision, risk) / worth_each

    def passes(point: Coverage) -> bool:
        counts = point.right * worth_each, point.answered * worth_each
        return least_share(*counts, risk) >= precision

    passed: list[Coverage] = []
    for start in range(starts):
        first = max(fewest, total * (start + 0.5) / starts)
        passed += itertools.takewhile(passes, (p for p in held_out if p.answered >= first))
    if not passed:
        return None
    lowest = min(point.confidence for point in passed)
    return min(lowest, _EVEN) if held_out[-1] in passed else lowest

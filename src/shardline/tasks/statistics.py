"""Confidence intervals, significance tests, calibration, and the review threshold.

Here and in the metrics, `worth` is an effective sample size, and `worth_each` is that size divided
by the number of images.
"""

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
"""The accepted probability that a threshold does not meet its target."""
_MOST_STARTS = 4


def proportion_lower_bound(successes: float, count: float, risk: float) -> float:
    """Returns the Clopper-Pearson lower confidence bound of a proportion.

    The bound is too high with probability at most `risk`. The counts may be fractional, as
    effective counts of grouped images are.
    """
    if successes <= 0:
        return 0.0
    return float(special.betaincinv(successes, max(0, count - successes) + 1, risk))


def proportion_interval(successes: float, count: float) -> list[float]:
    """Returns the exact (Clopper-Pearson) 95% interval of a proportion.

    Wilson's interval covers as little as 84% for a nearly perfect model.
    """
    return [
        proportion_lower_bound(successes, count, 0.025),
        1 - proportion_lower_bound(count - successes, count, 0.025),
    ]


def mean_interval(shares: Sequence[float], counts: Sequence[float]) -> list[float]:
    """Returns a 95% interval for the mean of independent proportions with these sample sizes.

    Zou and Donner's interval is too narrow for many small counts. The interval of one pooled
    proportion is too narrow where the proportions differ much. The result spans both.
    """
    intervals = [proportion_interval(s * n, n) for s, n in zip(shares, counts, strict=True)]
    below, above = np.linalg.norm(np.transpose(intervals) - shares, axis=1) / len(shares)
    mean, worth = float(np.mean(shares)), len(shares) ** 2 / sum(1 / count for count in counts)
    low, high = proportion_interval(mean * worth, worth)
    return [max(0.0, min(low, float(mean - below))), min(1.0, max(high, float(mean + above)))]


def binomial_at_most(
    successes: int | npt.NDArray[np.int64], trials: int, chance: float
) -> npt.NDArray[np.float64]:
    """Returns the binomial probability of at most this many successes.

    It avoids `special.bdtr`, which loses precision on many trials.
    """
    failures = trials - successes
    return np.where(failures > 0, special.betaincc(successes + 1, failures, chance), 1.0)


def mcnemar(gained: int, lost: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test."""
    return min(1.0, 2 * mcnemar_one_sided(min(gained, lost), max(gained, lost)))


def mcnemar_one_sided(gained: int, lost: int) -> float:
    """Returns McNemar's exact one-sided p-value for a net loss at least this large."""
    return float(binomial_at_most(gained, gained + lost, 0.5))


def difference_interval(gained: float, lost: float, count: float) -> list[float]:
    """Returns Agresti and Min's 95% interval for the difference of two paired proportions.

    It adds half an image to each cell of the 2 × 2 table.
    """
    total = count + 2
    difference = (gained - lost) / total
    variance = ((gained + lost + 1) / total - difference**2) / total
    return normal_interval(difference, math.sqrt(variance), -1.0)


def holm(p_values: list[float]) -> list[float]:
    """Returns Holm-corrected p-values, so that many tests raise no more false alarms than one."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[at] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[at]))
    return adjusted


def normal_interval(centre: float, std: float, lowest: float = 0.0) -> list[float]:
    """Returns the normal 95% interval, clipped to the range from `lowest` to 1."""
    reach = Z * std
    return [max(lowest, centre - reach), min(1.0, centre + reach)]


def prediction_limit(values: npt.NDArray[np.float32], risk: float) -> float:
    """Returns the value that a new draw exceeds with probability `risk`, if all are normal."""
    count = len(values)
    deviations = special.stdtrit(count - 1, 1 - risk) * (1 + 1 / count) ** 0.5
    return float(values.mean() + deviations * values.std(ddof=1))


def robust_moments(logarithms: npt.NDArray[np.float32]) -> tuple[float, float]:
    """Returns the median of log distances, and a standard deviation that outliers do not affect.

    That is at least 5% of a distance, as less would be within the noise of a camera or a runtime.
    """
    median = float(np.median(logarithms))
    return median, max(0.05, 1.4826 * float(np.median(np.abs(logarithms - median))))


def auroc(scores: npt.NDArray[np.float32], is_positive: npt.NDArray[np.bool_]) -> float:
    """Returns the probability that a positive scores above a negative. A tie counts as half."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def precision_recall_f1(
    right: npt.NDArray[np.int64], said: npt.NDArray[np.int64], true: npt.NDArray[np.int64]
) -> list[npt.NDArray[np.float64]]:
    """Returns the precision, recall and F1 of each class. A ratio over no images is 0.

    The arguments count for each class its true positives, its predictions and its true images.
    """
    shares = (right, said), (right, true), (2 * right, said + true)
    return [part / np.maximum(whole, 1) for part, whole in shares]


def group_numbers(answers: Iterable[Answer]) -> Rows:
    """Returns each image's group number, from 0. An ungrouped image is a group of its own."""
    numbers: dict[str | int, int] = {}
    names = (answer.image.group or at for at, answer in enumerate(answers))
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def group_count(groups: Rows) -> int | None:
    """Returns the number of groups, or None if every image is a group of its own."""
    distinct = len(np.unique(groups))
    return distinct if distinct < len(groups) else None


def effective_count(values: npt.ArrayLike, groups: Rows) -> float:
    """Returns the effective sample size for the mean of these values, given their groups.

    That is the number of independent images that would estimate the mean as precisely. It is Korn
    and Graubard's formula, which also allows for a variance estimated from few groups.
    """
    if (distinct := group_count(groups)) is None or distinct == 1:
        return distinct or len(groups)
    deviations = np.asarray(values, float) - np.mean(np.asarray(values, float))
    alone = (deviations**2).sum()
    together = (np.bincount(groups, deviations) ** 2).sum() * distinct / (distinct - 1)
    if not alone:  # Nothing shows how alike a group's images are, so each group counts once.
        return float(len(groups) ** 2 / (np.bincount(groups) ** 2).sum())
    few_groups = (Z / special.stdtrit(distinct - 1, 0.975)) ** 2
    return float(max(1, len(groups) * few_groups * alone / max(together, alone)))


def sign_flip_p_value(nets: Rows) -> float:
    """Returns the exact p-value of a sign-flip test on each group's net gain.

    That is the probability of a sum this low, if each net gain could as well have been a loss.
    """
    sizes = np.abs(nets[nets != 0])
    ones = int((sizes == 1).sum())
    # The probability of each possible total of the gains.
    chances = np.diff(binomial_at_most(np.arange(ones + 1), ones, 0.5), prepend=0)
    for size in sizes[sizes > 1]:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, float(chances[: nets[nets > 0].sum() + 1].sum()))


def confidence_bins(confidences: npt.ArrayLike, outcomes: npt.ArrayLike) -> list[ConfidenceBin]:
    """Returns accuracy against confidence, in ten bins of equal width. Empty bins are omitted."""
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
    """Returns the expected calibration error: the mean gap between accuracy and confidence."""
    gaps = sum(part.count * abs(part.accuracy - part.confidence) for part in parts)
    return gaps / sum(part.count for part in parts)


def log_loss(likelihoods: npt.ArrayLike) -> float:
    """Returns the mean log loss from the true labels' probabilities. It is finite even for a 0."""
    return float(-np.log(np.maximum(likelihoods, np.finfo(np.float32).eps)).mean())


def coverage_curve(
    confidences: npt.ArrayLike, is_right: npt.ArrayLike, weights: npt.ArrayLike = 1
) -> list[Coverage]:
    """Counts the answers and the right ones at each confidence threshold, the highest first.

    Answers of equal confidence are never separated. With `weights`, the mistakes are rounded up.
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
    """Returns the fewest independent answers that can show that a precision target is met.

    Fewer could all be right by chance, with probability over `risk`, though the target is missed.
    """
    return math.ceil(math.log(risk) / math.log(precision))


def held_out_needed(review: Review) -> int:
    """Returns how many held-out images, in the same groups and classes, could show the target."""
    worth_each = (review.balanced or review).worth_each
    return math.ceil(fewest_to_show(review.precision) / worth_each) if review.precision else 0


def least_confidence(
    held_out: Sequence[Coverage], precision: float, worth_each: float = 1.0
) -> float | None:
    """Returns a confidence threshold that meets the precision target with 95% confidence.

    Returns None if no threshold can be shown to meet it.

    The lowest of all thresholds that pass a test would probably have passed by chance. So this uses
    fixed-sequence testing: from each of a few starting points, which share the risk, the threshold
    is lowered only until a test first fails.
    """
    if not held_out or not precision:
        return 0.0
    total = held_out[-1].answered
    starts = int(np.clip(total * worth_each // (2 * fewest_to_show(precision)), 1, _MOST_STARTS))
    risk = _RISK / starts
    fewest = fewest_to_show(precision, risk) / worth_each

    def passes(point: Coverage) -> bool:
        counts = point.right * worth_each, point.answered * worth_each
        return proportion_lower_bound(*counts, risk) >= precision

    passed: list[Coverage] = []
    for start in range(starts):
        first = max(fewest, total * (start + 0.5) / starts)
        passed += itertools.takewhile(passes, (p for p in held_out if p.answered >= first))
    if not passed:
        return None
    lowest = min(point.confidence for point in passed)
    return min(lowest, _EVEN) if held_out[-1] in passed else lowest

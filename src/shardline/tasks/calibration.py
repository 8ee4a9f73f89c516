"""Whether a model is right as often as it says."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardline.records.evaluations import ConfidenceBin


def bins(confidences: npt.ArrayLike, outcomes: npt.ArrayLike) -> list[ConfidenceBin]:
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


def error(parts: Sequence[ConfidenceBin]) -> float:
    """The mean gap between the two."""
    gaps = sum(part.count * abs(part.accuracy - part.confidence) for part in parts)
    return gaps / sum(part.count for part in parts)


def pooled(parts: Sequence[ConfidenceBin], least: int = 20) -> list[ConfidenceBin]:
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

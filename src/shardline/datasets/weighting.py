"""How much each class weighs in training, so that a rare one is not outvoted."""

import numpy as np

from shardline.datasets.dataset import Dataset

_NEARLY_EVEN, _UNEVEN = 2.0, 8.0
"""Of the largest class to the smallest. Between them the weights rise gradually, so that no one
night's images turn the model into another."""
_FEWEST = 10
"""A smaller class counts as this many, or its few images would each outweigh hundreds."""


def _counts(dataset: Dataset) -> list[int]:
    counts = dataset.manifest.class_counts["train"]
    return [max(count, _FEWEST) for count in counts]


def _strength(dataset: Dataset) -> float:
    """From 0 for no weights to 1 for balanced ones. Ranking several labels needs none."""
    if dataset.task.has_thresholds:
        return 0.0
    counts = _counts(dataset)
    ratio = max(counts) / min(counts)
    return float(np.interp(np.log(ratio), np.log([_NEARLY_EVEN, _UNEVEN]), [0, 1]))


def is_uneven(dataset: Dataset) -> bool:
    """Whether `train.class_weights=auto` weights its classes."""
    return _strength(dataset) > 0


def weights(dataset: Dataset, kind: str) -> tuple[float, ...]:
    """For a recipe's `class_weights`; empty for none."""
    if kind == "none":
        return ()
    if kind == "balanced":
        counts = dataset.manifest.class_counts["train"]
        return dataset.task.balancing_weights(counts, dataset.count("train"))
    sizes = np.array(_counts(dataset), float)
    relative = sizes ** -_strength(dataset)
    return tuple((relative / np.average(relative, weights=sizes)).tolist())

"""Assigns images to splits by a hash of their content or group, so none moves as the data grows."""

import hashlib
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from shardline.records.datasets import SPLITS
from shardline.settings import Data
from shardline.table.columnar import Coded, Rows
from shardline.table.examples import Examples
from shardline.table.images import Images

# A stricter split has a larger number. An image that is given in two splits gets the stricter.
_NONE, _TRAIN, _VALIDATION, _TEST = range(-1, 3)
_FEWEST_TO_DOMINATE = 10

NEVER_TESTED = "picked in review"
"""The value of `placed_by` that keeps an image in the training split."""
ALWAYS_TESTED = "sampled in review"
"""The value of `placed_by` that keeps an image in the test split."""


def position(key: str) -> float:
    """Hashes a group or an id to a point in [0, 1). Changing the hash would move users' images."""
    return (int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 11) / 2**53


def keys(examples: Examples) -> list[str]:
    """Returns each row's split key, which `position` hashes: its `placed_by`, group or id."""
    columns = map(examples.values, ("placed_by", "group", "id"))
    return [placed_by or group or id for placed_by, group, id in zip(*columns, strict=True)]


def by_position(points: npt.NDArray[np.float64], validation: float, test: float) -> Rows:
    """Returns each point's split as an index into `SPLITS`, given the held-out fractions."""
    return np.where(points < test, _TEST, np.where(points >= 1 - validation, _VALIDATION, _TRAIN))


def assign_splits(examples: Examples, images: Images, settings: Data) -> tuple[Examples, list[str]]:
    """Assigns every image a split, the same for all its files. Also returns notes for the user."""
    rows = np.flatnonzero(images.of_row >= 0)
    image, groups = images.of_row[rows], examples.coded("group")
    split = examples.coded("given_split").numbered(SPLITS)
    given = _strictest(image, split[rows], len(images))
    of_group = _strictest(groups.codes[rows], split[rows], len(groups.values))
    of_group[[code for code, name in enumerate(groups.values) if not name]] = _NONE
    present = set(np.unique(given).tolist())
    supplied = {
        "validation": 0.0 if _VALIDATION in present else settings.validation,
        "test": 0.0 if _TEST in present else settings.test,
    }

    chosen = np.where(given[image] == _NONE, of_group[groups.codes[rows]], given[image])
    for start, shares in (
        (_TRAIN, tuple(supplied.values())),
        (_NONE, (settings.validation, settings.test)),
    ):
        undecided = chosen == start
        chosen[undecided] = _by_hash(examples, rows[undecided], *shares)
    split[rows] = _strictest(image, chosen, len(images))[image]

    notes = []
    missing = [f"{name} ({share:.0%})" for name, share in supplied.items() if share]
    if _TRAIN in present and missing:
        notes.append(f"Taken from the training images, as none was given: {', '.join(missing)}.")
    grouped = rows[~groups.where("")[rows]]
    places = np.unique(groups.codes[grouped].astype(np.int64) * len(SPLITS) + split[grouped])
    if extra := len(places) - len(np.unique(places // len(SPLITS))):
        notes.append(
            f"Groups cross splits in {extra:,} places, because their images were given different "
            "splits or also belong to another group. Scores may be too high."
        )
    notes += _imbalance_notes(
        groups, grouped, split, np.bincount(split[rows], minlength=len(SPLITS)), settings
    )
    return examples.with_column("split", Coded(split + 1, ["", *SPLITS])), notes


def _imbalance_notes(
    groups: Coded, grouped: Rows, split: Rows, sizes: Rows, settings: Data
) -> Iterator[str]:
    """Yields a warning for each held-out split that one group dominates, or that is too small.

    `grouped` are the rows that have a group, and `sizes` is the number of rows in each split.
    """
    for number, share in ((_VALIDATION, settings.validation), (_TEST, settings.test)):
        counts, size = groups.counts(grouped[split[grouped] == number]), int(sizes[number])
        largest = max(counts, key=counts.__getitem__, default="")
        if counts and counts[largest] >= max(_FEWEST_TO_DOMINATE, size / 3):
            yield (
                f"One group, {largest!r}, has {counts[largest]:,} of the {size:,} {SPLITS[number]} "
                "images, so their score says much about it and little about others. A split "
                "column lets you place it."
            )
        elif (
            2 * len(grouped) > sizes.sum() and size + _FEWEST_TO_DOMINATE < share * sizes.sum() / 2
        ):
            yield (
                f"Whole groups are placed, which leaves {size:,} of {sizes.sum():,} images for "
                f"{SPLITS[number]}. Raising data.{SPLITS[number]} adds groups."
            )


def _strictest(owners: Rows, splits: Rows, count: int) -> Rows:
    strictest = np.full(count, _NONE, np.int8)
    np.maximum.at(strictest, owners, splits.astype(np.int8))
    return strictest


def _by_hash(examples: Examples, rows: Rows, validation: float, test: float) -> Rows:
    parts = [np.empty(0, np.int8)]
    for part in examples.only("id", "group", "placed_by").batches(rows):
        drawn = by_position(np.array(list(map(position, keys(part)))), validation, test)
        drawn[part.where("placed_by", NEVER_TESTED)] = _TRAIN
        drawn[part.where("placed_by", ALWAYS_TESTED)] = _TEST
        parts.append(drawn.astype(np.int8))
    return np.concatenate(parts)

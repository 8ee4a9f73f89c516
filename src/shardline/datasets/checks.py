"""Reasons why some examples should not become a dataset. `rows` are those of its images."""

import collections
import re

import numpy as np

from shardline import limits
from shardline.errors import InputError, first_few
from shardline.records.datasets import Manifest
from shardline.settings import Data
from shardline.sources.columnar import Rows
from shardline.sources.examples import Examples


def require_trainable(examples: Examples, rows: Rows, source: str) -> None:
    """A classifier needs training images, of at least two classes."""
    if not len(rows):
        reasons: collections.Counter[str] = collections.Counter()
        for reason, count in examples.coded("reason").counts().items():
            reasons[re.sub(r"^row \d+: ", "", reason) or "label conflict"] += count
        found = ", ".join(f"{count:,} × {reason}" for reason, count in reasons.most_common(3))
        raise InputError(
            f"No usable images in {source} ({found or 'it is empty'}).\n"
            "Expected one folder of images per class, such as SOURCE/cat/1.jpg, "
            "or a label file with a path and a label in each row."
        )
    classes = examples.coded("label").counts(rows).keys()
    if len(classes) == 1:
        second = examples.by_path(lambda path: "".join(path.split("/")[1:-1][:1]))
        inner = sorted(second.counts(rows).keys() - classes - {""})
        hint = f"\nIt holds the folders {first_few(inner)}: is the source one level too high?"
        raise InputError(
            f"{source} has only one class, {first_few(classes)}; a classifier needs at least two."
            + (hint if inner else "")
        )
    if len(classes) > limits.CLASSES:
        raise InputError(
            f"{source} has {len(classes):,} classes, over the limit of {limits.CLASSES:,}. "
            f"Are these really labels: {first_few(sorted(classes), 3)}?"
        )
    if not examples.where("split", "train")[rows].any():
        raise InputError(
            f"{source} has no training images: all {len(rows):,} are for validation or test."
        )


def require_few_rejected(examples: Examples, settings: Data) -> None:
    """Many unreadable or missing files mean a wrong source, and not a few bad files."""
    bad = np.flatnonzero(examples.where("outcome", "rejected"))
    files = int((~examples.where("outcome", "ignored")).sum())
    if len(bad) > settings.max_rejected * files:
        named = "".join(f"\n  {file.path}: {file.reason}" for file in examples.take(bad[:5]))
        raise InputError(
            f"{len(bad):,} of {files:,} images cannot be used, which is more than "
            f"data.max_rejected={settings.max_rejected}:{named}\n"
            "Fix them, or raise that setting to go on without them."
        )


def require_not_shrunk(examples: Examples, rows: Rows, previous: Manifest, settings: Data) -> None:
    """Stops a half-synced source from becoming the next dataset."""
    before, problems = previous.counts.written, []
    if vanished := sorted(previous.classes - examples.coded("label").counts(rows).keys()):
        problems.append(f"these classes have vanished: {first_few(vanished)}")
    if 5 * len(rows) < 4 * before:
        problems.append(f"the data has shrunk from {before:,} images to {len(rows):,}")
    if problems and not settings.allow_shrink:
        raise InputError(
            f"Since dataset {previous.id}, {', and '.join(problems)}.\n"
            "The source may be only half synced. If this is intended, set data.allow_shrink=true."
        )

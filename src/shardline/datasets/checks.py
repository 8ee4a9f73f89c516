"""Reasons why some examples should not become a dataset. `rows` are those of its images."""

import collections
import math
import re
from collections.abc import Mapping

import numpy as np

from shardline import storage
from shardline.base import limits
from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.datasets import labelling
from shardline.records.datasets import SPLITS, Split
from shardline.settings import Data
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import NO_LABEL, Examples
from shardline.tasks.task import Task

_SPLIT_AFRESH = {"data.ignore_splits": True}
_FEWEST_TO_JUDGE = 5
_MOST_WORTH_SKIPPING = 1 / 3

_FEW_VALUES = 12


def reasons(
    examples: Examples, rows: Rows | Mask | slice = slice(None)
) -> collections.Counter[str]:
    """How many of these rows were left out for each reason, whatever their row in a label file."""
    counts: collections.Counter[str] = collections.Counter()
    for reason, count in examples.coded("reason").counts(rows).items():
        counts[re.sub(r"^row \d+: ", "", reason)] += count
    return counts


def require_some(examples: Examples, rows: Rows, source: str) -> None:
    """Says why none of the files is a labelled image."""
    if not len(rows):
        causes = reasons(examples).most_common(3)
        found = ", ".join(f"{count:,} × {reason or 'label conflict'}" for reason, count in causes)
        problem = f"No usable images in {source} ({found or 'it is empty'})."
        if causes and not causes[0][0]:
            raise NeedsChoice(
                f"{problem} If all of an image's labels apply:", {"data.multi_label": True}
            )
        raise InputError(
            f"{problem}\nExpected one folder of images per class, such as SOURCE/cat/1.jpg, "
            "or a label file with a path and a label in each row."
        )


def require_trainable(examples: Examples, rows: Rows, task: Task, source: str) -> None:
    """A classifier needs training images, of at least two classes."""
    labels = examples.coded("label")
    classes = task.class_counts(labels.counts(rows)).keys()
    if len(classes) < 2:
        raise _one_class(examples, rows, list(classes), source)
    if len(classes) > limits.CLASSES:
        raise InputError(
            f"{source} has {len(classes):,} classes, over the limit of {limits.CLASSES:,}. "
            f"Are these really labels: {first_few(sorted(classes), 3)}?"
        )
    if not examples.where("split", "train")[rows].any():
        problem = f"{source} has no training images: all {len(rows):,} are for validation or test."
        if examples.where("given_split", "")[rows].all():
            raise InputError(problem)
        raise NeedsChoice(f"{problem} To split them afresh:", _SPLIT_AFRESH)
    given = task.class_counts(labels.counts(rows[examples.where("given_split", "train", "")[rows]]))
    if len(given) == 1:
        raise NeedsChoice(
            f"The training images of {source} are all {first_few(given)}, as for anomaly "
            "detection, so a classifier could not learn "
            f"{first_few(sorted(classes - given.keys()), 3)}.\n"
            "To pool the splits and draw new ones:",
            _SPLIT_AFRESH,
        )


def _one_class(examples: Examples, rows: Rows, classes: list[str], source: str) -> InputError:
    problem = f"{source} has only one class, {first_few(classes)}; a classifier needs at least two."
    second = examples.by_path(lambda path: "".join(path.split("/")[1:-1][:1]))
    inner = sorted(second.counts(rows).keys() - {*classes, ""})
    if len(inner) < 2 or not storage.is_folder(below := storage.join(source, *classes)):
        return InputError(problem)
    return NeedsChoice(
        f"{problem}\nIt holds the folders {first_few(inner)}: is the source one level too high? "
        "Try:",
        source=below,
    )


def require_shared_classes(counts: Mapping[Split, Mapping[str, int]]) -> None:
    """From each split's images per class. No model could score on classes that it never saw."""
    for split in SPLITS[:0:-1]:
        unseen = {
            name: n for name, n in counts[split].items() if n and not counts["train"].get(name)
        }
        if 2 * sum(unseen.values()) > (total := sum(counts[split].values())) >= _FEWEST_TO_JUDGE:
            trained = first_few((name for name, count in counts["train"].items() if count), 3)
            raise NeedsChoice(
                f"The classes of the splits barely overlap: {sum(unseen.values()):,} of {total:,} "
                f"{split} images are {first_few(unseen, 3)}, while the training images are "
                f"{trained}.\nIf those are other spellings, set data.rename_labels. To pool the "
                "splits and draw new ones:",
                _SPLIT_AFRESH,
            )


def require_few_rejected(examples: Examples, settings: Data) -> None:
    """Many unreadable or missing files mean a wrong source, and not a few bad files."""
    bad = np.flatnonzero(examples.where("outcome", "rejected"))
    files = int((~examples.where("outcome", "ignored")).sum())
    if len(bad) <= settings.max_rejected * files:
        return
    named = "".join(f"\n  {file.path}: {file.reason}" for file in examples.take(bad[:5]))
    problem = (
        f"{len(bad):,} of {files:,} images cannot be used, which is more than "
        f"data.max_rejected={settings.max_rejected}:{named}\n"
    )
    kinds = collections.Counter[str]()
    for reason, count in reasons(examples, bad).items():
        kinds[reason.partition(":")[0]] += count
    kind, share = kinds.most_common(1)[0][0], len(bad) / files
    if kind in (labelling.SEVERAL, labelling.NONE_APPLIES):
        raise NeedsChoice(
            f"{problem}To learn any number of labels per image:", {"data.multi_label": True}
        )
    if kind == NO_LABEL:
        unwanted = {"data.ignore_labels": [*settings.ignore_labels, ""]}
        raise NeedsChoice(f"{problem}To set aside the images that have no label:", unwanted)
    cure = (
        "Fix them"
        if kind == "unreadable"
        else "Check that the download is whole, and that data.image_folder is where the paths start"
    )
    if (
        share > _MOST_WORTH_SKIPPING
    ):  # What is left would not be the data that the user has in mind.
        raise InputError(f"{problem}{cure}.")
    allowed = {"data.max_rejected": math.ceil(100 * share + 0.5) / 100}
    raise NeedsChoice(f"{problem}{cure}; or go on without them:", allowed)


def slice_columns(images: Examples, settings: Data) -> dict[str, str]:
    """For each title, the table's column: those in data.slices, or else those with few values."""
    theirs = images.user_columns
    if not settings.slices:
        return {
            name: name for name in theirs if 1 < len(images.coded(name).counts()) <= _FEW_VALUES
        }
    known = {name: name for name in theirs} | {name.removeprefix("user_"): name for name in theirs}
    if not images.where("group", "").all():
        known = {"group": "group", settings.group_column: "group"} | known
    if missing := [title for title in settings.slices if title not in known]:
        others = (
            f"The other columns are {first_few(theirs, 10)}." if theirs else "It has no others."
        )
        raise NeedsChoice(
            f"data.slices names {first_few(missing)}, which the source does not have beside its "
            f"paths, labels, splits and groups. {others} To go on without:",
            {"data.slices": [title for title in settings.slices if title in known]},
        )
    return {title: known[title] for title in settings.slices}

"""Checks that refuse examples which should not become a dataset.

Unless a function says otherwise, `rows` holds one row of the examples table for each usable image.
"""

import collections
import math
import re
from collections.abc import Mapping

import numpy as np

from shardline.base import limits
from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.datasets import labelling
from shardline.records.datasets import SPLITS, Split
from shardline.settings import Data
from shardline.sources import levels
from shardline.table import filenames
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import NO_LABEL, UNREADABLE, Examples
from shardline.table.filenames import IMAGE_EXTENSION
from shardline.tasks import inspection
from shardline.tasks.task import Task

_SPLIT_AFRESH = {"data.ignore_splits": True}
_FEWEST_TO_JUDGE = 5
_MOST_WORTH_SKIPPING = 1 / 3

_FEW_VALUES = 12


def reasons(
    examples: Examples, rows: Rows | Mask | slice = slice(None)
) -> collections.Counter[str]:
    """Counts any rows by their reason for being left out, ignoring a `row N:` prefix."""
    counts: collections.Counter[str] = collections.Counter()
    for reason, count in examples.coded("reason").counts(rows).items():
        counts[re.sub(r"^row \d+: ", "", reason)] += count
    return counts


def require_some(examples: Examples, rows: Rows, source: str) -> None:
    """Raises InputError, with the most common reasons, if no file is a usable labelled image."""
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


def require_trainable(
    examples: Examples, rows: Rows, task: Task, source: str, normal: str = ""
) -> None:
    """Raises InputError unless the images can train a model.

    That takes labelled training images, and at most `limits.CLASSES`. A single class is taken
    for good parts, unless its name is generic. `normal` is `review.normal`.
    """
    labels = examples.coded("label")
    classes = task.class_counts(labels.counts(rows)).keys()
    if len(classes) < 2:
        _require_good_parts(list(classes), task, source, normal)
    if len(classes) > limits.CLASSES:
        raise InputError(
            f"{source} has {len(classes):,} classes, over the limit of {limits.CLASSES:,}. "
            f"Are these really labels: {first_few(sorted(classes), 3)}?"
        )
    given = task.class_counts(labels.counts(rows[examples.where("given_split", "train", "")[rows]]))
    is_training_image = examples.where("given_split", "train") & examples.matching(IMAGE_EXTENSION)
    if is_training_image.any() and all(map(levels.is_generic_folder, given)):
        (first,) = examples.take(np.flatnonzero(is_training_image)[:1])
        raise InputError(
            f"Only the held-out images of {source} have classes. Its training images, such as "
            f"{first.path}, have none{f' ({first.reason})' if first.reason else ''}. Sort them "
            "into class folders, or list their labels in a CSV file."
        )
    if not examples.where("split", "train")[rows].any():
        problem = f"{source} has no training images: all {len(rows):,} are for validation or test."
        if examples.where("given_split", "")[rows].all():
            raise InputError(problem)
        raise NeedsChoice(f"{problem} To split them afresh:", _SPLIT_AFRESH)
    if len(given) == 1 and task.is_multi_label:
        raise NeedsChoice(
            f"The training images of {source} are all {first_few(given)}, so a classifier could "
            f"not learn {first_few(sorted(classes - given.keys()), 3)}.\n"
            "To pool the splits and draw new ones:",
            _SPLIT_AFRESH,
        )


def _require_good_parts(classes: list[str], task: Task, source: str, normal: str) -> None:
    """Raises InputError unless a source's only class can be taken for good parts."""
    problem = f"{source} has only one class, {first_few(classes)}; a classifier needs at least two."
    if task.is_multi_label:
        raise InputError(problem)
    if filenames.class_name(normal) in classes or inspection.plainly_normal(classes):
        return
    if levels.is_generic_folder(classes[0]):
        raise NeedsChoice(f"{problem} If they are all good parts:", {"review.normal": "good"})


def require_shared_classes(
    counts: Mapping[Split, Mapping[str, int]], settings: Data, normal: str | None = None
) -> None:
    """Raises NeedsChoice if most images of a held-out split are of classes absent from training.

    No model could score on classes that it never saw. `counts` holds each split's images per class.
    With a `normal` class, unseen defects are welcome, and only a misspelling of that is refused.
    """
    trained = [name for name, count in counts["train"].items() if count]
    unseen = {
        split: {name: n for name, n in counts[split].items() if n and name not in trained}
        for split in SPLITS[:0:-1]
    }
    if normal:
        every = sorted({name for theirs in unseen.values() for name in theirs})
        if renames := {name: normal for name in every if _may_mean_the_same(name, normal)}:
            raise NeedsChoice(
                f"The held-out images of {first_few(renames)} would count as defects, since the "
                f"good parts are {normal!r}. To read those as other spellings:",
                {"data.rename_labels": settings.rename_labels | renames},
            )
        return
    for split, theirs in unseen.items():
        if 2 * sum(theirs.values()) > (total := sum(counts[split].values())) >= _FEWEST_TO_JUDGE:
            names = sorted({name for others in unseen.values() for name in others})
            advice, change = _unseen_classes_advice(names, trained, settings)
            raise NeedsChoice(
                f"The classes of the splits barely overlap: {sum(theirs.values()):,} of {total:,} "
                f"{split} images are {first_few(theirs, 3)}, while the training images are "
                f"{first_few(trained, 3)}.\n{advice}",
                change,
            )


def _may_mean_the_same(name: str, normal: str) -> bool:
    bare = re.sub(r"^(test|val|valid|validation)[ _-]", "", name, flags=re.IGNORECASE)
    return bool(labelling.similar_class(bare, [normal]) or inspection.plainly_normal([bare]))


def _unseen_classes_advice(
    names: list[str], trained: list[str], settings: Data
) -> tuple[str, dict[str, object]]:
    """Returns advice, and the settings to suggest, for held-out classes absent from training.

    Renaming is preferred if they look like training classes under other names, because pooling the
    splits would then turn one class into two.
    """

    def same_as(name: str) -> str | None:
        parts = f"_{re.sub(r'[ .-]', '_', name.casefold())}_"
        within = [other for other in trained if f"_{other.casefold()}_" in parts]
        return labelling.similar_class(name, trained) or (within[0] if len(within) == 1 else None)

    renames = {name: same_as(name) for name in names}
    if all(renames.values()):
        advice = "To read those as other spellings of the same classes:"
        return advice, {"data.rename_labels": settings.rename_labels | renames}
    is_one_series = len({re.sub(r"\d+", "", name) for name in (*names, *trained)}) == 1
    if is_one_series or (len(names) != len(trained) and len(names) > _FEW_VALUES):
        return "If they are further classes, pool the splits and draw new ones:", {**_SPLIT_AFRESH}
    return (
        "If they are the same classes under other names, set data.rename_labels; if they are "
        "further ones, data.ignore_splits=true. To go on without those images:",
        {"data.ignore_labels": [*settings.ignore_labels, *names]},
    )


def require_few_rejected(examples: Examples, settings: Data) -> None:
    """Raises InputError if the share of rejected files is over `data.max_rejected`.

    Many unreadable or missing files suggest a wrong source, rather than a few bad files.
    """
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
    remedy = (
        "Fix them"
        if kind == UNREADABLE
        else "Check that the download is whole, and that data.image_folder is where the paths start"
    )
    if share > _MOST_WORTH_SKIPPING:  # The rest would not be the data that the user has in mind.
        raise InputError(f"{problem}{remedy}.")
    allowed = {"data.max_rejected": math.ceil(100 * share + 0.5) / 100}
    raise NeedsChoice(f"{problem}{remedy}; or go on without them:", allowed)


def slice_columns(images: Examples, settings: Data) -> dict[str, str]:
    """Returns the table's column for each slice title, to break the metrics down by.

    The slices are those in `data.slices`, or by default the user's columns with few distinct
    values.
    """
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

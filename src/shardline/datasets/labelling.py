"""Turns a source's labels into a task's: renames or ignores some, and detects multi-label data."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from shardline import tasks
from shardline.base.errors import first_few, set_flags
from shardline.settings import Data
from shardline.sources.found import Found
from shardline.table import filenames
from shardline.table.columnar import Coded, Mask
from shardline.table.examples import NO_LABEL, Examples, decode_labels
from shardline.table.images import Images
from shardline.tasks.task import Task

SEVERAL, NONE_APPLIES = "multi-label", "no label applies"
_FOLDER_COPY = re.compile(
    r"(?i)^copy of |(?<=\S)(\s*\(\d+\)|[\s._-]+\(?(copy|new|old|bak|backup|tmp)\)?[\s_]*\d*)+$"
)


def apply_label_settings(found: Found, settings: Data, was_multi_label: bool) -> tuple[Found, Task]:
    """Applies the label settings and chooses the task. Returns the new examples and the task.

    Every row that has no outcome yet then has a valid label for the task. With
    `data.multi_label=auto`, a root's task changes only if the labels require it.
    """
    examples, labels = found.examples, found.examples.coded("label")
    written = [decode_labels(label) for label in labels.values]
    renames = {
        filenames.class_name(old): filenames.class_name(new)
        for old, new in settings.rename_labels.items()
    }
    names = [
        None if ns is None else list(dict.fromkeys(renames.get(n, n) for n in ns)) for ns in written
    ]
    unwanted = set(map(filenames.class_name, settings.ignore_labels))
    known = {name for some in (*written, *names) for name in some or [""]}
    notes = [
        f"data.{key}: no image has the label {first_few(sorted(absent))}."
        for key, given in (("rename_labels", renames.keys()), ("ignore_labels", unwanted))
        if (absent := given - known)
    ]

    def rows_where(flags: Iterable[object]) -> Mask:
        return np.array(list(map(bool, flags)), bool)[labels.codes]

    is_unwanted = rows_where(
        unwanted.intersection([*(old or [""]), *(new or ())])
        for old, new in zip(written, names, strict=True)
    )
    is_unwanted &= ~examples.where("outcome", "ignored")
    examples = examples.with_outcome(
        np.flatnonzero(is_unwanted), "ignored", "its label is in data.ignore_labels"
    )
    examples, blank_notes = _exclude_unlabelled(examples, rows_where(n is None for n in names))

    is_open = examples.where("outcome", "")
    is_odd = is_open & rows_where(n is not None and len(n) != 1 for n in names)
    is_multi_label = settings.multi_label
    if is_multi_label == "auto":  # A few images without exactly one label count as mistakes.
        most = 0 if was_multi_label else settings.max_rejected
        is_multi_label = bool(is_odd.sum() > most * (~examples.where("outcome", "ignored")).sum())
    task = tasks.with_several_labels(is_multi_label)
    if not is_multi_label and is_odd.any():
        odd = (names[code] for code in labels.codes[is_odd])
        reasons = [f"{SEVERAL}: {first_few(some)}" if some else NONE_APPLIES for some in odd]
        examples = examples.with_outcome(np.flatnonzero(is_odd), "rejected", reasons)
        notes.append(
            f"{is_odd.sum():,} images have several labels or none, and were rejected. "
            "data.multi_label=true learns from them."
        )
    texts = [
        "" if n is None or not (is_multi_label or len(n) == 1) else task.label_of(n) for n in names
    ]
    examples = examples.with_column("label", Coded(labels.codes, texts))
    return found.having(examples, *notes, *blank_notes), task


def _exclude_unlabelled(examples: Examples, is_blank: Mask) -> tuple[Examples, list[str]]:
    """Ignores or rejects the images that have no label. Returns the examples, and notes.

    Test images often come without labels, so those are ignored. So are validation images if none
    has a label. Elsewhere a missing label is a mistake, and the image is rejected.
    """
    if not (is_blank & ~examples.where("outcome", "ignored", "rejected")).any():
        return examples, []
    is_open = examples.where("outcome", "")
    has_validation = (is_open & ~is_blank & examples.where("split", "validation")).any()
    may_be_blank = ["test"] if has_validation else ["test", "validation"]
    is_expected = examples.where("split", *may_be_blank)
    expected, mistakes = (
        np.flatnonzero(is_open & is_blank & m) for m in (is_expected, ~is_expected)
    )
    examples = examples.with_outcome(expected, "ignored", NO_LABEL).with_outcome(
        mistakes, "rejected", NO_LABEL
    )
    note = f"{len(expected):,} held-out images have no label, and were set aside."
    return examples, [note] if len(expected) else []


def with_copies_merged(examples: Examples, images: Images, task: Task) -> Examples:
    """Gives a multi-label image that appears more than once the union of its labels."""
    rows = images.rows_of(images.is_conflicted)
    numbers, merged = images.of_row[rows].tolist(), collections.defaultdict(set)
    for number, label in zip(
        numbers, examples.only("label").take(rows).values("label"), strict=True
    ):
        merged[number].update(task.names(label))
    return examples.with_text("label", rows, [task.label_of(list(merged[n])) for n in numbers])


def _normalize(name: str) -> str:
    return re.sub(r"[\s_]+|[.。]+\s*$", "", unicodedata.normalize("NFKC", name).casefold())


def lookalikes(classes: Iterable[str]) -> list[list[str]]:
    """Returns the groups of class names that are probably spellings of one class."""
    spellings = collections.defaultdict(list)
    for name in classes:
        spellings[_normalize(name)].append(name)
    return [names for names in spellings.values() if len(names) > 1]


def similar_class(name: str, classes: Iterable[str]) -> str | None:
    """Returns the class that `name` is probably a variant of, or None.

    A variant is another spelling, or the name of a stray copy of a folder, such as `cat (2)`.
    """

    def stem(text: str) -> str:
        plain = re.sub(r"(?<=\D)-(?=\w)", "", _normalize(_FOLDER_COPY.sub("", text)))
        return plain.lstrip("0") if plain.isdigit() else re.sub(r"(?<=\D{3})s$", "", plain)

    return next((other for other in sorted(classes) if stem(other) == stem(name)), None)


def notes(counts: dict[str, int], images: Images) -> Iterator[str]:
    """Yields warnings about labels that may be mistakes. `counts` holds the images per class."""
    for names in lookalikes(counts)[:5]:
        usual = max(names, key=counts.__getitem__)
        merging = {"data.rename_labels": {name: usual for name in names if name != usual}}
        yield (
            "Separate classes that differ only by case, spacing, letter width or a final period: "
            f"{first_few(names)}. To merge them:{set_flags(merging)}"
        )
    if names := [name for name in counts if re.search(r"[\x00-\x1f\x7f-\x9f]", name)]:
        yield f"Control characters are part of these labels: {first_few(names)}."
    if 20 * (conflicted := int(images.is_conflicted.sum())) > len(images):
        yield (
            f"{conflicted:,} images are given with different labels, and are rejected. If all of "
            "an image's labels apply, set data.multi_label=true."
        )

"""Groups that are plainly there though nobody named them: `class/patient_7/`, or a `sender_id`."""

import collections
import itertools
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from shardline.datasets import splits
from shardline.errors import first_few
from shardline.records.datasets import SPLITS
from shardline.settings import Data
from shardline.sources.columnar import Coded, Rows
from shardline.sources.examples import Examples
from shardline.sources.label_files import roles
from shardline.sources.trees import folder_names

_MOST = 0.8
_FEWEST_PER_CLASS = len(SPLITS)
_DEEPEST = 4
_NEGLIGIBLE = 0.001


def grouped(examples: Examples, settings: Data) -> tuple[Examples, list[str]]:
    """Also returns a note. Such a group has `placed_by`, which tells it from one that was given."""
    is_open = examples.where("outcome", "")
    rows = np.flatnonzero(is_open & examples.where("group", ""))
    if settings.group_column or 2 * len(rows) <= is_open.sum():
        return examples, []
    labels = examples.coded("label")
    for what, names, fewest in itertools.chain(_columns(examples, settings), _folders(examples)):
        members = rows[~names.where("")[rows]]
        if len(members) < _MOST * len(rows):
            continue
        classes = _classes_by_group(names, labels, members)
        if fewest <= len(classes) < len(members) and _can_be_split(classes):
            keys = _keys(classes, settings)
            groups = [names.values[code] for code in names.codes[members].tolist()]
            examples = examples.with_text("group", members, groups)
            examples = examples.with_text("placed_by", members, [keys[name] for name in groups])
            note = (
                f"Images that share {what} are taken for relatives, and stay in one split: "
                f"{len(classes):,} groups. data.group_column=none does without."
            )
            return examples, [note]
    return examples, []


def _columns(examples: Examples, settings: Data) -> Iterator[tuple[str, Coded, int]]:
    for title in examples.user_columns:
        if roles.may_name_groups(title) and title not in settings.slices:
            yield f"a {title!r}", examples.coded(title), roles.FEWEST_GROUPS


def _folders(examples: Examples) -> Iterator[tuple[str, Coded, int]]:
    """Each level at which they are named for one of many, with a number."""
    if not examples.matching(r"\d[^/]*/").any():
        return
    folders = examples.by_path(posixpath.dirname)
    for depth in range(_DEEPEST):
        names = ("".join(folder.split("/")[depth : depth + 1]) for folder in folders.values)
        ids = [name if _is_an_id(name) else "" for name in names]
        if shown := [name for name in ids if name][:1]:
            is_plain = roles.is_word_for_a_group(re.sub(r"[\d\W_].*", "", shown[0]))
            fewest = _FEWEST_PER_CLASS if is_plain else roles.FEWEST_GROUPS
            yield f"a folder such as {first_few(shown)}", Coded(folders.codes, ids), fewest


def _is_an_id(name: str) -> bool:
    is_archive = name.lower().endswith((".tar", ".zip", ".parquet", ".tfrecord", ".tfrec", ".gz"))
    return bool(re.search(r"\d", name)) and not is_archive and not folder_names.is_packing(name)


def _classes_by_group(
    names: Coded, labels: Coded, rows: Rows
) -> dict[str, collections.Counter[int]]:
    """For each group, its number of images with each label."""
    width = len(labels.values)
    both = names.codes[rows].astype(np.int64) * width + labels.codes[rows]
    classes: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for code, count in zip(*(a.tolist() for a in np.unique(both, return_counts=True)), strict=True):
        classes[names.values[code // width]][code % width] += count
    return classes


def _can_be_split(classes: dict[str, collections.Counter[int]]) -> bool:
    """Not if whole classes lie in one or two groups, which are then the classes or their kinds."""
    groups, images = collections.Counter[int](), collections.Counter[int]()
    for counts in classes.values():
        groups.update(counts.keys())
        images.update(counts)
    spread = sum(count for label, count in images.items() if groups[label] >= _FEWEST_PER_CLASS)
    return spread >= _MOST * images.total()


def _keys(classes: dict[str, collections.Counter[int]], settings: Data) -> dict[str, str]:
    """What each group is placed by: its name, unless that would leave a class out of a split.

    Groups with several classes count as one more class.
    """

    def split_of(key: str) -> str:
        point = np.array([splits.position(key)])
        return SPLITS[int(splits.by_position(point, settings.validation, settings.test)[0])]

    kinds = collections.defaultdict(list)
    for name in sorted(classes, key=splits.position):
        kinds[min(classes[name]) if len(classes[name]) == 1 else None].append(name)
    keys = {name: name for name in classes}
    shares = {"train": 1.0, "test": settings.test, "validation": settings.validation}
    for names in (names for names in kinds.values() if len(names) >= _FEWEST_PER_CLASS):
        placed = collections.defaultdict(list)
        for name in names:
            placed[split_of(name)].append(name)
        for split in (
            split for split, share in shares.items() if share > _NEGLIGIBLE and not placed[split]
        ):
            name = max(placed.values(), key=len).pop(0)
            placed[split].append(name)
            salted = (f"{name}#{salt}" for salt in itertools.count())
            keys[name] = next(key for key in salted if split_of(key) == split)
    return keys

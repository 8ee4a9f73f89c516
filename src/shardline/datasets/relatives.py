"""Infers groups of related images from a shared column value, folder or part of the file name."""

import collections
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from shardline.base.errors import first_few
from shardline.datasets.splits import by_position, position
from shardline.records.datasets import SPLITS
from shardline.settings import Data
from shardline.sources import levels, roles
from shardline.table.columnar import Coded, Rows
from shardline.table.examples import Examples

_MOST, _SOME = 0.8, 0.2
_FEWEST_PER_CLASS = len(SPLITS)
_DEEPEST = 4
_NEGLIGIBLE = 0.001

# Patterns for the name prefix that related files share, each with the fewest groups it must find.
_IN_NAMES = (
    (rf"^(?P<group>(?:.*?[^a-z])??(?:{roles.GROUP_WORD}|vid)[ _-]?\d+)\D", _FEWEST_PER_CLASS),
    (r"^(?P<group>.+?)[ _.-]+(?:frame|slice|tile|patch|crop)[ _-]?\d", _FEWEST_PER_CLASS),
    (r"^(?P<group>[a-z]{0,3}[_-]?\d+)[ _-]", roles.FEWEST_GROUPS),  # P017_left
    (r"^(?P<group>.*\d.*?)[ _.-]+[a-z]{0,3}\d+$", roles.FEWEST_GROUPS),  # CNV-1016042-12
)


def infer_groups(examples: Examples, settings: Data) -> tuple[Examples, list[str]]:
    """Infers groups if the source gives most images none. Returns the examples, and notes.

    The rows of an inferred group have `placed_by` set, which tells it from a group that was given.
    """
    is_open = examples.where("outcome", "")
    rows = np.flatnonzero(is_open & examples.where("group", ""))
    if settings.group_column or 2 * len(rows) <= is_open.sum():
        return examples, []
    labels = examples.coded("label")
    in_paths = (find(examples) for find in (_folders, _frames, _names))
    kinds = itertools.chain(_columns(examples, settings), *in_paths)
    for what, names, fewest in kinds:
        members = rows[~names.where("")[rows]]
        is_explicit = fewest < roles.FEWEST_GROUPS  # Such groups may cover only some classes.
        if len(members) < (_SOME if is_explicit else _MOST) * len(rows):
            continue
        classes = _classes_by_group(names, labels, members)
        if fewest <= len(classes) < len(members) and _can_be_split(classes):
            keys = _placing_keys(classes, settings)
            groups = [names.values[code] for code in names.codes[members].tolist()]
            examples = examples.with_text("group", members, groups)
            examples = examples.with_text("placed_by", members, [keys[name] for name in groups])
            note = (
                f"Images that share {what} are treated as a group, and stay in one split: "
                f"{len(classes):,} groups. data.group_column=none turns this off."
            )
            return examples, [note]
    return examples, []


def _columns(examples: Examples, settings: Data) -> Iterator[tuple[str, Coded, int]]:
    for title in examples.user_columns:
        if roles.may_name_groups(title) and title not in settings.slices:
            yield f"a {title!r}", examples.coded(title), roles.FEWEST_GROUPS


def _folders(examples: Examples) -> Iterator[tuple[str, Coded, int]]:
    """Yields a candidate grouping for each folder level with numbered names, like `patient_7`."""
    if not examples.matching(r"\d[^/]*/").any():
        return
    folders = examples.folders()
    for depth in range(_DEEPEST):
        names = ("".join(folder.split("/")[depth : depth + 1]) for folder in folders.values)
        ids = [name if _is_an_id(name) else "" for name in names]
        if shown := [name for name in ids if name][:1]:
            is_explicit = levels.is_named_for_a_group(shown[0])
            fewest = _FEWEST_PER_CLASS if is_explicit else roles.FEWEST_GROUPS
            yield f"a folder such as {first_few(shown)}", Coded(folders.codes, ids), fewest


def _frames(examples: Examples) -> Iterator[tuple[str, Coded, int]]:
    """Yields a grouping by folder if most files are named as video frames, like `frame_001.jpg`."""
    if examples.matching(r"/(frame|slice)[ _-]?\d[^/]*$").sum() > len(examples) / 2:
        yield "a folder of frames", examples.folders(), _FEWEST_PER_CLASS


def _names(examples: Examples) -> Iterator[tuple[str, Coded, int]]:
    """Yields candidate groupings by a file name prefix that identifies a patient or a clip.

    Prefixes that name a date or a camera are not used.
    """
    stems, count = examples.stems(), examples.where("outcome", "").sum()
    sample = stems.take(np.arange(0, len(stems), max(1, len(stems) // 200)))
    for pattern, fewest in _IN_NAMES:
        matches = pc.sum(pc.match_substring_regex(sample, pattern, ignore_case=True)).as_py()
        if not matches or matches < _SOME * len(sample) / 2:
            continue
        starts = pc.struct_field(pc.extract_regex(stems, f"(?i){pattern}"), "group")
        coded = pc.dictionary_encode(starts.fill_null(""))
        # A number that only a few files share by chance is not a patient id.
        if len(coded.dictionary) <= count * (1 if fewest < roles.FEWEST_GROUPS else _MOST):
            ids = ["" if _is_date_device_or_batch(n) else n for n in coded.dictionary.to_pylist()]
            if shown := [name for name in ids if name][:1]:
                names = Coded(coded.indices.to_numpy(), ids)
                yield f"the start of their name, such as {first_few(shown)},", names, fewest


def _is_date_device_or_batch(start: str) -> bool:
    word = re.sub(r"[\d\W_]+$", "", start)
    is_day = re.search(r"(?<!\d)(19|20)\d\d([-_.]?[01]\d[-_.]?[0-3]\d)?$", start)
    is_equipment = roles.is_equipment(word) or word.lower() == "cam"
    return bool(is_day) or is_equipment or levels.is_part(start)


def _is_an_id(name: str) -> bool:
    is_archive = name.lower().endswith((".tar", ".zip", ".parquet", ".tfrecord", ".tfrec", ".gz"))
    return bool(re.search(r"\d", name)) and not is_archive and not levels.is_generic_folder(name)


def _classes_by_group(
    names: Coded, labels: Coded, rows: Rows
) -> dict[str, collections.Counter[int]]:
    """Returns each group's number of images with each label."""
    width = len(labels.values)
    both = names.codes[rows].astype(np.int64) * width + labels.codes[rows]
    classes: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for code, count in zip(*(a.tolist() for a in np.unique(both, return_counts=True)), strict=True):
        classes[names.values[code // width]][code % width] += count
    return classes


def _can_be_split(classes: dict[str, collections.Counter[int]]) -> bool:
    """Returns whether most images are of classes that have enough groups to fill every split.

    If whole classes lie in one or two groups, the groups are really the classes or their subtypes.
    """
    groups, images = collections.Counter[int](), collections.Counter[int]()
    for counts in classes.values():
        groups.update(counts.keys())
        images.update(counts)
    splittable = sum(count for label, count in images.items() if groups[label] >= _FEWEST_PER_CLASS)
    return splittable >= _MOST * images.total()


def _placing_keys(classes: dict[str, collections.Counter[int]], settings: Data) -> dict[str, str]:
    """Returns each group's split key: its name, salted if a class would otherwise miss a split.

    Groups with several classes together count as one more class.
    """

    def split_of(key: str) -> str:
        point = np.array([position(key)])
        return SPLITS[int(by_position(point, settings.validation, settings.test)[0])]

    kinds = collections.defaultdict(list)
    for name in sorted(classes, key=position):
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

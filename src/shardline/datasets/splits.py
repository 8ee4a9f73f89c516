"""Which split an image belongs to. Content decides, so an image stays there as the data grows."""

import collections
import hashlib
import itertools
import posixpath
import re
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from shardline.base.errors import first_few
from shardline.records.datasets import SPLITS
from shardline.settings import Data
from shardline.sources import levels, roles
from shardline.table.columnar import Coded, Rows
from shardline.table.examples import Examples
from shardline.table.images import Images

# Numbered so that the stricter split is the larger: an image given in two stays in that.
_NONE, _TRAIN, _VALIDATION, _TEST = range(-1, 3)
_FEWEST_TO_DOMINATE = 10

_MOST, _SOME = 0.8, 0.2
_FEWEST_PER_CLASS = len(SPLITS)
_DEEPEST = 4
_NEGLIGIBLE = 0.001

# The start of a file's name that its relatives share, and the fewest such groups that count.
_IN_NAMES = (
    (rf"^(?P<group>(?:.*?[^a-z])??(?:{roles.GROUP_WORD}|vid)[ _-]?\d+)\D", _FEWEST_PER_CLASS),
    (r"^(?P<group>.+?)[ _.-]+(?:frame|slice|tile|patch|crop)[ _-]?\d", _FEWEST_PER_CLASS),
    (r"^(?P<group>[a-z]{0,3}[_-]?\d+)[ _-]", roles.FEWEST_GROUPS),  # P017_left
    (r"^(?P<group>.*\d.*?)[ _.-]+[a-z]{0,3}\d+$", roles.FEWEST_GROUPS),  # CNV-1016042-12
)


def position(key: str) -> float:
    """A fixed point in [0, 1) for a group or an id. Changing this would move users' images."""
    return (int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 11) / 2**53


def keys(examples: Examples) -> list[str]:
    """For each row, what its `position` is drawn from."""
    columns = map(examples.values, ("placed_by", "group", "id"))
    return [placed_by or group or id for placed_by, group, id in zip(*columns, strict=True)]


def by_position(points: npt.NDArray[np.float64], validation: float, test: float) -> Rows:
    """For each point, the place of its split in `SPLITS`."""
    return np.where(points < test, _TEST, np.where(points >= 1 - validation, _VALIDATION, _TRAIN))


def assigned(examples: Examples, images: Images, settings: Data) -> tuple[Examples, list[str]]:
    """Gives every image its split, the same one for all copies. Also returns notes for the user."""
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
    notes += _lopsided(
        groups, grouped, split, np.bincount(split[rows], minlength=len(SPLITS)), settings
    )
    return examples.with_column("split", Coded(split + 1, ["", *SPLITS])), notes


def _lopsided(
    groups: Coded, grouped: Rows, split: Rows, sizes: Rows, settings: Data
) -> Iterator[str]:
    """`grouped` are the rows that have a group, and `sizes` the number of rows in each split."""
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
        points = np.array(list(map(position, keys(part))))
        parts.append(by_position(points, validation, test).astype(np.int8))
    return np.concatenate(parts)


def with_relatives_grouped(examples: Examples, settings: Data) -> tuple[Examples, list[str]]:
    """Also returns a note. Such a group has `placed_by`, which tells it from one that was given."""
    is_open = examples.where("outcome", "")
    rows = np.flatnonzero(is_open & examples.where("group", ""))
    if settings.group_column or 2 * len(rows) <= is_open.sum():
        return examples, []
    labels = examples.coded("label")
    in_paths = (find(examples) for find in (_folders, _frames, _names))
    kinds = itertools.chain(_columns(examples, settings), *in_paths)
    for what, names, fewest in kinds:
        members = rows[~names.where("")[rows]]
        is_plain = fewest < roles.FEWEST_GROUPS  # Only some classes may have been filmed.
        if len(members) < (_SOME if is_plain else _MOST) * len(rows):
            continue
        classes = _classes_by_group(names, labels, members)
        if fewest <= len(classes) < len(members) and _can_be_split(classes):
            keys = _placing_keys(classes, settings)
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
            is_plain = levels.is_named_for_a_group(shown[0])
            fewest = _FEWEST_PER_CLASS if is_plain else roles.FEWEST_GROUPS
            yield f"a folder such as {first_few(shown)}", Coded(folders.codes, ids), fewest


def _frames(examples: Examples) -> Iterator[tuple[str, Coded, int]]:
    """A folder of files such as `frame_001.jpg` is a clip, whatever it is called."""
    if examples.matching(r"/(frame|slice)[ _-]?\d[^/]*$").sum() > len(examples) / 2:
        yield "a folder of frames", examples.by_path(posixpath.dirname), _FEWEST_PER_CLASS


def _names(examples: Examples) -> Iterator[tuple[str, Coded, int]]:
    """The part of each name that stands for a patient or a clip. Days and cameras are neither."""
    stems, count = examples.stems(), examples.where("outcome", "").sum()
    sample = stems.take(np.arange(0, len(stems), max(1, len(stems) // 200)))
    for pattern, fewest in _IN_NAMES:
        matches = pc.sum(pc.match_substring_regex(sample, pattern, ignore_case=True)).as_py()
        if not matches or matches < _SOME * len(sample) / 2:
            continue
        starts = pc.struct_field(pc.extract_regex(stems, f"(?i){pattern}"), "group")
        coded = pc.dictionary_encode(starts.fill_null(""))
        # A number that only a few files share by chance is no patient's.
        if len(coded.dictionary) <= count * (1 if fewest < roles.FEWEST_GROUPS else _MOST):
            ids = ["" if _is_an_occasion(n) else n for n in coded.dictionary.to_pylist()]
            if shown := [name for name in ids if name][:1]:
                names = Coded(coded.indices.to_numpy(), ids)
                yield f"the start of their name, such as {first_few(shown)},", names, fewest


def _is_an_occasion(start: str) -> bool:
    word = re.sub(r"[\d\W_]+$", "", start)
    is_day = re.search(r"(?<!\d)(19|20)\d\d([-_.]?[01]\d[-_.]?[0-3]\d)?$", start)
    is_equipment = roles.is_equipment(word) or word.lower() == "cam"
    return bool(is_day) or is_equipment or levels.is_part(start)


def _is_an_id(name: str) -> bool:
    is_archive = name.lower().endswith((".tar", ".zip", ".parquet", ".tfrecord", ".tfrec", ".gz"))
    return bool(re.search(r"\d", name)) and not is_archive and not levels.is_packing(name)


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


def _placing_keys(classes: dict[str, collections.Counter[int]], settings: Data) -> dict[str, str]:
    """What each group is placed by: its name, unless that would leave a class out of a split.

    Groups with several classes count as one more class.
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

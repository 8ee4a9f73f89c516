"""Reads labels and splits from paths: from levels of folders, a pattern or the file names."""

import collections
import posixpath
import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc

from shardline import storage
from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.records.datasets import Split
from shardline.sources import duplicates, roles
from shardline.sources.duplicates import are_one_picture, evenly_spaced_sample, holds_for_most
from shardline.sources.found import Found
from shardline.table import filenames
from shardline.table.columnar import Coded, Mask
from shardline.table.examples import Examples

Folders = tuple[str, ...]

EXPECTED = "Expected SOURCE/CLASS/IMAGE or SOURCE/train|validation|test/CLASS/IMAGE."

_FILE_NAME_PATTERNS = (
    r"(?:^|/)(?P<label>[^/]*?[^\W\d_])[ ._(-]*\d[\d ._()-]*\.\w+$",  # cat.12.jpg
    r"(?:^|/)\d[\d._-]*[ ._-](?P<label>[^\W\d_][^/.]*)\.\w+$",  # 12_cat.jpg
    r"(?:^|/)(?P<label>[^\W\d_][^/]*?)[ ._-]+[0-9a-f-]{8,}\.\w+$",  # cat_9f86d081.jpg
)
_DEVICE_PREFIX = re.compile(
    r"(img|dsc|dscn|dscf|pxl|dji|gopr|imgp|mvimg|pict?|p|screenshot|screen shot|scan|frame|capture"
    r"|untitled|whatsapp image|cam(era)?[ _-]?\w?)",
    re.IGNORECASE,
)
_FEWEST_PER_CLASS = 4
_NEARLY_ALL = 0.95


def _words(text: str) -> set[str]:
    return set(text.split())


_GENERIC_WORDS = _words(
    "image images img imgs photo photos picture pictures pics jpg jpeg jpegimages png files data "
    "dataset set all"
)
_PARTS = _words("fold part batch chunk shard upload split subset cv volume archive export")
_VARIANTS = _words(
    "color colour grayscale greyscale segmented original originals augmented resized cropped "
    "preprocessed thumbnails rgb depth thermal nir"
)
_UNLABELLED = _words("unknown unlabeled unlabelled unsorted unclassified predict pred")
_CLASS_WORDS = _words("class cls label category grade type level stage digit")
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")


def only_holds(name: str) -> bool:
    """Returns whether a folder's name is generic, such as `images`, `train_set` or `test1`."""
    words = filenames.words(name)
    return bool(words) and all(
        word in _GENERIC_WORDS or filenames.split_named(word) for word in words
    )


def is_part(name: str) -> bool:
    """Returns whether a folder is named as one part of a dataset.

    Examples: `fold_0`, `images_part_2`, `Batch B` and `2025-03-01`.
    """
    words = filenames.words(name)
    is_numbered = re.search(r"\d$|[ _-][A-Za-z]$", name)
    return bool(_DATE.fullmatch(name) or (is_numbered and _PARTS.intersection(words)))


def is_generic_folder(name: str) -> bool:
    """Returns whether a folder only organises files, and is no class: `only_holds` or `is_part`."""
    return only_holds(name) or is_part(name)


def is_variant(name: str) -> bool:
    """Returns whether a folder is named as a variant, such as `grayscale` or `augmented_images`."""
    words = set(filenames.words(name)) - _GENERIC_WORDS
    return bool(words) and words <= _VARIANTS


def is_named_for_a_group(name: str) -> bool:
    """Returns whether a folder is named as a group, such as `patient_7` or `Case 12`."""
    return bool(re.match(rf"{roles.GROUP_WORD}[\W_]*(id)?[\W_]*\d", name, re.IGNORECASE))


def says_unlabelled(name: str) -> bool:
    """Returns whether a name suggests unlabelled images, such as `unknown` or `test_images`."""
    words = set(filenames.words(name)) - _GENERIC_WORDS
    return bool(words) and words <= _UNLABELLED | {"test", "testing"}


def enclosing_levels(examples: Examples) -> int:
    """Returns how many levels of folders enclose every image, not counting a final split folder.

    For example, `flower_photos/` encloses everything in flower_photos.tgz.
    """
    is_open = examples.where("outcome", "")
    is_named = is_open & examples.matching(filenames.IMAGE_EXTENSION)
    used = examples.by_path(posixpath.dirname).counts(is_named if is_named.any() else is_open)
    shared = posixpath.commonpath(list(used) or [""])
    parts = shared.split("/") if shared else []
    return len(parts) - bool(parts and filenames.split_named(parts[-1]))


class Reading(NamedTuple):
    """The labels and splits that the folders give, before label files or file names are tried."""

    found: Found
    """The rows with their labels and splits. Unlabelled files are not yet marked as ignored."""
    is_outside: Mask
    """For each row, whether it is outside the split folders. All false if there are none."""
    refusal: InputError | None
    """The error to raise if nothing else gives labels, when the folders' labels are unusable."""

    @property
    def classes(self) -> list[str]:
        """The labels that the folders give."""
        return sorted(self.found.examples.coded("label").counts().keys() - {""})

    @property
    def makes_sense(self) -> bool:
        """Whether the folder names are plausible classes."""
        names = self.classes
        return not self.refusal and len(names) > 1 and not all(map(is_generic_folder, names))


class _Place(NamedTuple):
    split: Split | Literal[""] = ""
    below: Folders = ()
    is_outside: bool = False


def read(found: Found, root: str, skip: int) -> Reading:
    """Reads labels and splits from the folders below the first `skip` levels."""
    examples = found.examples
    relevant = ~examples.where("outcome", "ignored")
    folders = examples.by_path(lambda path: tuple(path.split("/")[skip:-1][:4]))
    layout = folders.counts(relevant).keys() - {()}
    splits = _split_folders(layout)
    places = [*(_place(f, splits) if f in layout else _Place() for f in folders.values), _Place()]
    codes = np.where(relevant, folders.codes, np.int32(len(places) - 1))

    inside = _children({p.below for p in places if p.below and p.split in ("", "train")})
    tops = Coded(codes, [place.below[0] if place.below else "" for place in places])
    upper, notes = _above_classes(inside, bool(splits), found, tops, root), []
    labels = [
        filenames.class_name("".join(p.below[bool(upper and _is_upper(p, inside)) :][:1]))
        for p in places
    ]
    labels = _without_unlabelled_splits(labels, places)
    examples = examples.with_column("label", Coded(codes, labels))
    examples = examples.with_column("split", Coded(codes, [place.split for place in places]))
    description = "class folders inside split folders" if splits else "class folders"
    refusal = None if splits else _splits_one_level_down(found.base, layout, skip)
    if not upper and _may_be_patients(inside):
        pattern = _pattern_for_level(skip + bool(splits))
        refusal = refusal or NeedsChoice(
            f"Each of {first_few(sorted(inside), 3)} holds folders such as "
            f"{first_few(sorted(set().union(*inside.values())), 3)}. If the outer ones are the "
            f"classes, set data.pattern={pattern!r}. If they are patients or the like, and the "
            "inner ones the classes:",
            {"data.pattern": pattern.replace("label", "group") + "(?P<label>[^/]+)/"},
        )
    elif upper:
        description = f"class folders inside the {upper} {first_few(sorted(inside), 3)}"
        notes.append(
            f"{first_few(sorted(inside), 3)} are read as {upper}, and the folders inside them as "
            "classes. If they are the classes, set "
            f"data.pattern={_pattern_for_level(skip + bool(splits))!r}."
        )
    else:
        notes += _ambiguity_notes(inside, skip + bool(splits))
    if upper == "variants":
        rows = np.flatnonzero(~tops.where(""))
        names = pc.replace_substring_regex(examples.columns["path"].take(rows), "^.*/", "")
        pairs = zip(codes[rows].tolist(), duplicates.originals(names).to_pylist(), strict=True)
        examples = examples.with_text("group", rows, [f"{labels[c]}/{name}" for c, name in pairs])
    return Reading(
        found.having(examples, *notes, layout=description),
        Coded(codes, [place.is_outside for place in places]).where(True),
        refusal,
    )


def _pattern_for_level(level: int) -> str:
    """Returns the `data.pattern` that reads the folders at this depth as the classes."""
    return "^" + "[^/]+/" * level + "(?P<label>[^/]+)/"


def _children(layout: set[Folders]) -> dict[str, set[str]]:
    inside = collections.defaultdict(set)
    for top, *rest in layout:
        inside[top].update(rest[:1])
    return dict(inside)


def _place(folders: Folders, splits: dict[str, Split]) -> _Place:
    if not splits:
        return _Place("", folders)
    top, below = folders[0], folders[1:]
    if top not in splits:
        return _Place(is_outside=True)
    is_doubled = len(below) > 1 and below[0] == top  # Unzipping made train/train/.
    return _Place(splits[top], below[is_doubled:])


def _split_folders(layout: set[Folders]) -> dict[str, Split]:
    """Returns the top folders that are splits. `train` may also be a class, next to `bus`."""
    inside = _children({f[1:] if len(f) > 2 and f[0] == f[1] else f for f in layout})
    splits = {top: split for top in inside if (split := filenames.split_named(top))}
    loosely = {top: split for top in inside if (split := filenames.split_within(top))}
    if "train" in loosely.values() and len(loosely) == len(inside) > len(splits):
        # Names such as train_images and test1 count when there is nothing else.
        is_plain = all(map(is_generic_folder, inside))
        if is_plain and not (splits and any(inside[top] for top in splits)):
            return loosely
    has_plain_classes = any(len(path) == 1 and path[0] not in splits for path in layout)
    nested = [top for top in splits if inside[top]]
    if len(nested) > 1 or (
        splits and not has_plain_classes and (nested or len(splits) == len(inside))
    ):
        return splits
    # Names such as seg_train and seg_test count when they hold the same classes.
    classes = [inside[top] for top in loosely if inside[top]]
    if len(classes) > 1 and len(set.intersection(*classes)) > 1:
        return loosely
    # They also count when the training folder holds classes and the test folder is flat.
    has_classes = {split for top, split in loosely.items() if len(inside[top]) > 1}
    is_all = len(loosely) == len(inside) and len(set(loosely.values())) > 1
    return loosely if is_all and "train" in has_classes else {}


def _above_classes(
    inside: dict[str, set[str]], in_splits: bool, found: Found, tops: Coded, root: str
) -> str:
    """Returns "parts", "groups" or "variants" if the classes are below the top folders, else ""."""
    below = set().union(*inside.values())
    if (
        len(below) < 2
        or len(inside) < 2 - in_splits
        or not all(inside.values())
        or all(is_generic_folder(name) or is_variant(name) for name in below)
    ):
        return ""
    if all(map(is_generic_folder, inside)):
        return "parts"
    if _may_be_patients(inside) and all(map(is_named_for_a_group, inside)):
        return "groups"
    if len(set.intersection(*inside.values())) < 2 or len(inside) < 2:
        return ""
    is_named = sum(map(is_variant, inside)) > 1
    return (
        "variants" if is_named or _hold_the_same_pictures(sorted(inside), found, tops, root) else ""
    )


def _may_be_patients(inside: dict[str, set[str]]) -> bool:
    """Returns whether the top folders are numbered, and each holds some of a few likely classes."""
    below = set().union(*inside.values())
    fewest = 3 if all(map(is_named_for_a_group, inside)) else roles.FEWEST_GROUPS
    return (
        len(inside) >= max(fewest, len(below) + 1)
        and len(below) > 1
        and all(re.search(r"\d", top) and names for top, names in inside.items())
        and not any(is_generic_folder(n) or is_variant(n) or is_named_for_a_group(n) for n in below)
    )


def _is_upper(place: _Place, inside: dict[str, set[str]]) -> bool:
    """Returns whether a path's first folder is above the classes.

    A held-out split may have its classes at the top, or have part folders of its own.
    """
    return bool(place.below) and (place.below[0] in inside or is_generic_folder(place.below[0]))


def _hold_the_same_pictures(names: list[str], found: Found, tops: Coded, root: str) -> bool:
    examples, (first, second, *_) = found.examples, names
    theirs, pairs = examples.take(tops.where(second)), []
    sample = examples.take(
        np.array(evenly_spaced_sample(np.flatnonzero(tops.where(first)).tolist()))
    )
    for file in sample:
        stem = posixpath.splitext(f"/{file.path}".replace(f"/{first}/", f"/{second}/", 1))[0][1:]
        matches = theirs.take(np.asarray(pc.starts_with(theirs.columns["path"], f"{stem}.")))
        pairs += [(file, counterpart) for counterpart in list(matches)[:1]]
    return 2 * len(pairs) > len(sample) and holds_for_most(are_one_picture, pairs, found, root)


def _without_unlabelled_splits(labels: list[str], places: list[_Place]) -> list[str]:
    """Clears the labels of a held-out split whose only folder is not a class, as `test/unknown`."""
    in_split = collections.defaultdict(set)
    for label, place in zip(labels, places, strict=True):
        in_split[place.split].update([label] if label else [])
    known = in_split["train"]
    unlabelled = {
        split
        for split in ("validation", "test")
        if len(names := in_split[split]) == 1
        and ((len(known) > 1 and not names <= known) or (known and says_unlabelled(*names)))
    }
    pairs = zip(labels, places, strict=True)
    return ["" if place.split in unlabelled else label for label, place in pairs]


def _ambiguity_notes(inside: dict[str, set[str]], level: int) -> list[str]:
    """Returns notes for when the top folders are read as classes, but could be read otherwise."""
    notes = []
    shared = set.intersection(*inside.values()) if len(inside) > 1 else set()
    if len([n for n in shared if not ((n.isdigit() and len(n) > 3) or is_generic_folder(n))]) > 1:
        notes.append(
            f"Each class folder holds {first_few(sorted(shared), 3)}. If those are the classes, "
            f"set data.pattern={_pattern_for_level(level + 1)!r}."
        )
    for name in filter(says_unlabelled, sorted(inside)):
        notes.append(
            f"{name!r} is read as a class. If it holds unlabelled images, set "
            f"data.ignore_labels={name}."
        )
    return notes


def _splits_one_level_down(base: str, layout: set[Folders], skip: int) -> NeedsChoice | None:
    """Returns an error if the split folders are one level deeper than expected.

    They would be mistaken for folders inside a class, and the splits would be silently lost.
    """
    inside, above = _children(layout), "^" + "[^/]+/" * skip
    # Sibling datasets have class folders in common, whereas classes have no patients in common.
    trained = _children(
        {(p[0], p[2]) for p in layout if len(p) > 2 and not is_generic_folder(p[2])}
    )
    are_data_sets = len(inside) == 1 or (trained and set.intersection(*trained.values()))
    for path in sorted(layout):
        if len(path) > 1 and filenames.split_named(path[1]) == "train":
            if len(path) > 2 and are_data_sets:
                problem = f"The source seems one level too high: it holds {'/'.join(path[:3])}/."
                if not storage.is_folder(base):
                    pattern = f"{above}[^/]+/(?P<split>[^/]+)/(?P<label>[^/]+)/"
                    return NeedsChoice(f"{problem} To read it:", {"data.pattern": pattern})
                return NeedsChoice(
                    f"{problem}\n{EXPECTED} Try:", source=storage.join(base, path[0])
                )
            if len(inside[path[0]]) > 1 and all(map(filenames.split_named, inside[path[0]])):
                return NeedsChoice(
                    f"The source has its splits inside its classes, as in {'/'.join(path)}/. To "
                    "read it so:",
                    {"data.pattern": f"{above}(?P<label>[^/]+)/(?P<split>[^/]+)/"},
                )
    return None


def labelled_by_pattern(found: Found, pattern: str, layout: str) -> Found:
    """Sets each file's label, split and group from the named groups of a regular expression.

    A file that does not match gets no label. If the pattern has no `split` group, the splits from
    the folders are kept.
    """
    examples, compiled = found.examples, re.compile(pattern)

    def parse_path(path: str) -> tuple[str, str, str]:
        groups = match.groupdict("") if (match := compiled.search(path)) else {}
        split = filenames.split_within(word := groups.get("split", ""))
        if word and not split:
            raise InputError(
                f"data.pattern finds the split {word!r} in {path}. Expected train, validation or "
                "test."
            )
        return filenames.class_name(groups.get("label", "")), split, groups.get("group", "")

    rows = np.flatnonzero(~examples.where("outcome", "ignored"))
    answers = examples.only().take(rows).by_path(parse_path)
    codes = np.full(len(examples), len(answers.values), np.int32)
    codes[rows] = answers.codes
    columns = zip(*answers.values, ("", "", ""), strict=True)
    for name, values in zip(("label", "split", "group"), columns, strict=True):
        if name != "split" or name in compiled.groupindex:
            examples = examples.with_column(name, Coded(codes, list(values)))
    if examples.where("label", "").all():
        paths = first_few(examples.only().take(rows[:3]).values("path"))
        raise InputError(f"data.pattern={pattern} finds no label in paths such as {paths}.")
    return found.having(examples, layout=layout)


def _are_a_numbered_series(names: list[str]) -> bool:
    """Returns whether names differ only by a number, as exposures do: `exp1_num`, `exp2_num`.

    Names such as `class1_img` do not count, because there the number is a class.
    """
    shapes = {re.sub(r"\d+", "#", name) for name in names}
    return len(shapes) == 1 and _CLASS_WORDS.isdisjoint(filenames.words(names[0]))


def from_file_names(found: Found) -> Found | None:
    """Labels the images by file name, as in `cat.12.jpg`, or returns None if that does not fit.

    Nearly all names outside the test split must consist of one of a few words and a number.
    """
    examples = found.examples
    rows = examples.where("outcome", "") & examples.matching(filenames.IMAGE_EXTENSION)
    paths = examples.only().take(rows & ~examples.where("split", "test")).values("path")
    for pattern in _FILE_NAME_PATTERNS:
        compiled = re.compile(pattern)
        counts = collections.Counter(m["label"] for m in map(compiled.search, paths) if m)
        if (
            counts.total() >= _NEARLY_ALL * len(paths)
            and 2 <= len(counts) <= counts.total() / _FEWEST_PER_CLASS
            and not any(_DEVICE_PREFIX.fullmatch(n) or only_holds(n) for n in counts)
            and not _are_a_numbered_series(list(counts))
        ):
            found = labelled_by_pattern(
                found, pattern, f"labels in the file names, as in {paths[0]}"
            )
            labels = found.examples.coded("label")
            known = Coded(labels.codes, [name if name in counts else "" for name in labels.values])
            return found.having(found.examples.with_column("label", known))
    return None

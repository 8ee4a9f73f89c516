"""Says what the names of folders and files suggest, and reads labels from paths by a pattern."""

import collections
import re
from collections.abc import Callable, Collection
from functools import cache

import numpy as np

from shardline.base.errors import InputError, first_few
from shardline.sources import roles
from shardline.sources.found import Found
from shardline.table import filenames
from shardline.table.columnar import Coded, Mask
from shardline.table.examples import Examples

UNLIKELY = 0.3
"""The plausibility of a name that is seldom a class."""
EXPECTED = "Expected SOURCE/CLASS/IMAGE or SOURCE/train|validation|test/CLASS/IMAGE."

FILE_NAME_PATTERNS = (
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
_NEARLY_ALL, _SAMPLE = 0.95, 2000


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
_ASIDES = _words("doc sample example figure fig asset static plot preview result demo")
_MAY_BE_CLASSES = _words("unknown unclassified")
_CIRCUMSTANCE = re.compile(
    r"(site|cam|camera|day|week|run|trial|scene|round|plate|line|lot|station|v)[ _-]?\d+|\d+x",
    re.IGNORECASE,
)
_STRAY = re.compile(
    r"(new|untitled) folder\W*\d*\W*|to[ _-]?(sort|label|do|review|delete)|_old|backups?|te?mp"
    r"|inbox|.+[ _-]copy\W*\d*\W*|copy of .+|\d{3}(canon|apple|nikon|msdcf|media|gopro|_[a-z]{4})",
    re.IGNORECASE,
)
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

    Examples: `fold_0`, `images_part_2`, `Batch B`, `2025-03-01` and `Photos from 2025`.
    """
    words = filenames.words(name)
    is_numbered = re.search(r"\d$|[ _-][A-Za-z]$", name)
    is_dated = _DATE.search(name) and set(words) <= _GENERIC_WORDS | {"from", "of"} and words
    return bool(_DATE.fullmatch(name) or is_dated or (is_numbered and _PARTS.intersection(words)))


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


def may_be_class(name: str) -> bool:
    """Returns whether a generic name is also a known class, as `photo` is beside `sketch`."""
    return name.lower() in ("photo", "picture", "image", "all", "set", "train")


def is_aside(name: str) -> bool:
    """Returns whether a folder is named as one that accompanies a dataset, such as `docs`."""
    return name.lower().removesuffix("s") in _ASIDES


def is_stray(name: str) -> bool:
    """Returns whether a folder is named by a camera or a file manager, or as unfinished work."""
    return bool(_STRAY.fullmatch(name))


def is_unlabelled(name: str) -> bool:
    """Returns whether a name plainly marks unlabelled images. `unknown` may be a class."""
    return says_unlabelled(name) and _MAY_BE_CLASSES.isdisjoint(filenames.words(name))


def plausibility(names: Collection[str], is_normal: Callable[[str], bool]) -> dict[str, float]:
    """Returns for each folder of one level, from 0 to 1, how much it sounds like a class."""

    def of(name: str) -> float:
        is_generic = is_generic_folder(name) and not may_be_class(name)
        tests = is_variant, is_named_for_a_group, is_unlabelled, is_stray
        if is_generic or any(test(name) for test in tests):
            return UNLIKELY
        if len(names) == 1:
            return 1 if is_normal(name) else UNLIKELY
        if _CIRCUMSTANCE.fullmatch(name):
            return 0.6
        if name.isdigit() and "0" not in names:  # Patients, or else grades.
            return 0.75
        return 0.8 if re.search(r"\d", name) else 1

    return {name: of(name) for name in names}


def not_read(paths: list[str]) -> str:
    """Returns the sentence that names some files which may hold labels, and cannot be read."""
    return (
        f"{first_few(paths, 3)} may hold labels, in a format that is not read. Save those as CSV, "
        "with the header `path,label`."
    )


def labelled_by_pattern(found: Found, pattern: str, layout: str) -> Found:
    """Sets each file's label, split and group from the named groups of a regular expression.

    A file that does not match gets no label. If the pattern has no `split` group, the splits from
    the folders are kept.
    """
    examples, compiled = found.examples, re.compile(pattern)
    split_within, class_name = cache(filenames.split_within), cache(filenames.class_name)

    def parse_path(path: str) -> tuple[str, str, str]:
        groups = match.groupdict("") if (match := compiled.search(path)) else {}
        split = split_within(word := groups.get("split", ""))
        if word and not split:
            raise InputError(
                f"data.pattern finds the split {word!r} in {path}. Expected train, validation or "
                "test."
            )
        return class_name(groups.get("label", "")), split, groups.get("group", "")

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


def file_name_pattern(examples: Examples, rows: Mask) -> str:
    """Returns the pattern by which these images' names give labels, as in `cat.12.jpg`, or "".

    Nearly all names must consist of one of a few words and a number.
    """
    every = np.flatnonzero(rows)
    for pattern in FILE_NAME_PATTERNS:
        for chosen in (every[:: max(1, len(every) // _SAMPLE)], every):  # A sample rules most out.
            paths = examples.only().take(chosen).values("path")
            matches = map(re.compile(pattern).search, paths)
            counts = collections.Counter(match["label"] for match in matches if match)
            if (
                counts.total() < _NEARLY_ALL * len(paths)
                or not 2 <= len(counts) <= len(every) / _FEWEST_PER_CLASS
                or any(_DEVICE_PREFIX.fullmatch(n) or only_holds(n) for n in counts)
                or _are_a_numbered_series(list(counts))
            ):
                break
        else:
            return pattern
    return ""

"""Finds segmentation masks and marks them as ignored.

A mask is an image with few grey levels, whose name or folder pairs it with a picture. A sample of
the files suggests kinds of mask, which are naming rules such as "the same name with `-d`". A few
pairs of each kind are decoded, and the result decides for the whole kind.
"""

import collections
import functools
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardline.base.errors import first_few
from shardline.sources import duplicates, levels
from shardline.sources.duplicates import Thumbnail
from shardline.sources.found import Found
from shardline.table import filenames
from shardline.table.columnar import Mask, Rows
from shardline.table.examples import Examples

REASON = "a mask of another image"

_WORD = (
    r"(?:masks?|seg|segs|segm|segmentations?|gt|ground[ _-]?truths?|labels?|anns?|annotations?"
    r"|trimaps?|outlines?|segmentationclass|segmentationobject)"
)
_AFFIX = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:.*[ _-])?{_WORD}", re.IGNORECASE)
_LAST_WORD = r"[ _.-]+[A-Za-z]+$"
_NAMED_FOLDER = "/"
"""A value of `_Kind.folder` that matches any folder named like `masks` or `annotations`."""

_SAMPLE, _FEWEST_PAIRS, _MOST_KINDS = 200, 3, 8
_MOST_CANDIDATES, _NEARBY = 50_000, 40
_MOST_WITH_SAME_NAME = 6
_MOST_LEVELS = 24


class _File(NamedTuple):
    row: int
    folders: list[str]
    stem: str
    extension: str


class _Kind(NamedTuple):
    """A naming rule for masks: the folder, prefix, suffix and extension that identify them."""

    folder: str
    before: str
    after: str
    extension: str

    @property
    def is_named(self) -> bool:
        """Whether the rule contains a word for masks, such as `mask`, `seg` or `gt`."""
        return self.folder == _NAMED_FOLDER or bool(_AFFIX.search(self.before + self.after))

    def owns(self, folder: str) -> bool:
        """Returns whether a folder with this name holds this kind of mask."""
        is_named = self.folder == _NAMED_FOLDER
        return bool(_FOLDER.fullmatch(folder)) if is_named else folder == self.folder

    def picture_stems(self, file: _File) -> list[str]:
        """Returns the stems that a mask's picture could have, or [] if the rule does not match.

        For example, `1_mask_2` and `mask_1` may belong to `image_1`.
        """
        if file.extension != self.extension or (
            self.folder and not any(map(self.owns, file.folders))
        ):
            return []
        stem = _without_count(file.stem) if self.after[-1:].isalpha() else file.stem
        if not (stem.startswith(self.before) and stem.endswith(self.after)):
            return []
        plain = stem.removeprefix(self.before).removesuffix(self.after)
        if not _AFFIX.search(self.before + self.after):
            return [plain]
        return [plain, _AFFIX.sub("image", stem), _AFFIX.sub("img", stem)]


class _Pictures:
    """An index of the files that a mask could belong to, by name with and without the last word."""

    def __init__(self, files: Iterable[_File]) -> None:
        self._by_place: dict[tuple[str, ...], list[_File]] = collections.defaultdict(list)
        self._below: dict[tuple[str, ...], list[_File]] = collections.defaultdict(list)
        self._anywhere: dict[str, _File] = {}
        for file in files:
            self._by_place[_place(file.folders, file.stem)].insert(0, file)
            if (short := re.sub(_LAST_WORD, "", file.stem)) != file.stem:
                self._by_place[_place(file.folders, short)].append(file)
            for depth in range(len(file.folders) + 1):
                self._below[*file.folders[:depth], file.stem].append(file)
            if not any(map(_FOLDER.fullmatch, file.folders)):
                self._anywhere[file.stem] = file

    def picture_for(self, file: _File, kind: _Kind) -> _File | None:
        """Returns the picture that a mask belongs to, or None.

        It prefers the same or a parallel folder, and then the nearest match, if that is unique.
        """

        def could_be(other: _File) -> bool:
            has_same_name = (other.stem, other.extension) == (file.stem, file.extension)
            return not any(map(kind.owns, other.folders)) and bool(kind.folder or not has_same_name)

        folders = [name for name in file.folders if not kind.owns(name)]
        for stem in kind.picture_stems(file):
            beside = self._by_place.get(_place(folders, stem), [])[:_MOST_WITH_SAME_NAME]
            for other in filter(could_be, beside):
                if other.stem == stem or kind.after:
                    return other
            if kind.folder == _NAMED_FOLDER and stem in self._anywhere:
                return self._anywhere[stem]
            for depth in range(len(file.folders), -1, -1):
                near = self._below.get((*file.folders[:depth], stem), [])
                if len(near) > _MOST_WITH_SAME_NAME:
                    break
                if others := list(filter(could_be, near)):
                    return others[0] if len(others) == 1 else None
        return None


def set_aside(found: Found, root: str) -> Found:
    """Marks masks as ignored, and warns about files that are only named like masks."""
    examples = found.examples
    is_open = examples.where("outcome", "") & examples.matching(filenames.IMAGE_EXTENSION)
    for kind, pairs in _kinds(examples, is_open):
        pairs = duplicates.evenly_spaced_sample([pair for pair in pairs if is_open[pair].all()])
        if not pairs:
            continue
        sample = [(mask, picture) for mask, picture in map(examples.take, pairs)]
        is_doubtful = kind.folder and not kind.is_named  # It could be a class.
        test = _are_mask_and_picture_of_same_size if is_doubtful else _are_mask_and_picture
        if duplicates.holds_for_most(test, sample, found, root):
            rows = _mask_rows(kind, examples, is_open)
            is_open[rows] = False
            found = found.having(found.examples.with_outcome(rows, "ignored", REASON))
        elif glob := _exclude_glob(kind, sample[0][0].path):
            note = (
                f"Files such as {sample[0][0].path!r} are named as masks, but do not look it, so "
                f"they are examples. data.exclude={glob!r} leaves them out."
            )
            found = found.having(found.examples, note)
    paths = examples.only().take(found.examples.where("reason", REASON)).values("path")
    notes = [f"{len(paths):,} masks were set aside: {first_few(paths, 1)}."] if paths else []
    return found.having(found.examples, *notes)


def _kinds(examples: Examples, is_open: Mask) -> list[tuple[_Kind, list[Rows]]]:
    """Returns the kinds of mask that a sample suggests, likeliest first, with their pairs' rows."""
    chosen, random = [], np.random.default_rng(0)
    for pattern in ("", rf"(^|[/ _.\d-]){_WORD}[/ _.\d-]", r"\.(png|bmp|gif|tiff?)$"):
        rows = np.flatnonzero(is_open & examples.matching(pattern) if pattern else is_open)
        chosen.append(random.choice(rows, min(_SAMPLE, len(rows)), replace=False))
    sampled = np.unique(np.concatenate(chosen))
    tried = [(file, kind) for file in _files(examples, sampled) for kind in _possible_kinds(file)]
    if not tried:
        return []
    stems = pa.array(
        {stem for file, kind in tried for stem in kind.picture_stems(file)}, pa.string()
    )
    whole = examples.stems()
    short = pc.replace_substring_regex(whole, _LAST_WORD, "")
    rows = np.flatnonzero(
        is_open & np.asarray(pc.or_(pc.is_in(whole, stems), pc.is_in(short, stems)))
    )
    if len(rows) > _MOST_CANDIDATES:  # Names repeat in every folder: search nearby rows only.
        places = np.searchsorted(rows, sampled)[:, None] + np.arange(-_NEARBY, _NEARBY)
        rows = np.unique(rows.take(places, mode="clip"))
    pictures = _Pictures(_files(examples, rows))
    pairs = collections.defaultdict(list)
    for file, kind in tried:
        if picture := pictures.picture_for(file, kind):
            pairs[kind].append((file, picture))
    kinds = [kind for kind in pairs if kind.is_named or _are_likely_masks(kind, pairs[kind])]
    kinds.sort(key=lambda kind: (not kind.is_named, -len(pairs[kind]), kind.extension != ".png"))
    return [(k, [np.array([a.row, b.row]) for a, b in pairs[k]]) for k in kinds[:_MOST_KINDS]]


def _are_likely_masks(kind: _Kind, pairs: list[tuple[_File, _File]]) -> bool:
    """Returns whether the pairs suggest masks, and not two classes with the same file numbers.

    If the pictures all lie in one other folder, the two folders are classes.
    """

    def folders(file: _File) -> set[str]:
        return {n for n in file.folders if not kind.owns(n) and not levels.is_generic_folder(n)}

    are_beside = all(folders(file) == folders(picture) for file, picture in pairs)
    are_in_many_folders = len({frozenset(folders(picture)) for _, picture in pairs}) > 1
    return len(pairs) >= _FEWEST_PAIRS and (are_beside or are_in_many_folders)


def _possible_kinds(file: _File) -> Iterator[_Kind]:
    stem = _without_count(file.stem)
    cuts = [match.start() for match in re.finditer(r"(?<=.)[ _.-]+|(?<=\d)[A-Za-z]", stem)]
    affixes = [("", ""), *(("", stem[at:]) for at in cuts[-3:])]
    if first_word := re.match(r"[^\W\d_]+[ _.-]*(?=.)", stem):
        affixes.append((first_word[0], ""))
    folders = (_NAMED_FOLDER if _FOLDER.fullmatch(name) else name for name in file.folders)
    for folder in dict.fromkeys(["", *folders]):
        yield from (_Kind(folder, before, after, file.extension) for before, after in affixes)


def _without_count(stem: str) -> str:
    """Removes the number after a word for masks, as in `1_mask_2`, a picture's second mask."""
    return re.sub(rf"(?i)(?<=.)({_WORD})[ _-]?\d{{1,2}}$", r"\1", stem)


def _files(examples: Examples, rows: Rows) -> Iterator[_File]:
    for row, path in zip(rows.tolist(), examples.only().take(rows).values("path"), strict=True):
        *folders, name = path.split("/")
        yield _File(row, folders, *posixpath.splitext(name))


def _place(folders: list[str], stem: str) -> tuple[str, ...]:
    """Returns a lookup key that skips generic folders, so `cat/` and `cat/images/` are equal."""
    return (*filter(_is_significant_folder, folders), stem)


@functools.lru_cache(maxsize=1024)
def _is_significant_folder(folder: str) -> bool:
    return not levels.only_holds(folder) or bool(filenames.split_within(folder))


def _mask_rows(kind: _Kind, examples: Examples, is_open: Mask) -> Rows:
    files = list(_files(examples, np.flatnonzero(is_open)))
    pictures = _Pictures(files)
    return np.array([file.row for file in files if pictures.picture_for(file, kind)], int)


def _exclude_glob(kind: _Kind, path: str) -> str:
    """Returns a `data.exclude` glob for a kind that is named as masks, and otherwise "".

    A top folder gets none, because it may be a class, as `masks` is next to `gloves`.
    """
    if _AFFIX.search(kind.before + kind.after):
        return f"{kind.before}*" if kind.before else f"*{kind.after}*"
    inner = path.split("/")[1:-1] if kind.is_named else []
    return next((f"{name}/" for name in inner if kind.owns(name)), "")


def _are_mask_and_picture(mask: Thumbnail, picture: Thumbnail) -> bool:
    has_more_levels = len(np.unique(picture.levels)) > 4 * len(np.unique(mask.levels)) + 4
    return _is_flat(mask) and (has_more_levels or not _is_flat(picture))


def _are_mask_and_picture_of_same_size(mask: Thumbnail, picture: Thumbnail) -> bool:
    return mask.size == picture.size and _are_mask_and_picture(mask, picture)


def _is_flat(image: Thumbnail) -> bool:
    """Returns whether an image has few grey levels, or is black and white with JPEG artefacts."""
    white, between = (image.levels > 239).mean(), (abs(image.levels - 127.5) < 112).mean()
    return len(np.unique(image.levels)) <= _MOST_LEVELS or bool(between < min(0.1, white))

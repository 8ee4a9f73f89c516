"""Sets aside masks: flat images whose name or folder makes each the twin of a picture.

A sample of the files suggests kinds of twin, such as "the same name with `-d`". A few pairs of each
kind are looked at, and that decides for the whole kind.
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
"""As a kind's folder: any that is named for masks."""

_SAMPLE, _FEWEST_PAIRS, _MOST_KINDS = 200, 3, 8
_MOST_TWINS, _NEARBY = 50_000, 40
_MOST_NAMESAKES = 6
_MOST_LEVELS = 24


class _File(NamedTuple):
    row: int
    folders: list[str]
    stem: str
    ending: str


class _Kind(NamedTuple):
    """What a mask's path has that its picture's lacks."""

    folder: str
    before: str
    after: str
    ending: str

    @property
    def is_named(self) -> bool:
        return self.folder == _NAMED_FOLDER or bool(_AFFIX.search(self.before + self.after))

    def owns(self, folder: str) -> bool:
        is_named = self.folder == _NAMED_FOLDER
        return bool(_FOLDER.fullmatch(folder)) if is_named else folder == self.folder

    def stems_of_twin(self, file: _File) -> list[str]:
        """None unless the file is of this kind. `1_mask_2` and `mask_1` may go with `image_1`."""
        if file.ending != self.ending or (self.folder and not any(map(self.owns, file.folders))):
            return []
        stem = _without_count(file.stem) if self.after[-1:].isalpha() else file.stem
        if not (stem.startswith(self.before) and stem.endswith(self.after)):
            return []
        plain = stem.removeprefix(self.before).removesuffix(self.after)
        if not _AFFIX.search(self.before + self.after):
            return [plain]
        return [plain, _AFFIX.sub("image", stem), _AFFIX.sub("img", stem)]


class _Pictures:
    """The files that could be a mask's twin, each also under its name without the last word."""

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

    def twin(self, file: _File, kind: _Kind) -> _File | None:
        """In the same or a parallel folder; or else the nearest, if no other is as near."""

        def could_be(other: _File) -> bool:
            is_namesake = (other.stem, other.ending) == (file.stem, file.ending)
            return not any(map(kind.owns, other.folders)) and bool(kind.folder or not is_namesake)

        folders = [name for name in file.folders if not kind.owns(name)]
        for stem in kind.stems_of_twin(file):
            beside = self._by_place.get(_place(folders, stem), [])[:_MOST_NAMESAKES]
            for other in filter(could_be, beside):
                if other.stem == stem or kind.after:
                    return other
            if kind.folder == _NAMED_FOLDER and stem in self._anywhere:
                return self._anywhere[stem]
            for depth in range(len(file.folders), -1, -1):
                near = self._below.get((*file.folders[:depth], stem), [])
                if len(near) > _MOST_NAMESAKES:
                    break
                if others := list(filter(could_be, near)):
                    return others[0] if len(others) == 1 else None
        return None


def set_aside(found: Found, root: str) -> Found:
    """Also warns of files that are only named as masks."""
    examples = found.examples
    is_open = examples.where("outcome", "") & examples.matching(filenames.IMAGE_ENDING)
    for kind, pairs in _kinds(examples, is_open):
        pairs = duplicates.spread_sample([pair for pair in pairs if is_open[pair].all()])
        if not pairs:
            continue
        sample = [(mask, picture) for mask, picture in map(examples.take, pairs)]
        is_doubtful = kind.folder and not kind.is_named  # It could be a class.
        test = _are_so_and_of_one_size if is_doubtful else _are_mask_and_picture
        if duplicates.holds_for_most(test, sample, found, root):
            rows = _members(kind, examples, is_open)
            is_open[rows] = False
            found = found.having(found.examples.settled(rows, "ignored", REASON))
        elif glob := _glob(kind, sample[0][0].path):
            note = (
                f"Files such as {sample[0][0].path!r} are named as masks, but do not look it, so "
                f"they are examples. data.exclude={glob!r} leaves them out."
            )
            found = found.having(found.examples, note)
    paths = examples.only().take(found.examples.where("reason", REASON)).values("path")
    notes = [f"{len(paths):,} masks were set aside: {first_few(paths, 1)}."] if paths else []
    return found.having(found.examples, *notes)


def _kinds(examples: Examples, is_open: Mask) -> list[tuple[_Kind, list[Rows]]]:
    """Those that a sample shows, each with the rows of its pairs. The likeliest come first."""
    chosen, random = [], np.random.default_rng(0)
    for pattern in ("", rf"(^|[/ _.\d-]){_WORD}[/ _.\d-]", r"\.(png|bmp|gif|tiff?)$"):
        rows = np.flatnonzero(is_open & examples.matching(pattern) if pattern else is_open)
        chosen.append(random.choice(rows, min(_SAMPLE, len(rows)), replace=False))
    sampled = np.unique(np.concatenate(chosen))
    tried = [(file, kind) for file in _files(examples, sampled) for kind in _possible_kinds(file)]
    if not tried:
        return []
    stems = pa.array(
        {stem for file, kind in tried for stem in kind.stems_of_twin(file)}, pa.string()
    )
    whole = examples.stems()
    short = pc.replace_substring_regex(whole, _LAST_WORD, "")
    rows = np.flatnonzero(
        is_open & np.asarray(pc.or_(pc.is_in(whole, stems), pc.is_in(short, stems)))
    )
    if len(rows) > _MOST_TWINS:  # Every folder has the same names, so a twin is listed nearby.
        places = np.searchsorted(rows, sampled)[:, None] + np.arange(-_NEARBY, _NEARBY)
        rows = np.unique(rows.take(places, mode="clip"))
    pictures = _Pictures(_files(examples, rows))
    pairs = collections.defaultdict(list)
    for file, kind in tried:
        if twin := pictures.twin(file, kind):
            pairs[kind].append((file, twin))
    kinds = [kind for kind in pairs if kind.is_named or _is_no_class(kind, pairs[kind])]
    kinds.sort(key=lambda kind: (not kind.is_named, -len(pairs[kind]), kind.ending != ".png"))
    return [(k, [np.array([a.row, b.row]) for a, b in pairs[k]]) for k in kinds[:_MOST_KINDS]]


def _is_no_class(kind: _Kind, pairs: list[tuple[_File, _File]]) -> bool:
    """If the twins all lie in one other folder, these are two classes that are numbered alike."""

    def folders(file: _File) -> set[str]:
        return {n for n in file.folders if not kind.owns(n) and not levels.is_packing(n)}

    are_beside = all(folders(file) == folders(twin) for file, twin in pairs)
    are_spread = len({frozenset(folders(twin)) for _, twin in pairs}) > 1
    return len(pairs) >= _FEWEST_PAIRS and (are_beside or are_spread)


def _possible_kinds(file: _File) -> Iterator[_Kind]:
    stem = _without_count(file.stem)
    cuts = [match.start() for match in re.finditer(r"(?<=.)[ _.-]+|(?<=\d)[A-Za-z]", stem)]
    affixes = [("", ""), *(("", stem[at:]) for at in cuts[-3:])]
    if first_word := re.match(r"[^\W\d_]+[ _.-]*(?=.)", stem):
        affixes.append((first_word[0], ""))
    folders = (_NAMED_FOLDER if _FOLDER.fullmatch(name) else name for name in file.folders)
    for folder in dict.fromkeys(["", *folders]):
        yield from (_Kind(folder, before, after, file.ending) for before, after in affixes)


def _without_count(stem: str) -> str:
    """A picture's second mask may be `1_mask_2`."""
    return re.sub(rf"(?i)(?<=.)({_WORD})[ _-]?\d{{1,2}}$", r"\1", stem)


def _files(examples: Examples, rows: Rows) -> Iterator[_File]:
    for row, path in zip(rows.tolist(), examples.only().take(rows).values("path"), strict=True):
        *folders, name = path.split("/")
        yield _File(row, folders, *posixpath.splitext(name))


def _place(folders: list[str], stem: str) -> tuple[str, ...]:
    """The same in `cat/` and in `cat/images/`."""
    return (*filter(_tells_apart, folders), stem)


@functools.lru_cache(maxsize=1024)
def _tells_apart(folder: str) -> bool:
    return not levels.only_holds(folder) or bool(filenames.split_within(folder))


def _members(kind: _Kind, examples: Examples, is_open: Mask) -> Rows:
    files = list(_files(examples, np.flatnonzero(is_open)))
    pictures = _Pictures(files)
    return np.array([file.row for file in files if pictures.twin(file, kind)], int)


def _glob(kind: _Kind, path: str) -> str:
    """For a kind that is named as masks, unless it is a class, as `masks` beside `gloves`."""
    if _AFFIX.search(kind.before + kind.after):
        return f"{kind.before}*" if kind.before else f"*{kind.after}*"
    inner = path.split("/")[1:-1] if kind.is_named else []
    return next((f"{name}/" for name in inner if kind.owns(name)), "")


def _are_mask_and_picture(mask: Thumbnail, picture: Thumbnail) -> bool:
    has_more_levels = len(np.unique(picture.levels)) > 4 * len(np.unique(mask.levels)) + 4
    return _is_flat(mask) and (has_more_levels or not _is_flat(picture))


def _are_so_and_of_one_size(mask: Thumbnail, picture: Thumbnail) -> bool:
    return mask.size == picture.size and _are_mask_and_picture(mask, picture)


def _is_flat(image: Thumbnail) -> bool:
    """A few levels; or black and white, which JPEG may have smeared."""
    white, between = (image.levels > 239).mean(), (abs(image.levels - 127.5) < 112).mean()
    return len(np.unique(image.levels)) <= _MOST_LEVELS or bool(between < min(0.1, white))

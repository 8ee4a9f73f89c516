"""A label file as a source: each row names an image, which is looked up in its folder's listing."""

import collections
import contextlib
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.settings import Data
from shardline.sources import formats, roles, twins
from shardline.sources.found import (
    Found,
    Source,
    refuse_foreign_files,
    screened_files,
    without_excluded,
)
from shardline.sources.roles import LabelRow, LabelTable
from shardline.table import filenames
from shardline.table.examples import Example, Examples

Candidates = list[int]
"""Rows of the listing. A table's row has found its file if it has exactly one."""

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio puts this before the name of each file."""
_NEARLY_ALL = 0.9

_MAY_BE_MISSING = 0.02
"""With more rows' files missing than this, the whole folder is searched."""


def not_found(row: LabelRow, names: Sequence[str]) -> Example:
    """The example for a row that has no file, or could have any of these."""
    reason = f"could be any of {first_few(names)}" if names else "no such file"
    return row.applied_to(Example(row.path, row=row.number).settled("rejected", reason))


class Locator:
    """For the files of one listing."""

    def __init__(self, examples: Examples) -> None:
        self.paths: list[str] = examples.values("path")
        self._is_ignored = examples.where("outcome", "ignored")
        self._is_image = examples.matching(filenames.IMAGE_ENDING)
        self._exact = {path: at for at, path in enumerate(self.paths)}

    @cached_property
    def _by_ending(self) -> dict[str, Candidates]:
        """Under its name, with and without the extension, and with and without its folder."""
        found = collections.defaultdict(list)
        for at in np.flatnonzero(self._is_image | ~self._is_ignored).tolist():
            ending = "/".join(filenames.loose(self.paths[at]).split("/")[-2:])
            forms = {ending, posixpath.splitext(ending)[0] if self._is_image[at] else ending}
            for key in forms | {posixpath.basename(form) for form in forms}:
                found[key].append(at)
        return found

    def find(self, table: str, rows: Sequence[LabelRow]) -> list[Candidates]:
        """For each row of the table at this path in the listing.

        Names alone count only if no row is found by its path: a missing `cat/1.jpg` is not
        `dog/1.jpg`.
        """
        home, split = posixpath.dirname(table), filenames.split_of_path(table)
        for search in (self._by_path, self._by_name):
            found = [self._narrowed(search(row.path, home), row, home, split) for row in rows]
            if any(found):
                break
        return self._without_strays(found) if split else found

    def _by_path(self, written: str, home: str) -> Candidates:
        path = posixpath.normpath(written.replace("\\", "/"))
        for whole in (posixpath.normpath(posixpath.join(home, path)), path):
            if whole in self._exact:
                return [self._exact[whole]]
        *folders, name = filenames.loose(path).replace("../", "").split("/")

        def agrees(at: int) -> bool:
            theirs = filenames.loose(self.paths[at]).split("/")[:-1]
            return all(a == b for a, b in zip(folders[::-1], theirs[::-1], strict=False))

        return list(filter(agrees, self._by_ending.get("/".join([*folders[-1:], name]), ())))

    def _by_name(self, written: str, _home: str) -> Candidates:
        """As a labelling tool or another machine may have written it."""
        name = filenames.loose(re.split(r"[/\\]|\?d=", urllib.parse.unquote(written))[-1])
        name = name if filenames.named_as_image(name) else name.partition("?")[0]
        plain = _UPLOAD_PREFIX.sub("", name)
        stem = posixpath.splitext(plain)[0] if filenames.named_as_image(plain) else plain
        return next(filter(None, map(self._by_ending.get, (name, plain, stem))), [])

    def _narrowed(self, found: Candidates, row: LabelRow, home: str, split: str) -> Candidates:
        if len(found) < 2:
            return found
        hints: list[Callable[[int], object]] = [
            lambda at: not self._is_ignored[at],
            lambda at: self.paths[at].startswith(f"{home}/"),
            lambda at: self._split_of(at) == (row.split or split or None),
            lambda at: set(row.labels or ()) & set(self.paths[at].split("/")[:-1]),
        ]
        for hint in hints:
            found = list(filter(hint, found)) or found
        return found

    def _split_of(self, at: int) -> str:
        return filenames.split_of_path(posixpath.dirname(self.paths[at]))

    def _without_strays(self, found: list[Candidates]) -> list[Candidates]:
        """A file that is missing from `train/` is not its namesake in `test/`."""
        folders = [posixpath.dirname(self.paths[f[0]]) if len(f) == 1 else None for f in found]
        split_of = {
            name: filenames.split_of_path(name) for name in set(folders) if name is not None
        }
        counts = collections.Counter(split_of[name] for name in folders if name is not None)
        for usual, count in counts.most_common(1):
            if usual and count >= _NEARLY_ALL * counts.total():
                pairs = zip(found, folders, strict=True)
                return [
                    f if name is None or split_of[name] in (usual, "") else [] for f, name in pairs
                ]
        return found


class _Folders:
    """Finds files by name, with one listing per folder and not one request per row."""

    def __init__(self) -> None:
        self._listed: dict[str, dict[str, list[storage.FileInfo]]] = {}

    def list_all(self, folders: set[str]) -> None:
        new = sorted(folders - self._listed.keys())
        self._listed.update(zip(new, machine.in_threads(self._list, new, 8), strict=True))

    @staticmethod
    def _list(folder: str) -> dict[str, list[storage.FileInfo]]:
        by_name = collections.defaultdict(list)
        for file in storage.files(folder) if "\0" not in folder else ():
            by_name[filenames.loose(file.name)].append(file)
            if filenames.named_as_image(file.name):
                by_name[filenames.loose(posixpath.splitext(file.name)[0])].append(file)
        return by_name

    def find(self, path: str) -> list[storage.FileInfo]:
        """The exact name; else the same in another case or Unicode form, or with an extension."""
        folder, _, name = path.rpartition("/")
        if folder not in self._listed:
            self._listed[folder] = self._list(folder)
        similar = self._listed[folder].get(filenames.loose(name), [])
        return [file for file in similar if file.name == name] or similar

    def images(self, folders: set[str]) -> int:
        files = {
            (at, f.name) for at in folders for found in self._listed[at].values() for f in found
        }
        return sum(
            bool(filenames.named_as_image(n)) and not filenames.is_hidden(n) for _, n in files
        )


def _resolve(base: str, path: str) -> str:
    path = path.removeprefix("file://")
    if storage.is_remote(path):
        return path
    scheme = base[: base.index("://") + 2] if storage.is_remote(base) else ""
    return scheme + posixpath.normpath(
        posixpath.join(base.removeprefix(scheme), path.replace("\\", "/"))
    )


def image_folder(source: str, settings: Data) -> str:
    """Beside the label file if there is such a folder, and otherwise from the current one."""
    beside = _resolve(posixpath.dirname(source), settings.image_folder)
    return beside if storage.is_folder(beside) else storage.absolute(settings.image_folder)


def read(source: Source) -> Found | None:
    """Takes a file that is named as a table, a workbook or JSON; and `predict`'s Parquet."""
    if source.single_file is None:
        return None
    name, size, settings = source.single_file.name, source.single_file.size, source.settings
    if name.lower().endswith(".numbers"):
        raise InputError(f"{source.path} is a Numbers file. Export it as CSV or for Excel.")
    if not (filenames.named_as_table(name) or roles.is_own_parquet(source.path, size)):
        return None
    table, folders = _parsed(source, name), _Folders()
    home = image_folder(source.path, settings) if settings.image_folder else source.base
    bases = [home] if settings.image_folder else _likely_folders(source.path, table.rows, folders)
    found = _in_folder(bases[0], table, name, folders)
    present = _files_by_row(found)
    if len(bases) > 1 or len(present) < (1 - _MAY_BE_MISSING) * len(table.rows):
        # Only if that finds the same files and more; else it may have found copies or namesakes.
        searched = _anywhere_below(home, table, name, source)
        if _files_by_row(searched) > present:
            return searched
    if len(bases) > 1:
        raise NeedsChoice(
            f"The images of {name} could be in {first_few(bases)}. For the first:",
            {"data.image_folder": bases[0]},
        )
    if not present:
        first = table.rows[0]
        raise InputError(
            f"None of the images in {name} was found below {home}; row {first.number} names "
            f"{first.path!r}.\nSet data.image_folder to the folder that holds them."
        )
    return found


def _parsed(source: Source, name: str) -> LabelTable:
    data = storage.read(source.path)
    try:
        return formats.parse(data, name, source.settings)
    except roles.OwnTable as refusal:
        # `predict` names images from the current folder, wherever it writes its table.
        chosen = {key.removeprefix("data."): value for key, value in refusal.settings.items()}
        with contextlib.suppress(InputError):
            row = formats.parse(data, name, source.settings.model_copy(update=chosen)).rows[0]
            here = storage.absolute(".")
            is_beside, is_here = (
                storage.exists(_resolve(f, row.path)) for f in (source.base, here)
            )
            if is_here and not (is_beside or source.settings.image_folder):
                refusal.settings["data.image_folder"] = here
        raise


def _files_by_row(found: Found) -> set[tuple[int, str]]:
    present = found.examples.take(found.examples.numbers("size") > 0)
    return {(file.row, file.file(found.base, "")) for file in present}


def _in_folder(base: str, table: LabelTable, name: str, folders: _Folders) -> Found:
    paths = [_resolve(base, row.path) for row in table.rows]
    used = {path.rpartition("/")[0] for path in paths}
    folders.list_all(used)
    present: set[str] = set()

    def example(row: LabelRow, path: str) -> Example:
        files = folders.find(path) if row.path else []
        if len(files) != 1:
            return not_found(row, [file.name for file in files])
        (file,) = files
        relative = f"{path.rpartition('/')[0]}/{file.name}".removeprefix(f"{base}/")
        present.add(relative)
        found = Example.from_file(file._replace(name=relative), base, row.number)
        if file.problem:
            found = found.settled("rejected", f"unreadable: {file.problem}")
        return row.applied_to(found)

    examples, notes = Examples.collect(map(example, table.rows, paths), table.user_titles), []
    if (unlisted := folders.images(used) - len(present)) > 0:
        notes.append(f"{unlisted:,} images in the same folders are not listed in {name}.")
    return Found(base, examples, f"the label file {name}", [*table.notes, *notes])


def _anywhere_below(home: str, table: LabelTable, name: str, source: Source) -> Found:
    listed = Found(home, screened_files(storage.walk(home), home))
    refuse_foreign_files(listed, source.root)
    listed = twins.without_masks(without_excluded(listed, source.settings), source.root)
    files, locator = list(listed.examples), Locator(listed.examples)
    candidates = locator.find(name, table.rows)
    rows = (
        row.applied_to(files[found[0]])
        if len(found) == 1
        else not_found(row, [locator.paths[at] for at in found])
        for row, found in zip(table.rows, candidates, strict=True)
    )
    examples, notes = Examples.collect(rows, table.user_titles), list(table.notes)
    is_unlisted = listed.examples.matching(filenames.IMAGE_ENDING)
    is_unlisted[[at for found in candidates for at in found]] = False
    if unlisted := int((is_unlisted & listed.examples.where("outcome", "")).sum()):
        notes.append(f"{unlisted:,} images below {home} are not listed in {name}.")
    return Found(home, examples, f"the label file {name}, its images found by name", notes)


def _likely_folders(source: str, rows: list[LabelRow], folders: _Folders) -> list[str]:
    """The label file's own folder, or, as on Kaggle, those beside it that hold its images."""
    home, name = posixpath.split(source)
    sample = rows[:: max(1, len(rows) // 20)]

    def hits(base: str) -> int:
        return sum(bool(folders.find(_resolve(base, row.path))) for row in sample)

    if hits(home):
        return [home]
    beside = [
        storage.join(home, child) for child in storage.children(home)[:50] if "." not in child
    ]
    scores = {folder: hits(folder) for folder in beside}
    best = [folder for folder, score in scores.items() if 0 < score == max(scores.values())]
    split = filenames.split_within(name)
    if len(best) > 1:
        best = [
            f for f in best if split and filenames.split_within(posixpath.basename(f)) == split
        ] or best
    return best or [home]

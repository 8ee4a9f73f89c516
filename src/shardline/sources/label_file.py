"""A label file as a source: each row names an image, which is looked up in its folder's listing."""

import collections
import posixpath

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.settings import Data
from shardline.sources import formats, masks, own_tables
from shardline.sources.found import (
    Found,
    Source,
    refuse_foreign_files,
    screened_files,
    without_excluded,
)
from shardline.sources.locating import Locator, not_found
from shardline.sources.roles import LabelRow, LabelTable
from shardline.table import filenames
from shardline.table.examples import UNREADABLE, Example, Examples

_MAY_BE_MISSING = 0.02
"""If a larger share of the rows' files is missing, the whole folder tree is searched by name."""


class _Folders:
    """Finds files by name, with one listing per folder and not one request per row."""

    def __init__(self) -> None:
        self._listed: dict[str, dict[str, list[storage.FileInfo]]] = {}

    def list_all(self, folders: set[str]) -> None:
        """Lists, in parallel, those of the folders that are not cached yet."""
        new = sorted(folders - self._listed.keys())
        self._listed.update(zip(new, machine.in_threads(self._list, new, 8), strict=True))

    @staticmethod
    def _list(folder: str) -> dict[str, list[storage.FileInfo]]:
        by_name = collections.defaultdict(list)
        for file in storage.files(folder) if "\0" not in folder else ():
            by_name[filenames.normalised_name(file.name)].append(file)
            if filenames.named_as_image(file.name):
                by_name[filenames.normalised_name(posixpath.splitext(file.name)[0])].append(file)
        return by_name

    def find(self, path: str) -> list[storage.FileInfo]:
        """Returns the file with this exact name, or else the near matches.

        A near match differs only in case or Unicode form, or by having an image extension.
        """
        folder, _, name = path.rpartition("/")
        if folder not in self._listed:
            self._listed[folder] = self._list(folder)
        similar = self._listed[folder].get(filenames.normalised_name(name), [])
        return [file for file in similar if file.name == name] or similar

    def images(self, folders: set[str]) -> int:
        """Returns the number of non-hidden images in folders that have already been listed."""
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
    """Resolves `data.image_folder` from the label file's folder, or else the working directory."""
    beside = _resolve(posixpath.dirname(source), settings.image_folder)
    return beside if storage.is_folder(beside) else storage.absolute(settings.image_folder)


def read(source: Source) -> Found | None:
    """Reads a single label file (a table, text, or Parquet without images), or returns None."""
    if source.single_file is None:
        return None
    name, size, settings = source.single_file.name, source.single_file.size, source.settings
    if name.lower().endswith(".numbers"):
        raise InputError(f"{source.path} is a Numbers file. Export it as CSV or for Excel.")
    if not (filenames.named_as_table(name) or formats.lists_files(source.path, size)):
        is_text = filenames.starts_as_text(storage.read(source.path, 0, 512))
        if not (is_text and filenames.may_name_images(name)):
            return None
    table = formats.parse(storage.read(source.path), name, settings).with_labels()
    if table.own:
        table = table._replace(notes=[own_tables.warning(name, table.own), *table.notes])
    folders = _Folders()
    home = image_folder(source.path, settings) if settings.image_folder else source.base
    bases = [home] if settings.image_folder else _likely_folders(source.path, table, folders)
    found = _in_folder(bases[0], table, name, folders)
    present = _files_by_row(found)
    if len(bases) > 1 or len(present) < (1 - _MAY_BE_MISSING) * len(table.rows):
        # Use the search only if it finds the same files and more. Otherwise it may have found
        # copies, or other files with the same names.
        searched = _anywhere_below(home, table, name, source)
        if _files_by_row(searched) > present:
            return searched
    if len(bases) > 1:
        raise NeedsChoice(
            f"The images of {name} could be in {first_few(bases)}.",
            {"data.image_folder": bases[0]},
            [{"data.image_folder": other} for other in bases[1:3]],
        )
    if not present:
        first = table.rows[0]
        raise InputError(
            f"None of the images in {name} was found below {home}; row {first.number} names "
            f"{first.path!r}.\nSet data.image_folder to the folder that holds them."
        )
    return found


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
            found = found.with_outcome("rejected", f"{UNREADABLE}: {file.problem}")
        return row.applied_to(found)

    examples, notes = Examples.collect(map(example, table.rows, paths), table.user_titles), []
    if (unlisted := folders.images(used) - len(present)) > 0:
        notes.append(f"{unlisted:,} images in the same folders are not listed in {name}.")
    layout, titles = f"the label file {name}", frozenset([table.group_title])
    return Found(base, examples, layout, [*table.notes, *notes], group_titles=titles)


def _anywhere_below(home: str, table: LabelTable, name: str, source: Source) -> Found:
    listed = Found(home, screened_files(storage.walk(home), home))
    refuse_foreign_files(listed, source.root)
    listed = masks.set_aside(without_excluded(listed, source.settings), source.root)
    files, locator = list(listed.examples), Locator(listed.examples)
    located = locator.find(name, table.rows)
    rows = (
        row.applied_to(files[found[0]])
        if len(found) == 1
        else not_found(row, [locator.paths[at] for at in found])
        for row, found in located
    )
    examples, notes = Examples.collect(rows, table.user_titles), list(table.notes)
    is_unlisted = listed.examples.matching(filenames.IMAGE_EXTENSION)
    is_unlisted[[at for _, found in located for at in found]] = False
    if unlisted := int((is_unlisted & listed.examples.where("outcome", "")).sum()):
        notes.append(f"{unlisted:,} images below {home} are not listed in {name}.")
    layout = f"the label file {name}, its images found by name"
    return Found(home, examples, layout, notes, group_titles=frozenset([table.group_title]))


def _likely_folders(source: str, table: LabelTable, folders: _Folders) -> list[str]:
    """Returns the folders that the table's paths are most likely relative to.

    That is the label file's own folder or, as on Kaggle, the folders next to the file that hold its
    images.
    """
    home, name = posixpath.split(source)
    sample = table.rows[:: max(1, len(table.rows) // 20)]

    def hits(base: str) -> int:
        return sum(bool(folders.find(_resolve(base, row.path))) for row in sample)

    # `predict` writes paths relative to the working directory, wherever its table is saved.
    ours = [table.image_folder, storage.absolute("."), posixpath.dirname(home)] if table.own else []
    for folder in filter(None, [home, *ours]):
        if hits(folder):
            return [folder]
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

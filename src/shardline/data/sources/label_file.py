"""A label file as a source: each row names an image, which is looked up in its folder's listing."""

import collections
import os
import posixpath
import re
import sys
import unicodedata

from shardline import machine, storage
from shardline.config import Data
from shardline.data import filenames
from shardline.data.entry import Entry
from shardline.data.sources import table, text, vertex_jsonl
from shardline.data.sources.found import Found
from shardline.data.sources.rows import Row
from shardline.errors import InputError, some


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
            by_name[_loose(file.name)].append(file)
            if filenames.named_as_image(file.name):
                by_name[_loose(posixpath.splitext(file.name)[0])].append(file)
        return by_name

    def find(self, path: str) -> list[storage.FileInfo]:
        """The exact name; else the same in another case or Unicode form, or with an extension."""
        folder, _, name = path.rpartition("/")
        if folder not in self._listed:
            self._listed[folder] = self._list(folder)
        similar = self._listed[folder].get(_loose(name), [])
        return [file for file in similar if file.name == name] or similar

    def images(self, folders: set[str]) -> int:
        files = {
            (at, f.name) for at in folders for found in self._listed[at].values() for f in found
        }
        return sum(
            bool(filenames.named_as_image(n)) and not filenames.is_hidden(n) for _, n in files
        )


def _loose(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def _resolve(base: str, path: str) -> str:
    path = path.removeprefix("file://")
    if storage.is_remote(path):
        return path
    scheme = "gs:/" if storage.is_remote(base) else ""
    return scheme + posixpath.normpath(
        posixpath.join(base.removeprefix("gs:/"), path.replace("\\", "/"))
    )


def image_folder(source: str, settings: Data) -> str:
    """Beside the label file if there is such a folder, and otherwise from the current one."""
    beside = _resolve(posixpath.dirname(source), settings.image_folder)
    return beside if storage.is_folder(beside) else storage.absolute(settings.image_folder)


def read(source: str, settings: Data) -> Found:
    name = posixpath.basename(source)
    content, notes = text.decode(storage.read(source), name)
    if not content.strip():
        raise InputError(f"{source} is empty.")
    if content.lstrip().startswith("{") or name.lower().endswith((".json", ".jsonl")):
        rows = vertex_jsonl.read(content, name)
    else:
        rows, chosen = table.read(content, name, settings)
        notes += chosen
    if not rows:
        raise InputError(f"{source} lists no images.")
    folders = _Folders()
    base = (
        image_folder(source, settings)
        if settings.image_folder
        else _guess_folder(source, rows, folders)
    )
    paths = [_resolve(base, row.path) for row in rows]
    used = {path.rpartition("/")[0] for path in paths}
    folders.list_all(used)

    found = Found(base, notes=notes)
    for row, path in zip(rows, paths, strict=True):
        entry, version = _entry(row, path, folders.find(path) if row.path else [], base)
        apply(row, entry)
        found.append(entry, version)
    if not any(found.versions):
        raise InputError(
            f"None of the images in {name} was found; row {rows[0].number} would be {paths[0]}.\n"
            "Set data.image_folder to the folder that its paths start from."
        )
    present = {
        entry.path for entry, version in zip(found.entries, found.versions, strict=True) if version
    }
    if (unlisted := folders.images(used) - len(present)) > 0:
        found.notes.append(f"{unlisted:,} images in the same folders are not listed in {name}.")
    return found


def _entry(row: Row, path: str, files: list[storage.FileInfo], base: str) -> tuple[Entry, str]:
    if len(files) != 1:
        entry = Entry(row.path, row=row.number)
        entry.settle(
            "rejected",
            f"could be any of {some(f.name for f in files)}" if files else "no such file",
        )
        return entry, ""
    (file,) = files
    path = f"{path.rpartition('/')[0]}/{file.name}"
    entry = Entry(
        filenames.printable(path.removeprefix(f"{base}/")), file.md5, size=file.size, row=row.number
    )
    if path != f"{base}/{entry.path}":
        entry.location = os.fsencode(path)
    if file.problem:
        entry.settle("rejected", f"unreadable: {file.problem}")
    return entry, file.version or "?"


def apply(row: Row, entry: Entry) -> None:
    entry.row, entry.split, entry.group = row.number, row.split, row.group
    if len(row.labels) == 1:
        entry.label = sys.intern(filenames.class_name(row.labels[0]))
    elif not entry.outcome:
        entry.settle("rejected", f"multi-label: {some(row.labels)}" if row.labels else "no label")


def _guess_folder(source: str, rows: list[Row], folders: _Folders) -> str:
    """The label file's own folder, or, as on Kaggle, the one beside it that holds its images."""
    home, name = posixpath.split(source)
    sample = rows[:: max(1, len(rows) // 20)]

    def hits(base: str) -> int:
        return sum(bool(folders.find(_resolve(base, row.path))) for row in sample)

    if hits(home):
        return home
    beside = [
        storage.join(home, child) for child in storage.children(home)[:50] if "." not in child
    ]
    scores = {folder: hits(folder) for folder in beside}
    best = [folder for folder, score in scores.items() if 0 < score == max(scores.values())]
    split = filenames.split_within(re.sub(r"([a-z])([A-Z])", r"\1_\2", name))
    if len(best) > 1:
        best = [
            f for f in best if split and filenames.split_within(posixpath.basename(f)) == split
        ] or best
    if len(best) > 1:
        raise InputError(f"The images of {name} could be in {some(best)}. Set data.image_folder.")
    return best[0] if best else home

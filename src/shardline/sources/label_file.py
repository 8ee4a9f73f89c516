"""A label file as a source: each row names an image, which is looked up in its folder's listing."""

import collections
import posixpath
import re
import unicodedata

from shardline import machine, storage
from shardline.errors import InputError, first_few
from shardline.settings import Data
from shardline.sources import filenames, table, text, vertex_jsonl
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.sources.found import Found, Source
from shardline.sources.rows import LabelRow, LabelTable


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


def read(source: Source) -> Found | None:
    """Takes a file that is named as a table or as JSON."""
    name = source.single_file.name if source.single_file else ""
    if name.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise InputError(f"{source.path} is a workbook. Save its sheet as CSV.")
    if not name.lower().endswith((".csv", ".tsv", ".txt", ".tab", ".jsonl", ".json")):
        return None
    rows, user_titles, notes = _parse(source.path, source.settings)
    folders = _Folders()
    base = (
        image_folder(source.path, source.settings)
        if source.settings.image_folder
        else _guess_folder(source.path, rows, folders)
    )
    paths = [_resolve(base, row.path) for row in rows]
    used = {path.rpartition("/")[0] for path in paths}
    folders.list_all(used)
    present: set[str] = set()

    def example(row: LabelRow, path: str) -> Example:
        files = folders.find(path) if row.path else []
        if len(files) != 1:
            reason = (
                f"could be any of {first_few(f.name for f in files)}" if files else "no such file"
            )
            return row.applied_to(Example(row.path, row=row.number).settled("rejected", reason))
        (file,) = files
        name = f"{path.rpartition('/')[0]}/{file.name}".removeprefix(f"{base}/")
        present.add(name)
        found = Example.of_file(file._replace(name=name), base, row.number)
        if file.problem:
            found = found.settled("rejected", f"unreadable: {file.problem}")
        return row.applied_to(found)

    examples = Examples.collect(map(example, rows, paths), user_titles)
    if not present:
        raise InputError(
            f"None of the images in {name} was found; row {rows[0].number} would be {paths[0]}.\n"
            "Set data.image_folder to the folder that its paths start from."
        )
    if (unlisted := folders.images(used) - len(present)) > 0:
        notes = [*notes, f"{unlisted:,} images in the same folders are not listed in {name}."]
    return Found(base, examples, list(notes))


def _parse(path: str, settings: Data) -> LabelTable:
    name = posixpath.basename(path)
    content, guesses = text.decode(storage.read(path), name)
    if not content.strip():
        raise InputError(f"{path} is empty.")
    if content.lstrip().startswith("{") or name.lower().endswith((".json", ".jsonl")):
        parsed = vertex_jsonl.read(content, name)
    else:
        parsed = table.read(content, name, settings)
    if not parsed.rows:
        raise InputError(f"{path} lists no images.")
    return parsed._replace(notes=[*guesses, *parsed.notes])


def _guess_folder(source: str, rows: list[LabelRow], folders: _Folders) -> str:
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
        raise InputError(
            f"The images of {name} could be in {first_few(best)}. Set data.image_folder."
        )
    return best[0] if best else home

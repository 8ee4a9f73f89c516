"""Finds the images of a source, with their labels and any splits and groups they were given."""

import posixpath
from collections.abc import Iterable

from shardline import storage
from shardline.config import Data
from shardline.data import filenames
from shardline.data.sources import archives, folders, globs, label_file, roboflow, tfrecords
from shardline.data.sources.found import Found
from shardline.errors import InputError

_KINDS = "a folder, a glob, a zip or tar archive, a CSV, TSV or JSONL file, or TFRecords"


def read(source: str, root: str, settings: Data) -> Found:
    if source == root:
        raise InputError(f"The source and --root are both {root}. Give the root its own folder.")
    if storage.is_folder(source):
        return _from_files(source, storage.walk(source), root)
    if file := storage.stat(source):
        return _from_file(source, file, root, settings)
    if globs.is_pattern(source):
        return _from_files(*globs.match(source), root)
    raise InputError(f"The source {source} does not exist. Expected {_KINDS}.")


def places(source: str, settings: Data) -> list[str]:
    """The folders that reading a source needs, as far as can be told without reading it."""
    if storage.is_folder(source):
        return [source]
    if not storage.exists(source):
        return [globs.split(source)[0]] if globs.is_pattern(source) else []
    given = [label_file.image_folder(source, settings)] if settings.image_folder else []
    return [posixpath.dirname(source), *given]


def _from_files(base: str, listed: Iterable[storage.FileInfo], root: str) -> Found:
    own = storage.join(root, "").removeprefix(storage.join(base, ""))
    files = [file for file in listed if not file.name.startswith(own)]
    if record_files := tfrecords.among(base, files):
        return tfrecords.read(base, files, record_files, root)
    found = Found(base)
    for file in files:
        folders.screen(found.add(file), file.problem)
    return _labelled(found, root)


def _from_file(source: str, file: storage.FileInfo, root: str, settings: Data) -> Found:
    base, name = posixpath.dirname(source), file.name.lower()
    if name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise InputError(f"{source} is a workbook. Save its sheet as CSV.")
    if name.endswith((".csv", ".tsv", ".txt", ".tab", ".jsonl", ".json")):
        return label_file.read(source, settings)
    if tfrecords.among(base, [file]):
        return tfrecords.read(base, [file], [file], root)
    if not filenames.named_as_image(name) and (found := archives.read(source, file, root)):
        return _labelled(found, root, archives.wrappers(found))
    raise InputError(f"{source} cannot be used as a source. Expected {_KINDS}.")


def _labelled(found: Found, root: str, skip: int = 0) -> Found:
    if not roboflow.label(found, root):
        folders.label(found, skip)
    return found

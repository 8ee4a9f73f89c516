"""Finds the reader for a source."""

import dataclasses
import posixpath
from collections.abc import Callable, Iterable

from shardline import storage
from shardline.base.errors import InputError
from shardline.settings import Data
from shardline.sources import archives, containers, duplicates, folders, label_file, pixel_tables
from shardline.sources.found import (
    Files,
    Found,
    Source,
    notes_on_foreign_files,
    refuse_foreign_files,
    screened_files,
    without_excluded,
)
from shardline.storage import globs

READERS: tuple[Callable[[Source], Found | None], ...] = (
    pixel_tables.read,
    label_file.read,
    containers.read_parquet,
    containers.read_webdataset,
    containers.read_tfrecords,
    archives.read,
    folders.read,
)
"""Each returns None unless the source is of its kind. The first that does not, wins."""

_KINDS = "a folder, a glob, a zip or tar archive, a label file, Parquet or TFRecords"


def read(path: str, root: str, settings: Data, scratch: str = "") -> Found:
    """The examples of a source, not yet identified or placed in splits.

    Containers are unpacked into `scratch` if that is given, and otherwise into the root.
    """
    source = dataclasses.replace(_open(path, root, settings), root=scratch or root)
    for reader in READERS:
        if found := reader(source):
            found = found.having(found.examples, *notes_on_foreign_files(found))
            return duplicates.with_copies_grouped(without_excluded(found, settings))
    refuse_foreign_files(Found(source.base, screened_files(source.files, source.base)), root)
    raise InputError(f"{path} cannot be used as a source. Expected {_KINDS}.")


def without_labels(path: str, root: str, settings: Data) -> Found:
    """One file, or those of a folder or a pattern. No table or container among them is opened."""
    if not (storage.is_folder(path) or storage.exists(path) or globs.is_pattern(path)):
        raise InputError(f"There is nothing at {path}. Expected images, or a folder of them.")
    source = _open(path, root, settings)
    return without_excluded(Found(source.base, screened_files(source.files, source.base)), settings)


def state(path: str, root: str, settings: Data) -> str:
    """What `read` would give as `Found.state`. It only lists."""
    return _open(path, root, settings).files.state()


def places(source: str, settings: Data) -> list[str]:
    """The folders that reading a source needs, as far as can be told without reading it."""
    if storage.is_folder(source):
        return [source]
    if not storage.exists(source):
        return [globs.split(source)[0]] if globs.is_pattern(source) else []
    given = [label_file.image_folder(source, settings)] if settings.image_folder else []
    return [posixpath.dirname(source), *given]


def _open(path: str, root: str, settings: Data) -> Source:
    listed: Iterable[storage.FileInfo]
    if storage.is_folder(path):
        base, listed = path, storage.walk(path)
    elif file := storage.stat(path):
        return Source(path, posixpath.dirname(path), Files([file]), file, root, settings)
    elif globs.is_pattern(path):
        base, listed = globs.match(path)
    else:
        raise InputError(f"The source {path} does not exist. Expected {_KINDS}.")
    own = storage.join(root, "").removeprefix(storage.join(base, ""))
    files = Files(file for file in listed if not file.name.startswith(own))
    return Source(path, base, files, None, root, settings)

"""Opens a source and passes it to the reader that recognises it."""

import dataclasses
import posixpath
from collections.abc import Callable, Iterable
from typing import Any

from shardline import storage
from shardline.base.errors import InputError, NeedsChoice, set_flags
from shardline.records.datasets import Manifest, Reading
from shardline.settings import Data, Review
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
"""The readers, in the order in which they are tried.

Each returns None unless it recognises the source. The first result is used.
"""

_ANSWERS = ("pattern", "label_column", "split_column", "image_folder", "exclude")
"""The settings that answer a question about how to read a source."""
_KINDS = "a folder, a glob, a zip or tar archive, a label file, Parquet or TFRecords"


def read(
    path: str,
    root: str,
    settings: Data,
    scratch: str = "",
    normal: str = "",
    earlier: Manifest | None = None,
) -> Found:
    """Returns the examples of a source, before they are given ids or assigned to splits.

    Containers are unpacked into `scratch` if that is given, and otherwise into the root. `normal`
    is the class of a flat folder. `earlier` is the root's newest dataset of this source.
    """
    normal = "" if normal == Review.NO_CLASS else normal
    more: dict[str, Any] = {"root": scratch or root, "normal": normal, "earlier": earlier}
    try:
        found = _read(dataclasses.replace(_open(path, root, settings), **more))
    except NeedsChoice:
        answers = earlier.reading.answers if earlier and earlier.reading else {}
        if not (answers := {k: v for k, v in answers.items() if not getattr(settings, k)}):
            raise
        settings = settings.model_copy(update=answers)
        found = _read(dataclasses.replace(_open(path, root, settings), **more))
        chosen = set_flags({f"data.{key}": value for key, value in answers.items()})
        found = found.having(found.examples, f"The source is read as was chosen before:{chosen}")
    given = {key: getattr(settings, key) for key in _ANSWERS if getattr(settings, key)}
    titles = sorted(found.group_titles - {""}) or None
    how = (found.reading or Reading()).replace(answers=given, group_titles=titles)
    return dataclasses.replace(found, reading=how)


def _read(source: Source) -> Found:
    for reader in READERS:
        if found := reader(source):
            found = found.having(found.examples, *notes_on_foreign_files(found))
            return duplicates.with_copies_grouped(without_excluded(found, source.settings))
    refuse_foreign_files(Found(source.base, screened_files(source.files, source.base)), source.root)
    raise InputError(f"{source.path} cannot be used as a source. Expected {_KINDS}.")


def without_labels(path: str, root: str, settings: Data) -> Found:
    """Returns unlabelled rows for one file, or for the files of a folder or a glob.

    Label files and containers among them are not opened.
    """
    require_present(path)
    source = _open(path, root, settings)
    return without_excluded(Found(source.base, screened_files(source.files, source.base)), settings)


def require_present(path: str) -> None:
    """Raises InputError unless the path is a file, a folder or a glob."""
    if not (storage.is_folder(path) or storage.exists(path) or globs.is_pattern(path)):
        raise InputError(f"There is nothing at {path}. Expected images, or a folder of them.")


def state(path: str, root: str, settings: Data) -> str:
    """Returns the `Found.state` that `read` would give. It lists files but does not read them."""
    return _open(path, root, settings).files.state()


def required_folders(source: str, settings: Data) -> list[str]:
    """Returns the folders needed to read a source, as far as is known without reading it."""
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
    root_prefix = storage.join(root, "").removeprefix(storage.join(base, ""))
    files = Files(file for file in listed if not file.name.startswith(root_prefix))
    return Source(path, base, files, None, root, settings)

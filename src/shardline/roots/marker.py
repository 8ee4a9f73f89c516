"""Tells a root from any other folder, and keeps it apart from the user's images."""

import contextlib
import os
import posixpath

from shardline import storage
from shardline.errors import DamagedError, InputError
from shardline.records import logs, store
from shardline.records.base import Stored
from shardline.records.runs import RunRequest
from shardline.roots import layout
from shardline.sources import filenames, globs

FILE = storage.ROOT_MARKER


class Marker(Stored):
    """Says to people and to `prune` that a folder is a root."""

    about: str = "Shardline keeps datasets, models and history in this folder."


def mark(root: str) -> None:
    """Makes a folder a root, if it is not one yet."""
    if not storage.exists(storage.join(root, FILE)):
        with contextlib.suppress(FileExistsError):
            store.write(root, FILE, Marker(), new=True)


def require(root: str) -> None:
    """Refuses a folder that Shardline has never written to."""
    if not storage.exists(storage.join(root, FILE)) and not _has_our_records(root):
        raise InputError(
            f"{root} is not a Shardline root. Give --root the folder that `shardline run` or "
            "`shardline shard` wrote to."
        )


def _has_our_records(root: str) -> bool:
    """For a root that has no marker."""
    for id in storage.children(storage.join(root, "runs")):
        with contextlib.suppress(DamagedError, InputError):
            return bool(store.read(root, f"runs/{id}/run.json", RunRequest))
    with contextlib.suppress(DamagedError, InputError):
        return bool(logs.datasets(root).read(1))
    return False


def check_usable(root: str, source: str = "") -> None:
    """Refuses a root that could not work, before anything is written to it."""
    if filenames.printable(root) != root:
        raise InputError(
            f"The path of the root, {filenames.printable(root)}, is not UTF-8, which TensorFlow "
            "needs. Rename that folder, or give another --root."
        )
    if source and (overlap := _overlap(root, source)):
        raise InputError(f"{overlap}. Give --root a folder of its own.")


def _overlap(root: str, source: str) -> str | None:
    if not storage.is_folder(source):
        if storage.exists(source) or not globs.is_pattern(source):
            return None
        source = globs.split(source)[0]
    root, source = (p if storage.is_remote(p) else os.path.realpath(p) for p in (root, source))
    if root == source:
        return f"The source and --root are both {root}"
    if posixpath.dirname(source) == root and posixpath.basename(source) in layout.AREAS:
        return f"The source {source} is one of the folders that the root writes to"
    if not root.startswith(storage.join(source, "")):
        return None
    # A root beside the class folders, or beside the splits' class folders, hides nothing.
    parts = root.removeprefix(storage.join(source, "")).split("/")
    depth = 2 if len(parts) > 1 and filenames.split_within(parts[0]) else 1
    folder = storage.join(source, *parts[:depth])
    if not filenames.is_hidden(parts[0]) and any(map(_is_image, storage.walk(folder))):
        return f"The root {root} overlaps {folder}, which holds images of the source"
    return None


def _is_image(file: storage.FileInfo) -> bool:
    return bool(filenames.named_as_image(file.name)) and not filenames.is_hidden(file.name)

"""Class folders, with or without split folders above them."""

import sys
from collections.abc import Iterable

from shardline import storage
from shardline.data import filenames
from shardline.data.entry import Entry
from shardline.data.sources.found import Found
from shardline.errors import InputError, some

_LAYOUT = "Expected SOURCE/CLASS/IMAGE or SOURCE/train|validation|test/CLASS/IMAGE."


def read(base: str, files: Iterable[storage.FileInfo]) -> Found:
    found = Found(base)
    for file in files:
        entry = found.add(file)
        if filenames.is_hidden(file.name):
            entry.settle("ignored", "hidden or system file")
        elif filenames.named_as_image(file.name) is False:
            entry.settle("ignored", "not an image")
        elif file.problem:
            entry.settle("rejected", f"unreadable: {file.problem}")
    label(found)
    return found


def label(found: Found, skip: int = 0) -> None:
    """Takes labels and splits from the entries' folders, below the first `skip` of them."""
    entries = [entry for entry in found.entries if entry.outcome != "ignored"]
    tops = {parts[skip] for entry in entries if len(parts := entry.path.split("/")) > skip + 2}
    has_splits = any(map(filenames.split_named, tops))
    if has_splits:
        # `train/car/1.jpg` may also be the class "train", with a folder inside it.
        plain = {
            parts[skip] for entry in entries if len(parts := entry.path.split("/")) == skip + 2
        }
        classes = sorted(name for name in plain if not filenames.split_named(name))
        has_splits = not classes or len(set(map(filenames.split_named, tops)) - {""}) > 1
    elif tops:
        _refuse_splits_one_level_down(found.base, entries, skip)

    for entry in entries:
        folders = entry.path.split("/")[skip:-1]
        if has_splits and folders:
            entry.split = filenames.split_named(folders.pop(0))
            if not entry.split:
                entry.settle("ignored", "outside the split folders")
                continue
        if folders:
            entry.label = sys.intern(filenames.class_name(folders[0]))
        else:
            entry.split = ""
            entry.settle("ignored", "not inside a class folder")
    _account_for_strays(found, [entry for entry in entries if entry.outcome == "ignored"])


def _refuse_splits_one_level_down(base: str, entries: list[Entry], skip: int) -> None:
    for entry in entries:
        parts = entry.path.split("/")[skip:]
        if len(parts) > 3 and filenames.split_named(parts[1]) == "train":
            raise InputError(
                f"The source seems one level too high: it holds {'/'.join(parts[:3])}/.\n"
                f"{_LAYOUT} Try {storage.join(base, parts[0])}"
            )


def _account_for_strays(found: Found, strays: list[Entry]) -> None:
    images = [entry.path for entry in strays if filenames.named_as_image(entry.path)]
    if images and not any(entry.label for entry in found.entries):
        raise InputError(
            f"{found.base} has {len(images):,} images ({some(images, 2)}) but no class folders.\n"
            f"{_LAYOUT} If this is one class's folder, give the folder above it."
        )
    if images:
        found.notes.append(
            f"{len(images):,} images have no label and were ignored: {some(images, 3)}."
        )

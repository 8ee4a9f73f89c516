"""Class folders, with or without split folders above them."""

import collections
import sys

from shardline import storage
from shardline.data import filenames
from shardline.data.entry import Entry
from shardline.data.sources.found import Found
from shardline.errors import InputError, some

_LAYOUT = "Expected SOURCE/CLASS/IMAGE or SOURCE/train|validation|test/CLASS/IMAGE."


def screen(entry: Entry, problem: str) -> None:
    """Settles what can be settled without opening the file."""
    if filenames.is_hidden(entry.path):
        entry.settle("ignored", "hidden or system file")
    elif filenames.named_as_image(entry.path) is False:
        entry.settle("ignored", "not an image")
    elif problem:
        entry.settle("rejected", f"unreadable: {problem}")


def label(found: Found, skip: int = 0) -> None:
    """Takes labels and splits from the entries' folders, below the first `skip` of them."""
    entries = [entry for entry in found.entries if entry.outcome != "ignored"]
    layout = {tuple(entry.path.split("/")[skip:-1][:3]) for entry in entries} - {()}
    splits = _split_folders(layout)
    if not splits:
        _refuse_splits_one_level_down(found.base, layout)
    for entry in entries:
        folders = entry.path.split("/")[skip:-1]
        if splits and folders:
            top = folders.pop(0)
            if top not in splits:
                entry.settle("ignored", "outside the split folders")
                continue
            entry.split = splits[top]
            if folders[:1] == [top] and len(folders) > 1:  # Unzipping made train/train/.
                del folders[0]
        if folders:
            entry.label = sys.intern(filenames.class_name(folders[0]))
        elif not entry.outcome:  # One that is rejected may be a class folder that cannot be opened.
            entry.split = ""
            entry.settle("ignored", "not inside a class folder")
    _account_for_strays(found, [entry for entry in entries if entry.outcome == "ignored"])


def _split_folders(layout: set[tuple[str, ...]]) -> dict[str, str]:
    """The top folders that are splits. `train` may also be a class, next to `bus` and `car`."""
    inside = collections.defaultdict(set)
    for top, *rest in layout:
        inside[top].update(rest[1:] if rest[:1] == [top] and len(rest) > 1 else rest[:1])
    splits = {top: split for top in inside if (split := filenames.split_named(top))}
    has_plain_classes = any(len(path) == 1 and path[0] not in splits for path in layout)
    nested = [top for top in splits if inside[top]]
    if len(nested) > 1 or (
        splits and not has_plain_classes and (nested or len(splits) == len(inside))
    ):
        return splits
    # Names such as seg_train and seg_test count when they hold the same classes.
    splits = {top: split for top in inside if (split := filenames.split_within(top))}
    classes = [inside[top] for top in splits if inside[top]]
    return splits if len(classes) > 1 and len(set.intersection(*classes)) > 1 else {}


def _refuse_splits_one_level_down(base: str, layout: set[tuple[str, ...]]) -> None:
    """They would pass for folders inside a class, and the splits would be silently lost."""
    for path in sorted(layout):
        if len(path) > 1 and filenames.split_named(path[1]) == "train":
            siblings = {other[1] for other in layout if other[0] == path[0] and len(other) > 1}
            if len(path) > 2:
                raise InputError(
                    f"The source seems one level too high: it holds {'/'.join(path)}/.\n"
                    f"{_LAYOUT} Try {storage.join(base, path[0])}"
                )
            if len(siblings) > 1 and all(map(filenames.split_named, siblings)):
                raise InputError(
                    f"The source has its splits inside its classes, as in {'/'.join(path)}/.\n"
                    f"{_LAYOUT} Rearrange it, or list the images in a CSV with a split column."
                )


def _account_for_strays(found: Found, strays: list[Entry]) -> None:
    images = [entry.path for entry in strays if filenames.named_as_image(entry.path)]
    if images and not any(entry.label for entry in found.entries):
        tables = [
            e.path for e in found.entries if e.path.lower().endswith((".csv", ".tsv", ".jsonl"))
        ]
        raise InputError(
            f"{found.base} has {len(images):,} images ({some(images, 2)}) but no class folders.\n"
            + (
                f"If the labels are in {some(tables, 3)}, give that file as the source."
                if tables
                else f"{_LAYOUT} If this is one class's folder, give the folder above it."
            )
        )
    if images:
        found.notes.append(
            f"{len(images):,} images have no label and were ignored: {some(images, 3)}."
        )

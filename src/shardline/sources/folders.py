"""Class folders, with or without split folders above them."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from shardline import storage
from shardline.errors import InputError, first_few
from shardline.records.datasets import Split
from shardline.sources import filenames, roboflow
from shardline.sources.columnar import Coded, Mask
from shardline.sources.example import Example
from shardline.sources.examples import Examples
from shardline.sources.found import Found, Source

_LAYOUT = "Expected SOURCE/CLASS/IMAGE or SOURCE/train|validation|test/CLASS/IMAGE."


class _Meaning(NamedTuple):
    """Of a folder, for the files in it."""

    label: str = ""
    split: str = ""
    is_outside_splits: bool = False


def read(source: Source) -> Found | None:
    """Takes any folder or pattern."""
    if source.single_file:
        return None
    rows = (screened(Example.of_file(file, source.base), file.problem) for file in source.files)
    return labelled(Found(source.base, Examples.collect(rows)), source.root)


def screened(example: Example, problem: str) -> Example:
    """Settles what can be settled without opening the file."""
    if filenames.is_hidden(example.path):
        return example.settled("ignored", "hidden or system file")
    if filenames.named_as_image(example.path) is False:
        return example.settled("ignored", "not an image")
    return example.settled("rejected", f"unreadable: {problem}") if problem else example


def labelled(found: Found, root: str, skip: int = 0) -> Found:
    """Takes labels and splits from the files' folders, below the first `skip` of them."""
    if from_tables := roboflow.labelled(found, root):
        return from_tables
    examples = found.examples
    relevant = ~examples.where("outcome", "ignored")
    folders = examples.by_path(lambda path: tuple(path.split("/")[skip:-1][:3]))
    layout = folders.counts(relevant).keys() - {()}
    splits = _split_folders(layout)
    if not splits:
        _refuse_splits_one_level_down(found.base, layout)

    meanings = [*(_meaning(folder, splits) for folder in folders.values), _Meaning()]
    codes = np.where(relevant, folders.codes, np.int32(len(meanings) - 1))
    labels, given, outside = (Coded(codes, list(part)) for part in zip(*meanings, strict=True))
    is_outside = outside.where(True)
    # One that is already rejected may be a class folder that cannot be opened.
    is_classless = labels.where("") & ~is_outside & examples.where("outcome", "")
    examples = (
        examples.with_column("label", labels)
        .with_column("split", given)
        .settled(np.flatnonzero(is_outside), "ignored", "outside the split folders")
        .settled(np.flatnonzero(is_classless), "ignored", "not inside a class folder")
    )
    return _accounting_for_strays(
        dataclasses.replace(found, examples=examples), is_outside | is_classless
    )


def _meaning(folders: tuple[str, ...], splits: dict[str, Split]) -> _Meaning:
    split = ""
    if splits and folders:
        top, folders = folders[0], folders[1:]
        if top not in splits:
            return _Meaning(is_outside_splits=True)
        split = splits[top]
        if len(folders) > 1 and folders[0] == top:  # Unzipping made train/train/.
            folders = folders[1:]
    return _Meaning(filenames.class_name(folders[0]), split) if folders else _Meaning()


def _split_folders(layout: set[tuple[str, ...]]) -> dict[str, Split]:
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


def _accounting_for_strays(found: Found, strays: Mask) -> Found:
    examples = found.examples
    images = list(filter(filenames.named_as_image, examples.only().take(strays).values("path")))
    if not images:
        return found
    if examples.where("label", "").all():
        paths = examples.values("path")
        tables = [path for path in paths if path.lower().endswith((".csv", ".tsv", ".jsonl"))]
        raise InputError(
            f"{found.base} has {len(images):,} images ({first_few(images, 2)}) but no class "
            "folders.\n"
            + (
                f"If the labels are in {first_few(tables, 3)}, give that file as the source."
                if tables
                else f"{_LAYOUT} If this is one class's folder, give the folder above it."
            )
        )
    note = f"{len(images):,} images have no label and were ignored: {first_few(images, 3)}."
    return dataclasses.replace(found, notes=[*found.notes, note])

"""Labels the files of a folder or an archive: by a pattern, tables, folders or file names."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardline.base.errors import InputError, first_few
from shardline.records.datasets import Reading
from shardline.sources import (
    duplicates,
    folder_tables,
    levels,
    listed_tables,
    masks,
    own_tables,
    path_readings,
)
from shardline.sources.folder_tree import FolderTree
from shardline.sources.found import (
    COPIED,
    Found,
    Source,
    for_another_job,
    refuse_annotations,
    refuse_foreign_files,
    screened_files,
    without_excluded,
)
from shardline.table import filenames
from shardline.table.columnar import Mask


def read(source: Source) -> Found | None:
    """Reads any folder or glob. Returns None for a single file."""
    if source.single_file:
        return None
    found = Found(source.base, screened_files(source.files, source.base))
    return replace(label_rows(found, source), state=source.files.state())


def label_rows(found: Found, source: Source) -> Found:
    """Labels the rows from `data.pattern`, or else from label files, folders or file names."""
    settings, earlier = source.settings, source.earlier
    refuse_foreign_files(found, source.root)
    found = masks.set_aside(without_excluded(found, settings), source.root)
    tree = FolderTree(found.examples)
    copies, originals = duplicates.copied_trees(found, tree.possible_copies(), source.root)
    if settings.pattern:
        found = path_readings.apply(Reading(pattern=settings.pattern), found, tree).found
        copies = copies[~found.examples.where("label", "")[originals]]
    if len(copies):
        found = found.having(found.examples.with_outcome(copies, "ignored", COPIED))
        tree = FolderTree(found.examples)
    if settings.pattern:
        return _ignore_unlabelled(found, "does not match data.pattern")

    no_tables = settings.label_column == "none"
    listed = listed_tables.Listed(found) if no_tables else listed_tables.read(found, source)
    normal = filenames.class_name(source.normal)
    chooser = path_readings.Chooser(listed.found, tree, source.root, normal)
    reading, found, is_outside, question = chooser.choose(
        earlier.reading if earlier else None, earlier.classes if earlier else ()
    )
    classes = sorted(found.examples.coded("label").counts(tree.is_image).keys() - {""})
    guide: folder_tables.Guide = "file names" if reading.pattern else "folders"
    found, tables_gave_labels = folder_tables.merge_label_files(
        found, "" if question or len(classes) < 2 else guide, listed, settings
    )
    if tables_gave_labels:
        return found
    if normal and not classes:
        rows = np.flatnonzero(~found.examples.where("outcome", "ignored") & ~is_outside)
        examples = found.examples.with_text("label", rows, normal)
        found = found.having(examples, layout="one folder of good parts")
    elif not classes or reading.keeps_parts:
        refuse_annotations(found)
        if not classes and found.examples.where("reason", masks.REASON).any():
            raise InputError(for_another_job(found.base, "images and their masks"))
        if not classes and chooser.unread:
            raise InputError(levels.not_read(chooser.unread))
    if question:
        raise question
    found = replace(
        found.having(found.examples, *_notes(reading, classes, chooser)), reading=reading
    )
    reason = "no label in its name" if reading.pattern else "not inside a class folder"
    return _ignore_unlabelled(found, reason, is_outside)


def _notes(reading: Reading, classes: list[str], chooser: path_readings.Chooser) -> Iterator[str]:
    """Yields a note on each part of a reading that the user might not expect."""
    if reading.wrappers or reading.level:
        above = first_few(reading.wrappers) if not reading.level else "other folders"
        yield f"The classes are the folders inside {above}. data.pattern reads them otherwise."
    for name in filter(levels.says_unlabelled, classes):
        yield (
            f"{name!r} is read as a class. If it holds unlabelled images, set "
            f"data.ignore_labels={name}."
        )
    if chooser.unread:
        yield levels.not_read(chooser.unread)


def _ignore_unlabelled(found: Found, reason: str, is_outside: Mask | None = None) -> Found:
    """Marks the files that have no label as ignored, and counts them in a note.

    Raises InputError if there are images and none of them has a label.
    """
    examples = found.examples
    is_blank = examples.where("label", "")
    is_outside = np.zeros_like(is_blank) if is_outside is None else is_outside & is_blank
    # A rejected row stays rejected: it may be a class folder that cannot be opened.
    is_unlabelled = is_blank & ~is_outside & examples.where("outcome", "")
    examples = examples.with_outcome(
        np.flatnonzero(is_outside), "ignored", "outside the split folders"
    )
    examples = examples.with_outcome(np.flatnonzero(is_unlabelled), "ignored", reason)
    unlabelled = examples.only().take(is_outside | is_unlabelled).values("path")
    if not (images := list(filter(filenames.named_as_image, unlabelled))):
        return found.having(examples)
    if is_blank.all():
        is_ours = examples.where("reason", own_tables.REASON)
        ours = examples.only().take(is_ours).values("path")
        is_unread = examples.matching(filenames.TABLE_EXTENSION) & ~is_ours
        unread = examples.only().take(is_unread).values("path")
        message = (
            f"{found.base} has {len(images):,} images ({first_few(images, 2)}) but no class "
            f"folders.\n{levels.EXPECTED} If this is one class's folder, give the folder above it. "
            "If they are all good parts, set review.normal=good. If the labels are in the file "
            "names, set data.pattern. If there are no labels yet, "
            f"`shardline review {shlex.quote(found.base)} --classes A,B` starts a project."
        )
        if unread:
            message += (
                f" No labels for them were found in {first_few(unread, 3)}; a CSV file with the "
                "header `path,label` would do."
            )
        if ours:
            message += f" {own_tables.passed_over(ours)}"
        raise InputError("\n".join([message, *(n for n in found.notes if n not in message)]))
    note = f"{len(images):,} images have no label and were ignored: {first_few(images, 3)}."
    return found.having(examples, note)

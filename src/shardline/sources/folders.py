"""Labels the files of a folder or an archive: by a pattern, tables, folders or file names."""

import posixpath
import shlex
from dataclasses import replace

import numpy as np

from shardline.base.errors import InputError, first_few
from shardline.sources import folder_tables, levels, listed_tables, masks, own_tables
from shardline.sources.found import (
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


def label_rows(found: Found, source: Source, skip: int = 0) -> Found:
    """Labels the rows from `data.pattern`, or else from label files, folders or file names.

    The first `skip` levels of folders enclose every image, so they are not read as classes or
    splits.
    """
    settings = source.settings
    refuse_foreign_files(found, source.root)
    found = masks.set_aside(without_excluded(found, settings), source.root)
    if settings.pattern:
        found = found.having(levels.read(found, source.root, skip).found.examples)
        found = levels.labelled_by_pattern(found, settings.pattern, "labels found by data.pattern")
        return _ignore_unlabelled(found, "does not match data.pattern")

    no_tables = settings.label_column == "none"
    listed = listed_tables.Listed(found) if no_tables else listed_tables.read(found, source)
    if not skip and (listed.tables or listed.problems or no_tables):  # E.g. `images/`.
        skip = levels.enclosing_levels(listed.found.examples)
    by_folders = levels.read(listed.found, source.root, skip)
    are_all_generic = not by_folders.makes_sense and all(
        map(levels.is_generic_folder, by_folders.classes)
    )
    by_names = levels.from_file_names(by_folders.found) if are_all_generic else None
    normal = filenames.class_name(source.normal) if are_all_generic else ""
    if normal and by_names and normal not in by_names.examples.coded("label").values:
        by_names = None
    guide: folder_tables.Guide = "file names" if by_names else ""
    if by_folders.makes_sense:
        guide = "folders"
    found, tables_gave_labels = folder_tables.merge_label_files(
        by_names or by_folders.found, guide, listed, settings
    )
    if tables_gave_labels:
        return found
    if by_names:
        return _ignore_unlabelled(found, "no label in its name")
    if normal and not by_folders.refusal:
        rows = np.flatnonzero(~found.examples.where("outcome", "ignored") & ~by_folders.is_outside)
        examples = found.examples.with_text("label", rows, normal)
        found = found.having(examples, layout="one folder of good parts")
    elif are_all_generic:
        refuse_annotations(found)
        found = _check_generic_folders(found, by_folders.classes)
    if by_folders.refusal:
        raise by_folders.refusal
    return _ignore_unlabelled(found, "not inside a class folder", by_folders.is_outside)


def _check_generic_folders(found: Found, classes: list[str]) -> Found:
    """Adds a warning, or raises InputError, when the folder names are generic, like `images`."""
    if len(classes) < 2 and found.examples.where("reason", masks.REASON).any():
        is_flat = not found.examples.matching(r"/.*/")[found.examples.where("outcome", "")].any()
        if is_flat or not found.examples.where("split", "").all():
            raise InputError(for_another_job(found.base, "images and their masks"))
    folders = found.examples.by_path(posixpath.dirname).counts(found.examples.where("outcome", ""))
    if len(classes) == len(folders) == 1 and found.notes:
        problem = f"{found.base} has no class folders, and no label file that can be used."
        raise InputError("\n".join([problem, *found.notes, levels.EXPECTED]))
    note = (
        f"The classes are {first_few(classes, 3)}, which sound like parts of a download. If the "
        "labels are in a file, give that as the source; if they are in the paths, set data.pattern."
    )
    return found.having(found.examples, note) if len(classes) > 1 else found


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

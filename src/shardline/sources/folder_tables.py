"""Decides whether labels come from the label files in a folder or from paths, and merges them."""

import collections
import re
from dataclasses import replace
from typing import Literal

import numpy as np

from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.records.datasets import SPLITS, Split
from shardline.settings import Data
from shardline.sources import formats, levels, locating, roles
from shardline.sources.found import Found, refuse_annotations
from shardline.sources.listed_tables import Listed, Table
from shardline.sources.roles import LabelRow, NoLabels, NotClassificationData, UnnamedLabels
from shardline.table import filenames
from shardline.table.examples import Example, Examples, decode_labels, encode_labels
from shardline.tasks import inspection

Spelling = dict[str, str]
"""Maps each label in the tables to the class name that the paths give the same images."""
Guide = Literal["folders", "file names", ""]
"""The part of the paths that gives plausible labels, or "" if none does."""

_PREDICTIONS_FILE = re.compile(r"prediction[^/]*$", re.IGNORECASE)
"""Matches files named like a model's predictions, which give labels only if nothing else does."""
_ID_LIKE_FOLDER = re.compile(r"\d|^[a-f]{1,2}$")
"""Matches id-like folders, such as `site1` or a hash prefix, which a table may override.

The user is not asked first.
"""
_COVERS, _AGREES = 0.9, 0.8
_BY_FOLDERS = {"data.label_column": "none"}
_OR_THE_FOLDERS = "If the folders are right, set data.label_column=none."


def merge_label_files(
    found: Found, guide: Guide, listed: Listed, settings: Data
) -> tuple[Found, bool]:
    """Merges the label files into `found`, whose labels so far come from the paths.

    Returns the result, and whether the tables' labels replaced those of the paths. Raises
    NeedsChoice if the two disagree and the settings do not say which to use.
    """
    path_labels = found.examples.values("label") if listed.tables else []
    classes = set(path_labels) - {""}
    tables = [
        _label_from_folder_column(t, classes) if guide == "folders" else t for t in listed.tables
    ]
    others = [table for table in tables if not _PREDICTIONS_FILE.search(table.path)]
    if guide or any(table.labels for table in others):
        tables = others
    tables.sort(key=lambda table: (-len(table.labels), table.path.count("/")))
    labelling = [table for table in tables if table.labels]
    notes = _check_unused_files(tables, listed, guide, path_labels, settings)
    found = found.having(found.examples, *notes)
    overruled = replace(found, notes=[*listed.found.notes, *notes])  # Drops notes on the paths.
    _refuse_conflicting_tables(labelling, found, settings)
    tables = [table for table in tables if table.labels or _gives_splits_or_groups(table)]
    if not labelling:
        return _merge_tables(found, tables, {}) if tables else found, False
    if not guide:
        return _merge_tables(overruled, tables, None), True

    spelling, differing, share = _compare_with_paths(labelling, found.examples, path_labels)
    are_numbers = all(label.isdigit() for table in labelling for label in table.labels.values())
    if spelling is not None and not differing and (guide == "folders" or are_numbers):
        return _merge_tables(found, tables, spelling), False
    if guide == "file names":
        return _merge_tables(overruled, tables, None), True
    if not settings.label_column and _only_name_the_defects(labelling, path_labels):
        note = (
            f"Labels come from the folders. {_names(labelling)} also names kinds of defect; to "
            "learn those, set data.label_column=any."
        )
        return found.having(found.examples, note), False
    only_numbered = (
        spelling is None and share >= _COVERS and all(map(_ID_LIKE_FOLDER.search, classes))
    )
    if not (settings.label_column or only_numbered):
        raise _disagreement_error(labelling, differing or list(labelling[0].labels), found)
    note = f"Labels come from {_names(labelling)}, and not the folders. {_OR_THE_FOLDERS}"
    joined = _merge_tables(overruled if spelling is None else found, tables, spelling)
    layout = f"the labels in {_names(labelling)}"
    return joined.having(joined.examples, note, layout=layout), spelling is None


def _only_name_the_defects(tables: list[Table], path_labels: list[str]) -> bool:
    """Returns whether the tables add nothing to two folders but a kind for each defect.

    That is VisA's layout. Both must agree on which images are good parts.
    """
    labels = {at: label for table in tables for at, label in table.labels.items()}
    folders = set(path_labels) - {""}
    ours, theirs = (inspection.plainly_normal(names) for names in (folders, {*labels.values()}))
    return (
        bool(ours and theirs and len(folders) == 2)
        and not any(map(_gives_splits_or_groups, tables))
        and all((path_labels[at] == ours) == (label == theirs) for at, label in labels.items())
    )


def _compare_with_paths(
    tables: list[Table], examples: Examples, path_labels: list[str]
) -> tuple[Spelling | None, list[int], float]:
    """Compares the tables' labels with those from the paths.

    Returns the mapping between the two, the rows on which they disagree, and the share of the
    non-test images that the tables list.
    """
    table_labels = {at: label for table in tables for at, label in table.labels.items()}
    wanted = examples.where("outcome", "") & ~examples.where("split", "test")
    wanted &= examples.matching(filenames.IMAGE_EXTENSION)
    named = list({at for table in tables for at in table.rows})
    share = float(wanted[named].sum() / max(1, wanted.sum()))
    pairs = collections.Counter((label, path_labels[at]) for at, label in table_labels.items())
    spelling = _infer_spelling(pairs, set(path_labels) - {""}, share)
    spelt = {at: (spelling or {}).get(label, label) for at, label in table_labels.items()}
    return (
        spelling,
        [at for at, label in spelt.items() if path_labels[at] not in ("", label)],
        share,
    )


def _names(tables: list[Table]) -> str:
    return first_few(sorted(table.path for table in tables), 3)


def _column(table: Table, title: str) -> dict[int, str]:
    place = table.content.user_titles.index(title)
    return {at: row.user_values[place] for at, row in table.rows.items()}


def _label_from_folder_column(table: Table, classes: set[str]) -> Table:
    """Uses a column of folder names as the labels of a table that has none, whatever its title.

    A cell may have box coordinates after the name.
    """
    for place, title in enumerate(table.content.user_titles if table.content.lacks else ()):

        def labels(cell: str) -> list[str] | None:
            first = cell if cell in classes else cell.partition(" ")[0]
            return [first] if first in classes and not first.isdigit() else None

        cells = _column(table, title).values()
        if sum(bool(labels(cell)) for cell in cells) >= _COVERS * len(cells):
            located = [
                (row._replace(labels=labels(row.user_values[place]), user_values=()), found)
                for row, found in table.located
            ]
            return Table(table.path, table.content._replace(lacks=None, user_titles=()), located)
    return table


def _gives_splits_or_groups(table: Table) -> bool:
    return bool(_split_of(table.path)) or any(r.split or r.group for r in table.rows.values())


def _check_unused_files(
    tables: list[Table], listed: Listed, guide: Guide, path_labels: list[str], settings: Data
) -> list[str]:
    """Returns notes on the files that give no labels. Raises if one may hold labels after all."""
    has_labels = any(table.labels for table in tables)
    notes = []
    for path, error in listed.problems.items():
        if not (guide or has_labels):
            raise error
        if isinstance(error, NotClassificationData):
            notes.append(f"The boxes or outlines in {path} are not used.")
        elif isinstance(error, NeedsChoice):
            raise error
        elif not _PREDICTIONS_FILE.search(path):
            raise NeedsChoice(
                f"{path} may hold labels, but cannot be used. {error}\nOr, to go on without it:",
                {"data.exclude": [*settings.exclude, path]},
            )
    unlabelled = [table for table in tables if not table.labels]
    for table in unlabelled:
        lacks = table.content.lacks
        is_needed = settings.label_column not in ("", formats.ANY_COLUMN) or (
            guide != "folders" and isinstance(lacks, UnnamedLabels)
        )
        if lacks and not has_labels and (is_needed or (not guide and type(lacks) is not NoLabels)):
            raise lacks
        if guide == "folders" and not has_labels:
            _refuse_other_classes(table, path_labels)
        if not _gives_splits_or_groups(table) and len(table.rows) <= len(table.content.rows):
            notes.append(f"{table.path} names images, but gives no labels, splits or groups.")
    return notes


def _refuse_other_classes(table: Table, path_labels: list[str]) -> None:
    """Raises NeedsChoice if a column looks like classes, but does not follow the folders.

    Such a column may hold the labels, even though it has none of the usual titles.
    """
    for title in (
        table.content.user_titles if isinstance(table.content.lacks, UnnamedLabels) else ()
    ):
        cells = _column(table, title)
        pairs = {(cell, path_labels[at]) for at, cell in cells.items()}
        follows_folders = len(pairs) == len({folder for _, folder in pairs})
        if roles.could_be_classes(title, list(cells.values())) and not follows_folders:
            raise NeedsChoice(
                f"{table.path} names the images, and its column {title!r} sorts them otherwise "
                f"than their folders do.\nGo by the folders, or by that column:",
                _BY_FOLDERS,
                [{"data.label_column": title}],
            )


def _refuse_conflicting_tables(tables: list[Table], found: Found, settings: Data) -> None:
    """Raises NeedsChoice if a table mostly covers an earlier one's images, with other labels."""
    conflicting, table_labels = [], dict[int, str]()
    for table in tables:
        shared = table.labels.keys() & table_labels.keys()
        differs = any(_as_set(table.labels[at]) != _as_set(table_labels[at]) for at in shared)
        if differs and 2 * len(shared) > len(table.labels):
            conflicting.append(table.path)
        else:
            table_labels |= table.labels
    if conflicting:
        refuse_annotations(found)
        kept = [table.path for table in tables if table.path not in conflicting]
        raise NeedsChoice(
            f"{first_few(kept, 3)} and {first_few(conflicting, 3)} give the same images different "
            "labels. Leave out one or the other:",
            {"data.exclude": [*settings.exclude, *kept]},
            [{"data.exclude": [*settings.exclude, *conflicting]}],
        )


def _as_set(label: str) -> set[str]:
    return set(decode_labels(label) or ())


def _infer_spelling(
    pairs: collections.Counter[tuple[str, str]], classes: set[str], share: float
) -> Spelling | None:
    """Infers which folder each table label stands for, from the counts of (label, folder) pairs.

    Returns None if the tables use an entirely different set of classes.
    """
    filed = collections.Counter({pair: count for pair, count in pairs.items() if pair[1]})
    usual = dict(pair for pair, _ in reversed(filed.most_common()))
    agreeing = sum(filed[pair] for pair in usual.items())
    is_one_to_one = len(set(usual.values())) == len(usual) and agreeing >= _AGREES * filed.total()
    # New labels in a table that covers few images are corrections, not other names for the classes.
    is_telling = 2 * share >= 1 or all(
        label.isdigit() or filenames.normalised_name(label) == filenames.normalised_name(name)
        for label, name in usual.items()
    )
    spelling = (usual if is_one_to_one and is_telling else {}) | {name: name for name in classes}
    known = sum(count for (label, _), count in pairs.items() if label in spelling)
    return spelling if 2 * known > pairs.total() or 2 * share < 1 else None


def _disagreement_error(tables: list[Table], rows: list[int], found: Found) -> InputError:
    (file,) = found.examples.take(np.array(rows[:1]))
    table = next(table for table in tables if rows[0] in table.labels)
    labels = first_few(table.rows[rows[0]].labels or ()) or "no label"
    titles = {table.content.label_title for table in tables}
    return NeedsChoice(
        f"{_names(tables)} and the folders disagree about {len(rows):,} of the images: row "
        f"{table.rows[rows[0]].number} of {table.path} gives {labels} to {file.path}.\n"
        "Go by the folders, or by the label files:",
        _BY_FOLDERS,
        [{"data.label_column": (len(titles) == 1 and titles.pop()) or formats.ANY_COLUMN}],
    )


def _merge_tables(found: Found, tables: list[Table], spelling: Spelling | None) -> Found:
    """Applies the tables' rows to the files.

    With a `spelling`, an image that no table labels keeps the label from its path. Without one, it
    is ignored.
    """
    labelling = [table for table in tables if table.labels]
    titles = list(dict.fromkeys(title for t in labelling for title in t.content.user_titles))
    files = [file._replace(user_values=("",) * len(titles)) for file in found.examples]
    rows, absent = list(files), 0
    labelled_by: dict[int, Table] = {}
    splits: dict[int, Split] = {}
    for table in tables:
        split_of_table = _split_of(table.path)
        for row, candidates in table.located:
            if len(candidates) != 1:
                if spelling is None and table.labels:
                    paths = [files[at].path for at in candidates]
                    rows.append(locating.not_found(_align_user_values(titles, row, table), paths))
                else:
                    absent += 1
                continue
            (at,) = candidates
            if split := row.split or split_of_table:  # If two differ, the held-out split wins.
                splits[at] = max(split, splits.get(at, split), key=SPLITS.index)
            row = _align_user_values(titles, row, table)._replace(split=splits.get(at, ""))
            earlier = labelled_by.get(at)
            is_repeat = (
                earlier and earlier is not table and _adds_no_label(row, earlier.labels.get(at))
            )
            if is_repeat or not table.labels:
                rows[at] = _merge_metadata(rows[at], row)
            elif earlier:
                rows.append(_apply_row(row, files[at], spelling))
            else:
                rows[at], labelled_by[at] = _apply_row(row, files[at], spelling), table
    found = replace(found, group_titles=frozenset(table.content.group_title for table in tables))
    names = _names(tables)
    notes = list(dict.fromkeys(note for table in tables for note in table.content.notes))
    if absent:
        notes.append(f"{absent:,} rows of {names} name no single file.")
    examples = Examples.collect(rows, titles)
    # An image that no split list holds out goes into the training split.
    if splits and not all(table.labels for table in tables):
        examples = examples.with_text("split", np.flatnonzero(examples.where("split", "")), "train")
    if spelling is not None:
        return found.having(examples, *notes, layout=f"{found.layout}, with {names}")
    is_unlisted = ~examples.where("outcome", "ignored") & (np.arange(len(rows)) < len(files))
    is_unlisted[list(labelled_by)] = False
    unlisted, sources = np.flatnonzero(is_unlisted), _names(labelling)
    examples = examples.with_text("label", unlisted, "")
    examples = examples.with_outcome(unlisted, "ignored", f"not in {sources}")
    if count := int((is_unlisted & examples.matching(filenames.IMAGE_EXTENSION)).sum()):
        notes.append(
            f"{count:,} images are not in {sources}, so they have no label and were ignored."
        )
    placing = [table for table in tables if not table.labels]
    layout = f"the labels in {sources}" + (f", with {_names(placing)}" if placing else "")
    return found.having(examples, *notes, layout=layout)


def _align_user_values(titles: list[str], row: LabelRow, table: Table) -> LabelRow:
    """Returns the row with its `user_values` rearranged to match `titles`."""
    theirs = dict(zip(table.content.user_titles, row.user_values, strict=True))
    return row._replace(user_values=tuple(theirs.get(title, "") for title in titles))


def _adds_no_label(row: LabelRow, label: str | None) -> bool:
    return row.labels is None or _as_set(encode_labels(row.labels)) == _as_set(label or "")


def _merge_metadata(example: Example, row: LabelRow) -> Example:
    """Returns the example with the split, group and user values that another table's row adds."""
    pairs = zip(example.user_values, row.user_values, strict=True)
    return example._replace(
        split=row.split or example.split,
        group=example.group or row.group,
        user_values=tuple(ours or theirs for ours, theirs in pairs),
    )


def _split_of(table: str) -> Split | Literal[""]:
    """Returns the split that a table's path names, or "".

    `train.csv` and `valid/_classes.csv` name a split; `freight train/labels.csv` does not.
    """
    *folders, name = table.split("/")
    return filenames.split_of_path("/".join([*filter(levels.only_holds, folders), name]))


def _apply_row(row: LabelRow, file: Example, spelling: Spelling | None) -> Example:
    example = row.applied_to(file)
    if spelling is None:
        return example
    return example._replace(label=spelling.get(example.label, example.label) or file.label)

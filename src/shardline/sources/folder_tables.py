"""Whether the label files among the images or their paths give the labels, and the two joined."""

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
from shardline.sources.roles import ForAnotherJob, LabelRow, NoLabels, UnnamedLabels
from shardline.table import filenames
from shardline.table.examples import Example, Examples, written_label, written_names

Spelling = dict[str, str]
"""For each label of the tables, the class that the paths call the same images by."""
Guide = Literal["folders", "file names", ""]
"""What in the paths gives labels that make sense."""

_LAST_RESORT = re.compile(r"prediction[^/]*$", re.IGNORECASE)
"""Named as some other model's answers, so it gives the labels only where nothing else does."""
_AN_ID = re.compile(r"\d|^[a-f]{1,2}$")
"""Folders such as `site1`, or the first letters of a hash, yield to a table without asking."""
_COVERS, _AGREES = 0.9, 0.8
_OR_THE_FOLDERS = "If the folders are right, set data.label_column=none."


def labelled(found: Found, guide: Guide, listed: Listed, settings: Data) -> tuple[Found, bool]:
    """`found` is labelled by its paths. Also says whether the tables have replaced that."""
    of_path = found.examples.values("label") if listed.tables else []
    classes = set(of_path) - {""}
    tables = [_in_the_folders_words(t, classes) if guide == "folders" else t for t in listed.tables]
    others = [table for table in tables if not _LAST_RESORT.search(table.path)]
    if guide or any(table.labels for table in others):
        tables = others
    tables.sort(key=lambda table: (-len(table.labels), table.path.count("/")))
    labelling = [table for table in tables if table.labels]
    notes = _unused(tables, listed, guide, of_path, settings)
    found = found.having(found.examples, *notes)
    overruled = replace(found, notes=[*listed.found.notes, *notes])  # Without those on the paths.
    _refuse_rivals(labelling, found, settings)
    tables = [table for table in tables if table.labels or _places_images(table)]
    if not labelling:
        return _joined(found, tables, {}) if tables else found, False
    if not guide:
        return _joined(overruled, tables, None), True

    spelling, differing, share = _compared(labelling, found.examples, of_path)
    are_numbers = all(label.isdigit() for table in labelling for label in table.labels.values())
    if spelling is not None and not differing and (guide == "folders" or are_numbers):
        return _joined(found, tables, spelling), False
    if guide == "file names":
        return _joined(overruled, tables, None), True
    only_numbered = spelling is None and share >= _COVERS and all(map(_AN_ID.search, classes))
    if not (settings.label_column or only_numbered):
        raise _disagreement(labelling, differing or list(labelling[0].labels), found)
    note = f"Labels come from {_names(labelling)}, and not the folders. {_OR_THE_FOLDERS}"
    joined = _joined(overruled if spelling is None else found, tables, spelling)
    layout = f"the labels in {_names(labelling)}"
    return joined.having(joined.examples, note, layout=layout), spelling is None


def _compared(
    tables: list[Table], examples: Examples, of_path: list[str]
) -> tuple[Spelling | None, list[int], float]:
    """Their spelling, the rows that they label otherwise, and their share of the images."""
    said = {at: label for table in tables for at, label in table.labels.items()}
    wanted = examples.where("outcome", "") & ~examples.where("split", "test")
    wanted &= examples.matching(filenames.IMAGE_ENDING)
    named = list({at for table in tables for at in table.rows})
    share = float(wanted[named].sum() / max(1, wanted.sum()))
    pairs = collections.Counter((label, of_path[at]) for at, label in said.items())
    spelling = _spelling(pairs, set(of_path) - {""}, share)
    spelt = {at: (spelling or {}).get(label, label) for at, label in said.items()}
    return spelling, [at for at, label in spelt.items() if of_path[at] not in ("", label)], share


def _names(tables: list[Table]) -> str:
    return first_few(sorted(table.path for table in tables), 3)


def _column(table: Table, title: str) -> dict[int, str]:
    place = table.content.user_titles.index(title)
    return {at: row.user_values[place] for at, row in table.rows.items()}


def _in_the_folders_words(table: Table, classes: set[str]) -> Table:
    """Whatever its title, a column of the folders' names holds labels, even with boxes after it."""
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


def _places_images(table: Table) -> bool:
    return bool(_split_of(table.path)) or any(r.split or r.group for r in table.rows.values())


def _unused(
    tables: list[Table], listed: Listed, guide: Guide, of_path: list[str], settings: Data
) -> list[str]:
    """Notes on the files that give no labels. Refuses one that may hold some after all."""
    has_labels = any(table.labels for table in tables)
    notes = []
    for path, error in listed.problems.items():
        if not (guide or has_labels):
            raise error
        if isinstance(error, ForAnotherJob):
            notes.append(f"The boxes or outlines in {path} are not used.")
        elif isinstance(error, NeedsChoice):
            raise error
        elif not _LAST_RESORT.search(path):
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
            _refuse_other_classes(table, of_path)
        if not _places_images(table) and len(table.rows) <= len(table.content.rows):
            notes.append(f"{table.path} names images, but gives no labels, splits or groups.")
    return notes


def _refuse_other_classes(table: Table, of_path: list[str]) -> None:
    """A column with no usual title may still be the labels, if it cuts across the folders."""
    for title in (
        table.content.user_titles if isinstance(table.content.lacks, UnnamedLabels) else ()
    ):
        cells = _column(table, title)
        pairs = {(cell, of_path[at]) for at, cell in cells.items()}
        follows_folders = len(pairs) == len({folder for _, folder in pairs})
        if roles.could_be_classes(title, list(cells.values())) and not follows_folders:
            raise NeedsChoice(
                f"{table.path} names the images, and its column {title!r} sorts them otherwise "
                f"than their folders do.\n{_OR_THE_FOLDERS} If that column has the labels:",
                {"data.label_column": title},
            )


def _refuse_rivals(tables: list[Table], found: Found, settings: Data) -> None:
    """Those that are mostly about the same images as an earlier one, and give other labels."""
    rivals, said = [], dict[int, str]()
    for table in tables:
        shared = table.labels.keys() & said.keys()
        differs = any(_as_set(table.labels[at]) != _as_set(said[at]) for at in shared)
        if differs and 2 * len(shared) > len(table.labels):
            rivals.append(table.path)
        else:
            said |= table.labels
    if rivals:
        refuse_annotations(found)
        kept = _names([table for table in tables if table.path not in rivals])
        raise NeedsChoice(
            f"{kept} and {first_few(rivals, 3)} give the same images different labels. To use the "
            "first:",
            {"data.exclude": [*settings.exclude, *rivals]},
        )


def _as_set(label: str) -> set[str]:
    return set(written_names(label) or ())


def _spelling(
    pairs: collections.Counter[tuple[str, str]], classes: set[str], share: float
) -> Spelling | None:
    """From the counts of (label, folder). None if the tables have other classes altogether."""
    filed = collections.Counter({pair: count for pair, count in pairs.items() if pair[1]})
    usual = dict(pair for pair, _ in reversed(filed.most_common()))
    agreeing = sum(filed[pair] for pair in usual.items())
    is_one_to_one = len(set(usual.values())) == len(usual) and agreeing >= _AGREES * filed.total()
    # A few rows with new words are corrections, and say nothing of how the classes are called.
    is_telling = 2 * share >= 1 or all(
        label.isdigit() or filenames.loose(label) == filenames.loose(name)
        for label, name in usual.items()
    )
    spelling = (usual if is_one_to_one and is_telling else {}) | {name: name for name in classes}
    known = sum(count for (label, _), count in pairs.items() if label in spelling)
    return spelling if 2 * known > pairs.total() or 2 * share < 1 else None


def _disagreement(tables: list[Table], rows: list[int], found: Found) -> InputError:
    (file,) = found.examples.take(np.array(rows[:1]))
    table = next(table for table in tables if rows[0] in table.labels)
    labels = first_few(table.rows[rows[0]].labels or ()) or "no label"
    titles = {table.content.label_title for table in tables}
    return NeedsChoice(
        f"{_names(tables)} and the folders disagree about {len(rows):,} of the images: row "
        f"{table.rows[rows[0]].number} of {table.path} gives {labels} to {file.path}.\n"
        f"{_OR_THE_FOLDERS} To go by the label files:",
        {"data.label_column": (len(titles) == 1 and titles.pop()) or formats.ANY_COLUMN},
    )


def _joined(found: Found, tables: list[Table], spelling: Spelling | None) -> Found:
    """With a `spelling`, an image that no table labels keeps the label of its path."""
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
                    rows.append(locating.not_found(_under(titles, row, table), paths))
                else:
                    absent += 1
                continue
            (at,) = candidates
            if split := row.split or split_of_table:  # Given in two, it is held out.
                splits[at] = max(split, splits.get(at, split), key=SPLITS.index)
            row = _under(titles, row, table)._replace(split=splits.get(at, ""))
            earlier = labelled_by.get(at)
            is_repeat = (
                earlier and earlier is not table and _says_no_more(row, earlier.labels.get(at))
            )
            if is_repeat or not table.labels:
                rows[at] = _placed(rows[at], row)
            elif earlier:
                rows.append(_applied(row, files[at], spelling))
            else:
                rows[at], labelled_by[at] = _applied(row, files[at], spelling), table
    names = _names(tables)
    notes = list(dict.fromkeys(note for table in tables for note in table.content.notes))
    if absent:
        notes.append(f"{absent:,} rows of {names} name no single file.")
    examples = Examples.collect(rows, titles)
    if splits and not all(
        table.labels for table in tables
    ):  # What no list holds out is trained on.
        examples = examples.with_text("split", np.flatnonzero(examples.where("split", "")), "train")
    if spelling is not None:
        return found.having(examples, *notes, layout=f"{found.layout}, with {names}")
    is_unlisted = ~examples.where("outcome", "ignored") & (np.arange(len(rows)) < len(files))
    is_unlisted[list(labelled_by)] = False
    unlisted, sources = np.flatnonzero(is_unlisted), _names(labelling)
    examples = examples.with_text("label", unlisted, "")
    examples = examples.settled(unlisted, "ignored", f"not in {sources}")
    if count := int((is_unlisted & examples.matching(filenames.IMAGE_ENDING)).sum()):
        notes.append(
            f"{count:,} images are not in {sources}, so they have no label and were ignored."
        )
    placing = [table for table in tables if not table.labels]
    layout = f"the labels in {sources}" + (f", with {_names(placing)}" if placing else "")
    return found.having(examples, *notes, layout=layout)


def _under(titles: list[str], row: LabelRow, table: Table) -> LabelRow:
    theirs = dict(zip(table.content.user_titles, row.user_values, strict=True))
    return row._replace(user_values=tuple(theirs.get(title, "") for title in titles))


def _says_no_more(row: LabelRow, label: str | None) -> bool:
    return row.labels is None or _as_set(written_label(row.labels)) == _as_set(label or "")


def _placed(example: Example, row: LabelRow) -> Example:
    """With what a further table knows besides the label."""
    pairs = zip(example.user_values, row.user_values, strict=True)
    return example._replace(
        split=row.split or example.split,
        group=example.group or row.group,
        user_values=tuple(ours or theirs for ours, theirs in pairs),
    )


def _split_of(table: str) -> Split | Literal[""]:
    """`train.csv` and `valid/_classes.csv` are of a split; `freight train/labels.csv` is not."""
    *folders, name = table.split("/")
    return filenames.split_of_path("/".join([*filter(levels.only_holds, folders), name]))


def _applied(row: LabelRow, file: Example, spelling: Spelling | None) -> Example:
    example = row.applied_to(file)
    if spelling is None:
        return example
    return example._replace(label=spelling.get(example.label, example.label) or file.label)

"""Label tables that lie among the images, and whether they or the folders give the labels."""

import collections
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from shardline.base import limits
from shardline.base.errors import InputError, NeedsChoice, first_few
from shardline.records.datasets import Split
from shardline.settings import Data
from shardline.sources import formats, label_file, levels, roles
from shardline.sources.found import EXCLUDED, Found, Source
from shardline.sources.levels import Reading
from shardline.sources.roles import (
    ForAnotherJob,
    LabelRow,
    LabelTable,
    NoLabels,
    OwnTable,
    UnnamedLabels,
)
from shardline.table import filenames
from shardline.table.examples import Example, Examples, written_label, written_names

_NO_LABELS = re.compile(r"submission|readme|licen[cs]e|credit|^~\$")
_LAST_RESORT = re.compile(r"prediction[^/]*$", re.IGNORECASE)
"""Named as some other model's answers, so it gives the labels only where nothing else does."""
_MOST_OF_A_KIND = 100
"""More files with one extension, and other names, are each about one image."""
_COVERS = 0.9


class _Table(NamedTuple):
    path: str
    content: LabelTable
    candidates: list[label_file.Candidates]
    labels: dict[int, str]
    """By row of the listing, for the files that it found and labels."""


def labelled(by_folders: Reading, source: Source) -> tuple[Found, bool]:
    """Also says whether the tables have settled every image, or the folders' reading goes on."""
    found = by_folders.found
    if source.settings.label_column == "none":
        return found, False
    tables, problems, ours = _read_all(found, source)
    found = _passing_over(found, [*ours, *_own_parquet_files(found, source)])
    others = [table for table in tables if not _LAST_RESORT.search(table.path)]
    if tables and (others or by_folders.makes_sense or levels.from_file_names(found)):
        tables = others
    problems = [(path, error) for path, error in problems if not _LAST_RESORT.search(path)]
    tables, rivals = _without_repeats(tables)
    if not by_folders.makes_sense:
        _refuse_if_unclear(tables, rivals, problems)
        if tables:
            return _joined(found, tables, None), True
    notes = [
        f"{p} is not used: {str(e).splitlines()[0]}"
        for p, e in problems
        if not isinstance(e, NoLabels)
    ]
    found = found.having(found.examples, *notes)
    if not tables:
        return found, False

    said = {at: label for table in tables for at, label in table.labels.items()}
    of_folder = found.examples.values("label")
    pairs = collections.Counter(
        (label, of_folder[at]) for at, label in said.items() if of_folder[at]
    )
    classes, names = set(by_folders.classes), _names(tables)
    is_nested = len({label for label, _ in pairs}) == len(pairs)
    if is_nested and len({folder for _, folder in pairs}) == len(pairs) and not rivals:
        # The same classes, perhaps by number. The tables may add images, groups or splits.
        spelling = dict(pairs.keys()) | {name: name for name in classes}
        if 2 * sum(label in spelling for label in said.values()) > len(said):
            return _joined(found, tables, spelling), False
    wanted = found.examples.where("outcome", "") & ~found.examples.where("split", "test")
    wanted &= found.examples.matching(filenames.IMAGE_ENDING)
    covers = wanted[list(said)].sum() >= _COVERS * wanted.sum()
    if covers and not (is_nested or rivals) and all(t.content.names_its_labels for t in tables):
        other = sum(count for (label, folder), count in pairs.items() if label != folder)
        note = (
            f"Labels come from {names}, where {other:,} images have another label than their "
            "folder. data.label_column=none reads the folders instead."
        )
        is_correction = 2 * other < pairs.total()
        joined = _joined(found, tables, {name: name for name in classes} if is_correction else None)
        return joined.having(
            joined.examples, note, layout=f"the labels in {names}"
        ), not is_correction
    note = (
        f"Labels come from the folders. {names} has other labels for {len(said):,} images; to use "
        "those, give that file as the source."
    )
    return found.having(found.examples, note), False


def _names(tables: list[_Table]) -> str:
    return first_few((table.path for table in tables), 3)


def _files(found: Found) -> Iterator[Example]:
    examples = found.examples
    named = examples.matching(filenames.TABLE_ENDING) & ~examples.where("reason", EXCLUDED)
    kinds = collections.defaultdict(list)
    for file in examples.take(named):
        name = posixpath.basename(file.path).lower()
        if not filenames.is_hidden(file.path) and not _NO_LABELS.search(name):
            kinds[posixpath.splitext(name)[1], bool(_LAST_RESORT.search(name))].append(file)
    for files in kinds.values():
        is_per_image = len({posixpath.basename(file.path) for file in files}) > _MOST_OF_A_KIND
        for file in files:
            stem = posixpath.splitext(posixpath.basename(file.path))[0]
            is_of_split = filenames.split_within(stem) and not re.search(r"\d", stem)
            if 0 < file.size <= limits.FILE_BYTES and (is_of_split or not is_per_image):
                yield file


def _own_parquet_files(found: Found, source: Source) -> list[str]:
    examples = found.examples
    files = examples.take(examples.matching(r"\.(parquet|pq)$"))
    return [
        file.path
        for file in itertools.islice(files, _MOST_OF_A_KIND)
        if not file.outcome and roles.is_own_parquet(file.file(found.base, source.root), file.size)
    ]


def _passing_over(found: Found, ours: list[str]) -> Found:
    """Sets aside the tables that Shardline wrote."""
    if not ours:
        return found
    rows = np.flatnonzero(found.examples.by_path(set(ours).__contains__).where(True))
    examples = found.examples.settled(rows, "ignored", roles.OWN_TABLE)
    return found.having(examples, roles.on_own_tables(ours))


def _parsed(data: bytes, path: str, settings: Data) -> LabelTable:
    """Raises OwnTable whatever `data.label_column` says, which is meant for the user's table."""
    if settings.label_column:
        try:
            formats.parse(data, path, Data())
        except InputError as error:
            if isinstance(error, OwnTable):
                raise
    return formats.parse(data, path, settings)


def _read_all(
    found: Found, source: Source
) -> tuple[list[_Table], list[tuple[str, InputError]], list[str]]:
    """The tables that label some of the images, why others could not be read, and our own."""
    tables, problems, ours, locator = [], [], [], None
    for file in _files(found):
        try:
            content = _parsed(file.read(found.base, source.root), file.path, source.settings)
        except OwnTable:
            ours.append(file.path)
            continue
        except InputError as error:
            # Text and JSON are often something else altogether.
            if isinstance(error, NoLabels) or not file.path.lower().endswith((".txt", ".json")):
                problems.append((file.path, error))
            continue
        except (FileNotFoundError, PermissionError) as error:
            problems.append((file.path, InputError(f"{file.path}: {error.strerror}.")))
            continue
        locator = locator or label_file.Locator(found.examples)
        candidates = locator.find(file.path, content.rows)
        pairs = zip(content.rows, candidates, strict=True)
        labels = {
            c[0]: written_label(r.labels) for r, c in pairs if len(c) == 1 and r.labels is not None
        }
        distinct = len(set(labels.values()))
        are_captions = not content.names_its_labels and distinct > max(10, len(labels) / 2)
        are_fillers = (
            distinct == 1 and len(labels) > 9 and filenames.split_of_path(file.path) == "test"
        )
        if labels and not are_captions and not are_fillers:
            tables.append(_Table(file.path, content, candidates, labels))
    return tables, problems, ours


def _without_repeats(tables: list[_Table]) -> tuple[list[_Table], list[_Table]]:
    """Tables that add images to those before; and those that give the same images other labels."""
    chosen, rivals, said = [], [], dict[int, str]()

    def rank(table: _Table) -> tuple[bool, int]:
        return not filenames.split_within(posixpath.basename(table.path)), -len(table.labels)

    for table in sorted(tables, key=rank):
        shared = table.labels.keys() & said.keys()
        if 2 * len(shared) <= len(table.labels):
            chosen.append(table)
            said |= table.labels
        elif any(_as_set(table.labels[at]) != _as_set(said[at]) for at in shared):
            rivals.append(table)
    return sorted(chosen, key=lambda table: table.path), rivals


def _as_set(label: str) -> set[str]:
    return set(written_names(label) or ())


def _refuse_if_unclear(
    tables: list[_Table], rivals: list[_Table], problems: list[tuple[str, InputError]]
) -> None:
    """For folders that are no classes, where only a table can give the labels."""
    if rivals:
        problem = f"{_names(tables)} and {_names(rivals)} give the same images different labels."
        raise NeedsChoice(
            f"{problem} To use the first:", {"data.exclude": [table.path for table in rivals]}
        )
    for _, error in problems:
        is_needed = not tables and isinstance(error, UnnamedLabels | ForAnotherJob)
        if is_needed or not isinstance(error, NoLabels):
            raise error


def _joined(found: Found, tables: list[_Table], spelling: dict[str, str] | None) -> Found:
    """With the `spelling` of the tables' labels as folders, an image in no table keeps its own."""
    titles = list(dict.fromkeys(title for table in tables for title in table.content.user_titles))
    files = [file._replace(user_values=("",) * len(titles)) for file in found.examples]
    rows, listed, absent = list(files), set[int](), 0
    for table in tables:
        split = _split_of(table.path)
        for row, candidates in zip(table.content.rows, table.candidates, strict=True):
            theirs = dict(zip(table.content.user_titles, row.user_values, strict=True))
            row = row._replace(user_values=tuple(theirs.get(title, "") for title in titles))
            if len(candidates) == 1:
                at = candidates[0]
                example = _applied(row, files[at], split, spelling)
                if at in listed:
                    rows.append(example)
                else:
                    rows[at] = example
                    listed.add(at)
            elif spelling is None:
                rows.append(label_file.not_found(row, [files[at].path for at in candidates]))
            else:
                absent += 1
    names = _names(tables)
    notes = list(dict.fromkeys(note for table in tables for note in table.content.notes))
    examples = Examples.collect(rows, titles)
    if spelling is not None:
        if absent:
            notes.append(f"{absent:,} rows of {names} name no single file.")
        return found.having(examples, *notes, layout=f"{found.layout}, with {names}")
    is_unlisted = ~examples.where("outcome", "ignored") & (np.arange(len(rows)) < len(files))
    is_unlisted[list(listed)] = False
    unlisted = np.flatnonzero(is_unlisted)
    examples = examples.with_text("label", unlisted, "").settled(
        unlisted, "ignored", f"not in {names}"
    )
    if count := int((is_unlisted & examples.matching(filenames.IMAGE_ENDING)).sum()):
        notes.append(
            f"{count:,} images are not in {names}, so they have no label and were ignored."
        )
    return found.having(examples, *notes, layout=f"the labels in {names}")


def _split_of(table: str) -> Split | Literal[""]:
    """`train.csv` and `valid/_classes.csv` are of a split; `freight train/labels.csv` is not."""
    *folders, name = table.split("/")
    return filenames.split_of_path("/".join([*filter(levels.only_holds, folders), name]))


def _applied(
    row: LabelRow, file: Example, split: Split | Literal[""], spelling: dict[str, str] | None
) -> Example:
    example = row._replace(split=row.split or split).applied_to(file)
    if spelling is None:
        return example
    return example._replace(label=spelling.get(example.label, example.label) or file.label)

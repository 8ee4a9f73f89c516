"""Finds the header in rows of cells, even below a title. Without one, infers the columns."""

import collections
import io
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from shardline import storage
from shardline.settings import Data
from shardline.sources import columns, roles
from shardline.sources.roles import Cells, LabelTable, NoLabels, NotClassificationData
from shardline.table import filenames

Grid = Callable[[], Iterator[Cells]]
"""One way to split a file into cells, such as by commas. Each call yields the non-empty rows."""
Columns = dict[str, list[str]]

_HEADER_WITHIN = 30
_UP_TO_A_PATH = re.compile(rf".*?{filenames.IMAGE_EXTENSION[:-1]}(?=\s|$)", re.IGNORECASE)
_IS_SPACED = re.compile(
    rf"[^,;|\t]+(?:$|{filenames.IMAGE_EXTENSION[:-1]}(?: +[^\s,;|]|\t\d+,))", re.IGNORECASE
)
_NUMBER = re.compile(r"-?\d+(\.\d*)?")


def read(grids: Sequence[Grid], name: str, settings: Data) -> LabelTable:
    """Parses a table using the first candidate header that gives labels, or else without a header.

    Candidates from all `grids` are tried from the top row down, and within a row by most cells.
    """
    starts = [list(itertools.islice(grid(), _HEADER_WITHIN)) for grid in grids]
    candidates = sorted(
        (number, -len(cells), way, at)
        for way, start in enumerate(starts)
        for at, (number, cells) in enumerate(start)
        if len(cells) > 1
    )
    unlabelled: LabelTable | None = None
    failures: dict[int, tuple[int, NoLabels]] = {}
    for _, _, way, at in candidates:
        cells, below = starts[way][at][1], starts[way][at + 1 :]
        if _has_path(cells):
            if way not in failures:
                return _without_header(list(grids[way]()), name, settings)
            continue
        # The file may be long, so read all of it only if this row is a likely header.
        is_likely = roles.by_title(cells, settings) or (
            way not in failures and any(_has_path(row) for _, row in below[:1])
        )
        rows = itertools.islice(grids[way](), at + 1, None) if is_likely else ()
        try:
            table = columns.below_header(cells, rows, name, settings)
            if not table.lacks:
                return table
            failure, unlabelled = table.lacks, unlabelled or table
        except NoLabels as error:
            failure = error
        if (filled := sum(map(bool, cells))) > 1:
            failures.setdefault(way, (filled, failure))
    if unlabelled:
        return unlabelled
    way = max(failures, key=lambda way: failures[way][0], default=0)
    is_list = not failures or is_key(starts[way][0][1][0])
    if is_list and 2 * sum(is_key(cells[0]) for _, cells in starts[way]) > len(starts[way]):
        return _without_header(list(grids[way]()), name, settings)
    if failures:
        raise failures[way][1]
    raise NoLabels(f"{name} has no path column and no label column; found no columns.")


def _is_path(cell: str) -> bool:
    return storage.is_remote(cell) or bool(filenames.named_as_image(cell))


def _has_path(cells: list[str]) -> bool:
    return any(map(_is_path, cells))


def is_key(cell: str) -> bool:
    """Returns whether a cell could identify an image or a folder, and so is not a column title."""
    return _is_path(cell) or bool(re.search(r"[\d/\\]", cell))


def space_separated_rows(content: str) -> list[Cells]:
    """Returns the rows of a space-separated list, or no rows for any other text."""
    numbered = enumerate(map(filenames.trim, io.StringIO(content, newline=None)), 1)
    lines = ((number, line) for number, line in numbered if line and not line.startswith("#"))
    start = list(itertools.islice(lines, _HEADER_WITHIN))
    if 4 * sum(bool(_IS_SPACED.match(line)) for _, line in start) <= 3 * len(start):
        return []
    start += lines
    cut = {number: match for number, line in start if (match := _UP_TO_A_PATH.match(line))}
    if not cut:
        rows = [(number, line.split()) for number, line in start]
        has_words = any(not _NUMBER.fullmatch(cell) for _, cells in rows[1:] for cell in cells[1:])
        labels_have_spaces = has_words and len({len(cells) for _, cells in rows[1:]}) > 1
        return [(n, line.split(None, 1)) for n, line in start] if labels_have_spaces else rows
    if len(cut) < len(start) - max(3, len(start) / 10):  # Prose, YAML or the like.
        return []
    tails = {number: match.string[match.end() :].strip() for number, match in cut.items()}
    before = _columns_before_the_path([match[0] for match in cut.values()], any(tails.values()))
    # Words are separate columns only if every row has equally many. Otherwise labels have spaces.
    are_columns = len({len(tail.split()) for tail in tails.values()}) == 1
    rows = []
    for number, line in itertools.dropwhile(lambda line: line[0] not in cut, start):
        tail = tails.get(number, "")
        after = re.findall(r"[^\s,]+", tail)
        if not all(map(_NUMBER.fullmatch, after)):
            after = tail.split() if are_columns else [tail]
        head = cut[number][0].split(None, before) if number in cut else line.split()
        rows.append((number, [*head, *after]))
    above = [(number, line.split()) for number, line in start if number < rows[0][0]]
    for number, titles in above[-1:]:
        missing = len(rows[0][1]) - len(titles)
        if missing == 0 or (missing == 1 and len(titles) > 1):  # The paths may have no title.
            rows.insert(0, (number, ["path", *titles] if missing else titles))
    return rows


def _columns_before_the_path(heads: list[str], has_tails: bool) -> int:
    """Returns how many space-separated columns come before the path.

    A path may contain spaces too. So leading words count as part of the path, unless they are
    numbers, or nothing follows the path and they must be the labels.
    """
    count = 0
    for words in zip(*(head.split()[:-1] for head in heads), strict=False):
        are_words = not has_tails and not any("/" in word or "\\" in word for word in words)
        if not (are_words or all(map(_NUMBER.fullmatch, words))):
            break
        count += 1
    return count


def _without_header(rows: list[Cells], name: str, settings: Data) -> LabelTable:
    """Parses rows with no header: a path, perhaps a running number and a split, and labels."""
    places = [next((at for at, c in enumerate(cells) if _is_path(c)), None) for _, cells in rows]
    usual = next((at for at in places if at is not None), 0)
    title_rows = places.index(usual) if usual in places else 0
    paths, befores, afters = [], [], []
    for (_, cells), place in list(zip(rows, places, strict=True))[title_rows:]:
        at = min(usual, len(cells) - 1) if place is None else place
        paths.append(cells[at])
        befores.append(list(filter(None, cells[:at])))
        afters.append(list(filter(None, cells[at + 1 :])))

    found: Columns = {"path": paths}
    firsts = [cells[0] for cells in befores if cells]
    if len(set(filter(str.isdigit, firsts))) == len(paths):
        found["id"] = [cells.pop(0) for cells in befores]
    elif firsts and (any if any(afters) else all)(map(_is_split, firsts)):
        found["split"] = [cells.pop(0) if cells else "" for cells in befores]
    if "split" not in found and all(cells and _is_split(cells[-1]) for cells in afters):
        found["split"] = [cells.pop() for cells in afters]
    values = [before + after for before, after in zip(befores, afters, strict=True)]
    rest = _infer_columns(values, name, has_repeats=len(set(paths)) < len(paths))
    found |= rest or {}
    if settings.label_column not in ("", "label") and "label" in found:
        found = {"column 2" if title == "label" else title: cells for title, cells in found.items()}
    has_titles = any(title.startswith("column") or title == "label" for title in found)

    asked = Data(
        label_column=settings.label_column if has_titles else "",
        multi_label=True if "0" in found else settings.multi_label,
        split_column="none" if settings.split_column == "none" else "",
    )
    numbers = (number for number, _ in rows[title_rows:])
    cells_by_row = zip(numbers, map(list, zip(*found.values(), strict=True)), strict=True)
    table = columns.below_header(list(found), cells_by_row, name, asked)._replace(label_title="")
    if rest is None:
        return table._replace(lacks=NotClassificationData(name, "boxes or points"))
    problem = f"{name} names images, but no labels. If other files hold those, give their folder."
    return table._replace(lacks=NoLabels(problem)) if table.lacks and not has_titles else table


def _is_split(cell: str) -> bool:
    return bool(filenames.split_named(cell)) or cell.lower() == "unassigned"


def _infer_columns(values: list[list[str]], name: str, has_repeats: bool) -> Columns | None:
    """Returns the cells next to the paths as titled columns, or None if they are coordinates."""
    if not any(values):
        return {}
    values = [[re.sub(r"^(-?\d+)\.0{3,}$", r"\1", cell) for cell in row] for row in values]
    widths, words = {len(row) for row in values}, filenames.words(posixpath.basename(name))
    first, *others = map(list, itertools.zip_longest(*values, fillvalue=""))
    if not others:
        return _split_codes(first, words) or {"label": first}
    if all(cell in ("0", "1", "-1") for column in (first, *others) for cell in column):
        return {str(at): column for at, column in enumerate([first, *others])}
    numbers = [cell for column in others for cell in column if cell]
    vocabularies = [set(column) for column in (first, *others)]
    are_apart = sum(map(len, vocabularies)) == len(set().union(*vocabularies))
    if len(widths) == 1 and are_apart and not all(map(_NUMBER.fullmatch, numbers)):
        # Such as a cell type and a grade: two facts, and not two labels.
        return {f"column {at}": column for at, column in enumerate([first, *others], 2)}
    has_fractions = any("." in cell for cell in numbers)
    if not all(map(_NUMBER.fullmatch, numbers)) or (len(widths) > 1 and not has_fractions):
        return {"label": [columns.as_cell(row) if row else "" for row in values]}
    is_named = re.search(r"box|landmark|point", " ".join(words))
    if all(map(_NUMBER.fullmatch, first)) and (is_named or has_fractions or has_repeats):
        return None
    return {"label": first} | {f"column {at}": column for at, column in enumerate(others, 3)}


def _split_codes(cells: list[str], words: list[str]) -> Columns:
    """Returns a split column for codes 0 to 2, if the `words` of the file's name suggest splits."""
    counts = collections.Counter(cells)
    if not {"split", "splits", "partition"}.intersection(words) or counts.keys() - set("012"):
        return {}
    if "partition" not in words and filenames.split_within(" ".join(words)):
        return {}  # `train_split.txt` lists one split, with its labels.
    if len(counts) != 2:
        return {"split": cells}
    return {"is_test" if 2 * counts["0"] > 3 * counts["1"] else "is_train": cells}

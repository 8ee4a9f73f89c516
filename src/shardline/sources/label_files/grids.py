"""Finds where the labels start in rows of cells, which may have a title, a header or neither."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from shardline import storage
from shardline.settings import Data
from shardline.sources import filenames
from shardline.sources.label_files import columns, roles
from shardline.sources.label_files.rows import Cells, LabelRow, LabelTable, NoLabels, parse_split

Grid = Callable[[], Iterator[Cells]]
"""One way to cut a file into cells. Each call gives the rows that are not empty."""

_HEADER_WITHIN = 30
_BOX_CELLS = 4


def read(grids: Sequence[Grid], name: str, settings: Data) -> LabelTable:
    """The first header that we know wins: from the top, and then by its number of cells."""
    starts = [list(itertools.islice(grid(), _HEADER_WITHIN)) for grid in grids]
    candidates = sorted(
        (number, -len(cells), way, at)
        for way, start in enumerate(starts)
        for at, (number, cells) in enumerate(start)
        if len(cells) > 1
    )
    failures: dict[int, tuple[int, NoLabels]] = {}
    for _, _, way, at in candidates:
        cells, below = starts[way][at][1], starts[way][at + 1 :]
        if any(map(_is_path, cells[:2])):
            if way not in failures:
                return without_header(list(grids[way]()), name)
            continue
        # A long file is gone through only below a row that may be its header.
        is_likely = "path" in roles.by_title(cells, settings) or (
            way not in failures and any(any(map(_is_path, row)) for _, row in below[:1])
        )
        rows = itertools.islice(grids[way](), at + 1, None) if is_likely else ()
        try:
            return columns.read(cells, rows, name, settings)
        except NoLabels as error:
            if (filled := sum(map(bool, cells))) > 1:
                failures.setdefault(way, (filled, error))
    if failures:
        raise max(failures.values(), key=lambda failure: failure[0])[1]
    raise NoLabels(f"{name} has no path column and no label column; found no columns.")


def _is_path(cell: str) -> bool:
    return storage.is_remote(cell) or bool(filenames.named_as_image(cell))


def without_header(rows: list[Cells], name: str) -> LabelTable:
    """Vertex AI's import format, `[ML_USE,]PATH[,LABEL...]`, which also covers `path,label`."""
    parsed = []
    for number, cells in itertools.dropwhile(lambda row: not any(map(_is_path, row[1])), rows):
        split, path, *labels = ["", *cells] if _is_path(cells[0]) or len(cells) == 1 else cells
        given = parse_split(split, name, number)
        parsed.append(LabelRow(number, path, list(filter(None, labels)) or None, given))
    tails = [row.labels or [] for row in parsed]
    width, titles = len(tails[0]) if tails else 0, []
    if width > 1 and all(len(tail) == width for tail in tails):
        if all(set(tail) <= {"0", "1"} for tail in tails):  # One-hot; classes go by their place.
            marked = ([str(at) for at, cell in enumerate(tail) if cell == "1"] for tail in tails)
            parsed = [row._replace(labels=m) for row, m in zip(parsed, marked, strict=True)]
        elif width > _BOX_CELLS and all(all(map(_is_number, tail[1:])) for tail in tails):
            titles = [f"column {number}" for number in range(3, width + 2)]  # Such as a box.
            pairs = zip(parsed, tails, strict=True)
            parsed = [row._replace(labels=t[:1], user_values=tuple(t[1:])) for row, t in pairs]
    return LabelTable(parsed, titles, names_its_labels=False)


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdigit()

"""Turns nested JSON records into flat rows, with dotted column titles such as `tags.name`."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardline.base import machine
from shardline.sources import roles
from shardline.sources.found import Found
from shardline.table.examples import Example

_SAMPLED = 5
_LARGEST_BYTES = 1 << 20
_SHAPES = {"bbox", "box", "boxes", "boundingbox", "points", "polygon", "segmentation", "xmin"}


def flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record with no object in it. A list of objects becomes a list for each key.

    An object that describes a box or an outline stays whole, since its label is not the image's.
    """
    return dict(_columns(record, ""))


def flatten_all(records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Flattens some records. A null or an empty list in the place of others' objects is dropped."""
    rows = list(map(flatten, records))
    titles = {title for row in rows for title in row}
    starts = {title[:at] for title in titles for at, mark in enumerate(title) if mark == "."}
    if not (parents := titles & starts):
        return rows
    return [{t: cell for t, cell in row.items() if cell or t not in parents} for row in rows]


def _columns(record: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        objects = value if isinstance(value, list) else [value]
        are_objects = objects and all(isinstance(one, dict) for one in objects)
        if not are_objects or any(_SHAPES.intersection(map(roles.plain, one)) for one in objects):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict):
            yield from _columns(value, f"{prefix}{key}.")
        else:
            lists: dict[str, list[Any]] = {}
            for title, cell in (
                pair for one in objects for pair in _columns(one, f"{prefix}{key}.")
            ):
                lists.setdefault(title, []).extend(cell if isinstance(cell, list) else [cell])
            yield from lists.items()


def from_sidecars(found: Found, files: Sequence[Example], root: str) -> list[dict[str, Any]]:
    """Returns a row for each JSON file that is named after an image, if a sample has labels."""

    def row(file: Example) -> dict[str, Any]:
        try:
            record = json.loads(file.read(found.base, root)) if file.size < _LARGEST_BYTES else {}
        except (ValueError, RecursionError, FileNotFoundError, PermissionError):
            record = {}
        record = record if isinstance(record, dict) else {}
        if isinstance(flags := record.pop("flags", None), dict) and any(flags.values()):
            record.setdefault("labels", [name for name in flags if flags[name]])  # LabelMe's.
        cells = flatten(record).items()
        kept = {title: cell for title, cell in cells if cell and roles.is_label_title(title)}
        return {"path": posixpath.splitext(file.path)[0]} | kept

    sample = files[:: max(1, len(files) // _SAMPLED)][:_SAMPLED]
    if all(len(row(file)) == 1 for file in sample):
        return []
    return list(machine.in_threads(row, files, 8))

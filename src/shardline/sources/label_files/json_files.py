"""Label files in JSON or JSON Lines: plain objects, and those of Vertex AI and Label Studio."""

import contextlib
import io
import json
from collections.abc import Callable
from typing import Any

from shardline.errors import InputError
from shardline.settings import Data
from shardline.sources import filenames
from shardline.sources.label_files import cell_lists, columns, grids
from shardline.sources.label_files.rows import (
    ForAnotherJob,
    LabelRow,
    LabelTable,
    NoLabels,
    parse_split,
)

Items = list[tuple[int, Any]]
"""Each with its line, or with its place in a list."""


def read(content: str, name: str, settings: Data) -> LabelTable:
    """The rows of the file `name`."""
    items = _items(content, name)
    first = items[0][1] if items else {}
    if all(isinstance(item, list) and item for _, item in items):
        return grids.read(
            [[(n, list(map(cell_lists.as_cell, i))) for n, i in items].__iter__], name, settings
        )
    if odd := [number for number, item in items if not isinstance(item, dict)]:
        raise NoLabels(f"{name}, row {odd[0]}: expected an object with a path and a label.")
    if "imageGcsUri" in first:
        return _each(_vertex_row, items, name, "a Vertex AI import object")
    if isinstance(first.get("data"), dict) and "annotations" in first:
        return _each(_label_studio_row, items, name, "a Label Studio task")
    return columns.from_records(items, name, settings)


def _items(content: str, name: str) -> Items:
    with contextlib.suppress(ValueError, RecursionError):
        return list(enumerate(_listed(json.loads(content), name), 1))
    items: Items = []
    for number, line in enumerate(io.StringIO(content, newline=None), 1):
        try:
            if line.strip():
                items.append((number, json.loads(line if items or _is_whole(line) else content)))
        except (ValueError, RecursionError) as error:
            at = number if items else getattr(error, "lineno", 1)
            cause = getattr(error, "msg", "nested too deeply")
            raise InputError(f"{name}, row {at}: not valid JSON: {cause}.") from None
    return items


def _is_whole(line: str) -> bool:
    return line.strip()[0] + line.strip()[-1] in ("{}", "[]")


def _listed(document: Any, name: str) -> list[Any]:
    """The rows of a document that is a list, wraps one, or maps files to labels or the reverse."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"images", "annotations", "categories"} <= document.keys():
        return _coco_rows(document, name)
    if document and all(map(filenames.named_as_image, document)):
        return [
            {"path": path, **(said if isinstance(said, dict) else {"label": said})}
            for path, said in document.items()
        ]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if len(lists) == len(document) and all(
        isinstance(path, str) and filenames.named_as_image(path)
        for paths in lists.values()
        for path in paths
    ):
        role = "split" if all(map(filenames.split_named, lists)) else "label"
        return [{"path": path, role: key} for key, paths in lists.items() for path in paths]
    tables = {key: rows for key, rows in lists.items() if isinstance(rows[0], dict | list)}
    if len(tables) > 1 and all(
        filenames.split_named(k) and isinstance(tables[k][0], dict) for k in tables
    ):
        return [{"split": split, **row} for split, rows in tables.items() for row in rows]
    is_one_row = any(isinstance(v, str) and filenames.named_as_image(v) for v in document.values())
    return next(iter(tables.values())) if len(tables) == 1 and not is_one_row else [document]


def _coco_rows(document: dict[str, Any], name: str) -> list[Any]:
    """Without boxes and outlines, as iNaturalist uses it, COCO's format holds plain labels."""
    try:
        if any(mark.get("bbox") or mark.get("segmentation") for mark in document["annotations"]):
            raise ForAnotherJob(name, "COCO's boxes or outlines")
        names = {category["id"]: category["name"] for category in document["categories"]}
        labels: dict[object, list[str]] = {}
        for mark in document["annotations"]:
            labels.setdefault(mark["image_id"], []).append(names[mark["category_id"]])
        return [{"path": i["file_name"], "label": labels.get(i["id"])} for i in document["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is not whole as a COCO file: {error!r}.") from None


def _each(
    read_row: Callable[[Any, int, str], LabelRow], items: Items, name: str, expected: str
) -> LabelTable:
    rows = []
    for number, item in items:
        try:
            rows.append(read_row(item, number, name))
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{name}, row {number}: expected {expected}; {cause}.") from None
    return LabelTable(rows)


def _vertex_row(item: Any, number: int, name: str) -> LabelRow:
    if item.get("boundingBoxAnnotations"):
        raise ForAnotherJob(name, "Vertex AI's bounding boxes")
    single = [item["classificationAnnotation"]] if item.get("classificationAnnotation") else []
    annotations = single + (item.get("classificationAnnotations") or [])
    labels = [str(annotation["displayName"] or "").strip() for annotation in annotations]
    use = (item.get("dataItemResourceLabels") or {}).get("aiplatform.googleapis.com/ml_use")
    split = parse_split(str(use or ""), name, number)
    return LabelRow(number, item["imageGcsUri"].strip(), list(filter(None, labels)) or None, split)


def _label_studio_row(task: Any, number: int, name: str) -> LabelRow:
    """Of several annotations, the last that was not cancelled counts."""
    texts = (value for value in task["data"].values() if isinstance(value, str))
    path = next(filter(filenames.named_as_image, texts), None) or task["data"]["image"]
    done = [answer for answer in task["annotations"] if not answer.get("was_cancelled")]
    results = done[-1]["result"] if done else []
    labels = [str(choice) for result in results for choice in result["value"].get("choices", ())]
    if not labels and (shapes := [r["type"] for r in results if r["type"].endswith("labels")]):
        raise ForAnotherJob(name, f"Label Studio's {shapes[0]}")
    return LabelRow(number, path, labels or None, skipped="" if labels else "not yet labelled")

"""Parses JSON and XML label files: plain records, and the exports of labelling tools."""

import contextlib
import io
import json
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

from shardline.base.errors import InputError
from shardline.settings import Data
from shardline.sources import columns, grids
from shardline.sources.roles import (
    LabelRow,
    LabelTable,
    NoLabels,
    NotClassificationData,
    parse_split,
)
from shardline.table import filenames

Items = list[tuple[int, Any]]
"""Parsed JSON values, each with its line number or its position in a list, counted from 1."""

_ONLY_SHAPES = "it has only boxes or outlines"
_COCO_STANDARD_FIELDS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url"}
_MIN_WHOLE_IMAGE_SHARE = 0.05
"""A COCO file is for detection if less than this share of its annotations has no box or outline."""


def read_json(content: str, name: str, settings: Data) -> LabelTable:
    """Parses a JSON or JSON Lines label file, detecting which tool wrote it."""
    items = _parse_items(content, name)
    first = items[0][1] if items else {}
    if all(isinstance(item, list) and item for _, item in items):
        return grids.read(
            [[(n, list(map(columns.as_cell, i))) for n, i in items].__iter__], name, settings
        )
    if odd := [number for number, item in items if not isinstance(item, dict)]:
        raise NoLabels(f"{name}, row {odd[0]}: expected an object with a path and a label.")
    if "imageGcsUri" in first:
        return _parse_export(_vertex_row, items, name, "Vertex AI")
    if isinstance(first.get("data"), dict) and "annotations" in first:
        return _parse_export(_label_studio_row, items, name, "Label Studio")
    if "source-ref" in first and any(key.endswith("-metadata") for _, i in items for key in i):
        return _parse_export(_ground_truth_row, items, name, "SageMaker Ground Truth")
    if isinstance(first.get("labels"), dict) and "classes" in first:
        targets = [
            (path, label_data, first["classes"]) for path, label_data in first["labels"].items()
        ]
        return _parse_export(_fiftyone_row, list(enumerate(targets, 1)), name, "FiftyOne")
    return columns.from_records(items, name, settings)


def _parse_items(content: str, name: str) -> Items:
    with contextlib.suppress(ValueError, RecursionError):
        return list(enumerate(_document_rows(json.loads(content), name), 1))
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


def _document_rows(document: Any, name: str) -> list[Any]:
    """Returns the rows of a JSON document.

    The document may be a list, wrap a list, or map files to labels or labels to files.
    """
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"images", "annotations", "categories"} <= document.keys():
        return _coco_rows(document, name)
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    names_files = bool(document) and all(map(filenames.named_as_image, document))
    if (
        not names_files
        and len(lists) == len(document)
        and all(
            isinstance(path, str) and (filenames.named_as_image(path) or "/" in path)
            for paths in lists.values()
            for path in paths
        )
    ):
        role = "split" if all(map(filenames.split_named, lists)) else "label"
        return [{"path": path, role: key} for key, paths in lists.items() for path in paths]
    if document and all(map(grids.is_key, document)):
        return [
            {
                "path": path,
                **(label_data if isinstance(label_data, dict) else {"label": label_data}),
            }
            for path, label_data in document.items()
        ]
    tables = {key: rows for key, rows in lists.items() if isinstance(rows[0], dict | list)}
    if len(tables) > 1 and all(
        filenames.split_named(k) and isinstance(tables[k][0], dict) for k in tables
    ):
        return [{"split": split, **row} for split, rows in tables.items() for row in rows]
    is_one_row = any(isinstance(v, str) and filenames.named_as_image(v) for v in document.values())
    return next(iter(tables.values())) if len(tables) == 1 and not is_one_row else [document]


def _coco_rows(document: dict[str, Any], name: str) -> list[Any]:
    """Returns a row for each image of a COCO file.

    An image's non-standard fields, such as a camera trap's `seq_id`, become columns.
    """
    try:
        annotations = document["annotations"]
        whole = sum(
            not (annotation.get("bbox") or annotation.get("segmentation"))
            for annotation in annotations
        )
        if whole < _MIN_WHOLE_IMAGE_SHARE * len(annotations):
            raise NotClassificationData(name, "COCO's boxes or outlines")
        names = {category["id"]: category["name"] for category in document["categories"]}
        labels: dict[object, list[str]] = {}
        for annotation in annotations:
            labels.setdefault(annotation["image_id"], []).append(names[annotation["category_id"]])
        return [
            {key: value for key, value in image.items() if key not in _COCO_STANDARD_FIELDS}
            | {"path": image["file_name"], "label": labels.get(image["id"])}
            for image in document["images"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is not whole as a COCO file: {error!r}.") from None


def _parse_export(
    read_row: Callable[[Any, int, str], LabelRow], items: Items, name: str, tool: str
) -> LabelTable:
    """Parses each item of a tool's export with `read_row`.

    Raises ForAnotherJob if there are boxes or outlines, and no image has a whole-image label.
    """
    rows = []
    for number, item in items:
        try:
            rows.append(read_row(item, number, name))
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{name}, row {number}: not as {tool} writes it; {cause}.") from None
    if not any(row.labels for row in rows) and any(row.skipped == _ONLY_SHAPES for row in rows):
        raise NotClassificationData(name, f"{tool}'s boxes or outlines")
    return LabelTable(rows, label_title="label")


def _row(number: int, path: str, labels: list[Any], has_shapes: object) -> LabelRow:
    names = list(filter(None, map(columns.as_cell, labels)))
    why_none = _ONLY_SHAPES if has_shapes else "not yet labelled"
    return LabelRow(number, path.strip(), names or None, skipped="" if names else why_none)


def _vertex_row(item: Any, number: int, name: str) -> LabelRow:
    single = [item["classificationAnnotation"]] if item.get("classificationAnnotation") else []
    annotations = single + (item.get("classificationAnnotations") or [])
    labels = [annotation["displayName"] for annotation in annotations]
    use = (item.get("dataItemResourceLabels") or {}).get("aiplatform.googleapis.com/ml_use")
    row = _row(number, item["imageGcsUri"], labels, boxes := item.get("boundingBoxAnnotations"))
    # As in Vertex AI's CSV format, a row with no label is a mistake, so it is not skipped.
    split = parse_split(str(use or ""), name, number)
    return row._replace(split=split, skipped=row.skipped if boxes else "")


def _label_studio_row(task: Any, number: int, _name: str) -> LabelRow:
    """Parses a Label Studio task, using its last annotation that was not cancelled."""
    texts = (value for value in task["data"].values() if isinstance(value, str))
    path = next(filter(filenames.named_as_image, texts), None) or task["data"]["image"]
    done = [answer for answer in task["annotations"] if not answer.get("was_cancelled")]
    results = done[-1]["result"] if done else []
    labels = [choice for result in results for choice in result["value"].get("choices", ())]
    return _row(number, path, labels, any(r["type"].endswith("labels") for r in results))


def _ground_truth_row(item: Any, number: int, _name: str) -> LabelRow:
    """Parses a SageMaker Ground Truth item, using the last classification job.

    Each labelling job adds a key and a matching `-metadata` key.
    """
    labels, has_shapes = [], False
    for key in filter(lambda key: key.endswith("-metadata"), item):
        about, value = item[key], item.get(key.removesuffix("-metadata"))
        kind = about.get("type", "")
        if "class-name" in about and "verification" not in kind:
            labels = [about["class-name"]]
        elif isinstance(value, list):
            labels = [about["class-map"][str(index)] for index in value]
        has_shapes |= "detection" in kind or "segmentation" in kind
    return _row(number, item["source-ref"], labels, has_shapes)


def _fiftyone_row(target: tuple[str, Any, list[str] | None], number: int, _name: str) -> LabelRow:
    """Parses one FiftyOne entry.

    A label is a name, an index into the classes, an object that holds either, or a list of these.
    """
    path, label_data, classes = target
    annotations = [
        m if isinstance(m, dict) else {"label": m} for m in _as_list(label_data) if m is not None
    ]
    labels = [entry["label"] for entry in annotations if "bounding_box" not in entry]
    names = [classes[label] if classes and isinstance(label, int) else label for label in labels]
    return _row(number, path, names, annotations)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_xml(data: bytes, name: str) -> LabelTable:
    """Parses a CVAT XML export, whose image tags are the labels. Other XML raises InputError."""
    try:
        document = ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{name} is not valid XML: {error}.") from None
    if images := document.findall("image[@name]"):
        return _parse_export(_cvat_row, list(enumerate(images, 1)), name, "CVAT")
    if any(element.tag in ("box", "bndbox", "polygon") for element in document.iter()):
        raise NotClassificationData(name, "boxes or outlines")
    raise NoLabels(f"{name} is XML, but not as CVAT writes it. List its labels in a CSV file.")


def _cvat_row(image: ElementTree.Element, number: int, _name: str) -> LabelRow:
    labels = [tag.attrib["label"] for tag in image.findall("tag")]
    row = _row(number, image.attrib["name"], labels, len(image))
    return row._replace(split=filenames.split_within(image.get("subset", "")))

"""Vertex AI's JSONL import format for image classification."""

import json

from shardline.errors import InputError
from shardline.sources.rows import LabelRow, LabelTable, parse_split


def read(content: str, name: str) -> LabelTable:
    """The rows of the import file `name`."""
    lines = enumerate(content.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    return LabelTable([_row(line, number, name) for number, line in lines if line.strip()])


def _row(line: str, number: int, name: str) -> LabelRow:
    try:
        item = json.loads(line)
        single = [item["classificationAnnotation"]] if item.get("classificationAnnotation") else []
        annotations = single + (item.get("classificationAnnotations") or [])
        labels = [str(annotation["displayName"] or "").strip() for annotation in annotations]
        use = (item.get("dataItemResourceLabels") or {}).get("aiplatform.googleapis.com/ml_use")
        path = item["imageGcsUri"].strip()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{name}, row {number}: expected one Vertex AI import object per line; {cause}."
        ) from None
    return LabelRow(
        number, path, list(filter(None, labels)), parse_split(str(use or ""), name, number)
    )

"""Between the steps' results and KFP's artifacts, which point into the root instead of copying it.

Vertex AI allows a step 131,072 bytes of metadata, so nothing here grows with the classes.
"""

import json
import posixpath
import re
from typing import Any, Protocol

from shardline import storage
from shardline.errors import InputError
from shardline.registry.runs import Run
from shardline.storage.documents import Document, digest

_CLASSES = 30
_NAME_LENGTH = 60


class Artifact(Protocol):
    uri: str
    metadata: dict[str, Any]


def point(artifact: Artifact, run: Run, file: str) -> None:
    artifact.uri = storage.join(run.root, file)


def id_of(artifact: Artifact, folder: str) -> str:
    """From the URI alone, so that an imported artifact works too."""
    match = re.search(rf".*/{folder}/([^/]+)", artifact.uri)
    if match is None:
        raise InputError(f"Expected an artifact in a root's {folder}/ folder; got {artifact.uri}.")
    return match[1]


def fill_dataset(artifact: Artifact, run: Run, result: Document) -> None:
    point(artifact, run, posixpath.dirname(result["manifest"]))
    artifact.metadata |= {key: result[key] for key in ("id", "splits", "counts", "decoded")}
    artifact.metadata["classes"] = len(result["classes"])


def gcp_resources(result: Document) -> str:
    jobs = [
        {"resourceType": "DataflowJob", "resourceUri": job["uri"]} for job in result["dataflow"]
    ]
    return json.dumps({"resources": jobs})


def fill_model(artifact: Artifact, run: Run, result: Document) -> None:
    point(artifact, run, posixpath.dirname(result["saved_model"]))
    keys = ("name", "steps", "replicas", "steps_per_execution", "images_per_second")
    artifact.metadata |= {"id": result["model"], **{key: result[key] for key in keys}}


def fill_metrics(metrics: Any, confusion: Any, result: Document) -> None:
    for key, value in result.items():
        if isinstance(value, int | float):
            metrics.log_metric(key, value)
    tested = [(name, row) for name, row in result["per_class"].items() if row["count"]]
    for name, row in sorted(tested, key=lambda item: item[1]["recall"])[:_CLASSES]:
        for figure in ("precision", "recall"):
            metrics.log_metric(f"{figure}/{_short(name)}", row[figure])
    matrix = result["confusion"]
    confusion.log_confusion_matrix([_short(name) for name in matrix["labels"]], matrix["rows"])


def _short(name: str) -> str:
    """Long names keep their end as a hash, so that they stay distinct."""
    return name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH - 7]}…{digest(name)[:6]}"

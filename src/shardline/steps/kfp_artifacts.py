"""Between the steps' results and KFP's artifacts.

Where the platform allows it, those point into the root instead of copying it. Vertex AI allows a
step 131,072 bytes of metadata, so nothing here grows with the classes.
"""

import json
import os
import posixpath
import re
import shutil
from pathlib import Path
from typing import Any, Protocol

from shardline import keys, placeholders, storage
from shardline.errors import InputError
from shardline.records import store
from shardline.records.evaluations import Metrics
from shardline.records.runs import EvaluateResult, ShardResult, StepOutcome, TrainResult
from shardline.registry import journal, models
from shardline.registry.journal import Run
from shardline.roots import layout

_CLASSES = 30
_NAME_LENGTH = 60


class Artifact(Protocol):
    """The part of KFP's artifact that we use."""

    uri: str
    path: str
    metadata: dict[str, Any]


def _is_uploaded(artifact: Artifact) -> bool:
    """A cluster's launcher copies artifacts to and from its own bucket, and refuses other URIs."""
    return "KFP_POD_NAME" in os.environ or artifact.uri.startswith(("minio://", "s3://"))


def point(artifact: Artifact, run: Run, file: str, only: str = "") -> None:
    """Has an artifact stand for a file or folder of the root; a copy may hold `only` one file."""
    if not _is_uploaded(artifact):
        artifact.uri = placeholders.quote_uri(storage.join(run.root, file))
        return
    target = Path(artifact.path, only)
    target.parent.mkdir(parents=True, exist_ok=True)
    with storage.local_copy(storage.join(run.root, file, only).rstrip("/")) as local:
        if local.is_dir():
            shutil.copytree(local, target, dirs_exist_ok=True)
        else:
            shutil.copyfile(local, target)


def place_of(artifact: Artifact) -> str:
    """Where an input that `point` made can be read."""
    is_copy = _is_uploaded(artifact) and os.path.exists(artifact.path)  # Or the root is on S3.
    return artifact.path if is_copy else artifact.uri


def id_of(artifact: Artifact, folder: str, run: Run | None = None) -> str:
    """From its metadata; if it was imported, from its URI; or else as this run recorded it."""
    if id := artifact.metadata.get("id"):
        return str(id)
    ours = layout.MODEL_ID if folder == "models" else layout.KEY
    if match := re.search(rf".*/{folder}/({ours})(/|$)", artifact.uri):
        return match[1]
    if run and folder == "models" and (trained := run.result(journal.TRAIN)) and trained.model:
        return trained.model
    if run and folder == "datasets" and (sharded := run.result(journal.SHARD)):
        return sharded.id
    raise InputError(f"Expected an artifact in a root's {folder}/ folder; got {artifact.uri}.")


def fill_dataset(artifact: Artifact, run: Run, result: ShardResult) -> None:
    """The artifact is the folder of the manifest."""
    point(artifact, run, *posixpath.split(result.manifest))
    artifact.metadata |= result.model_dump(include={"id", "splits", "counts", "decoded"})
    artifact.metadata["classes"] = len(result.classes)


def gcp_resources(result: ShardResult) -> str:
    """The Dataflow jobs, in the form that the Vertex AI console links to."""
    jobs = [{"resourceType": "DataflowJob", "resourceUri": job.uri} for job in result.dataflow]
    return json.dumps({"resources": jobs})


def fill_model(artifact: Artifact, run: Run, result: TrainResult) -> None:
    """The artifact is the folder that holds the numbered SavedModel, or else the model's card."""
    if result.saved_model:
        point(artifact, run, posixpath.dirname(result.saved_model))
    else:
        point(artifact, run, result.folder or "", only=models.CARD)
    shown = {"name", "steps", "replicas", "steps_per_execution", "images_per_second"}
    artifact.metadata |= placeholders.quote(
        {"id": result.model, **result.model_dump(include=shown)}
    )


def fill_metrics(metrics: Any, confusion: Any, result: Metrics) -> None:
    """Fills KFP's `Metrics` and `ClassificationMetrics`."""
    for key, value in result:
        if isinstance(value, int | float):
            metrics.log_metric(key, value)
    tested = [(name, row) for name, row in result.per_class.items() if row.count]
    for name, row in sorted(tested, key=lambda item: item[1].recall)[:_CLASSES]:
        metrics.log_metric(f"precision/{_short(name)}", row.precision)
        metrics.log_metric(f"recall/{_short(name)}", row.recall)
    if (matrix := result.confusion).labels:
        confusion.log_confusion_matrix([_short(name) for name in matrix.labels], matrix.rows)


def read_evaluation(uri: str) -> EvaluateResult:
    """The result that the evaluate step's artifact points at."""
    folder, name = posixpath.split(placeholders.unquote_uri(uri))
    outcome = store.read(folder, name, StepOutcome[EvaluateResult])
    if outcome.result is None:
        raise InputError(f"{uri} holds no result: that evaluation failed.")
    return outcome.result


def _short(name: str) -> str:
    """Long names keep their end as a hash, so that they stay distinct."""
    if len(name) <= _NAME_LENGTH:
        return name
    return f"{name[: _NAME_LENGTH - 7]}…{keys.digest(name)[:6]}"

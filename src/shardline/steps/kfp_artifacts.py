"""Between the steps' results and KFP's artifacts, which point into the root instead of copying it.

Vertex AI allows a step 131,072 bytes of metadata, so nothing here grows with the classes.
"""

import json
import posixpath
import re
from typing import Any, Protocol

from shardline import keys, placeholders, storage
from shardline.errors import InputError
from shardline.records import store
from shardline.records.evaluations import Metrics
from shardline.records.runs import EvaluateResult, ShardResult, StepOutcome, TrainResult
from shardline.registry.journal import Run

_CLASSES = 30
_NAME_LENGTH = 60


class Artifact(Protocol):
    """The part of KFP's artifact that we use."""

    uri: str
    metadata: dict[str, Any]


def point(artifact: Artifact, run: Run, file: str) -> None:
    """Has an artifact stand for a file or folder of the root."""
    artifact.uri = placeholders.quote_uri(storage.join(run.root, file))


def id_of(artifact: Artifact, folder: str) -> str:
    """From the URI alone, so that an imported artifact works too."""
    match = re.search(rf".*/{folder}/([^/]+)", artifact.uri)
    if match is None:
        raise InputError(f"Expected an artifact in a root's {folder}/ folder; got {artifact.uri}.")
    return match[1]


def fill_dataset(artifact: Artifact, run: Run, result: ShardResult) -> None:
    """The artifact is the folder of the manifest."""
    point(artifact, run, posixpath.dirname(result.manifest))
    artifact.metadata |= result.model_dump(include={"id", "splits", "counts", "decoded"})
    artifact.metadata["classes"] = len(result.classes)


def gcp_resources(result: ShardResult) -> str:
    """The Dataflow jobs, in the form that the Vertex AI console links to."""
    jobs = [{"resourceType": "DataflowJob", "resourceUri": job.uri} for job in result.dataflow]
    return json.dumps({"resources": jobs})


def fill_model(artifact: Artifact, run: Run, result: TrainResult) -> None:
    """The artifact is the folder that holds the numbered SavedModel."""
    point(artifact, run, posixpath.dirname(result.saved_model or ""))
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

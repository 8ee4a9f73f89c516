"""The one function that each KFP component's body calls, and the artifacts that it fills.

A compiled spec holds those bodies as text, and runs them in whichever image it is given. So they
keep their names and parameters for good; new parameters get defaults. The components document them.

Where the platform allows it, artifacts point into the root instead of copying it. Vertex AI allows
a step 131,072 bytes of metadata, so none grows with the classes.
"""

import json
import os
import posixpath
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from shardline import storage
from shardline.base import placeholders, pod
from shardline.base.errors import InputError, LastingError
from shardline.base.placeholders import unquote
from shardline.records import keys, layout, roots, store
from shardline.records.evaluations import Metrics
from shardline.records.runs import Command, EvaluateResult, ShardResult, StepOutcome, TrainResult
from shardline.registry import journal, models, outcomes
from shardline.registry.journal import Run
from shardline.settings import parsing
from shardline.steps import announcing

Parameters = Mapping[str, Any]

_CLASSES = 30
_NAME_LENGTH = 60

pod.take_secret()  # Only a component's body imports this.


class Artifact(Protocol):
    """The part of KFP's artifact that we use."""

    uri: str
    path: str
    metadata: dict[str, Any]


def scan(
    source: str,
    root: str,
    settings: Parameters,
    run_id: str,
    job: str,
    force: bool,
    job_name: str = "",
    **typed: object,
) -> str:
    """Returns the run's id if there is something new, and otherwise the empty string."""
    from shardline.steps import scanning

    checked = parsing.build(unquote(settings), parsing.from_parameters(unquote(typed)))
    id = _run_id(run_id, job, job_name)
    run = journal.start(unquote(root), "run", checked, id=id, source=unquote(source), force=force)
    with announcing.if_it_ends(run.root, run.id):
        return run.id if scanning.scan(run).changed else ""


def shard(
    root: str, dataset: Artifact, report: Artifact, source: str, settings: Parameters, run_id: str
) -> tuple[str]:
    """Returns the component's named outputs."""
    from shardline.steps import sharding

    run = _join(root, run_id, "shard", settings, source)
    with announcing.if_it_ends(run.root, run.id):
        result = sharding.shard(run)
    _fill_dataset(dataset, run, result)
    _point(report, run, result.report)
    return (_gcp_resources(result),)


def train(
    root: str,
    dataset: Artifact,
    model: Artifact,
    settings: Parameters,
    run_id: str,
    fail_later: bool = False,
    saved_model: bool = True,
) -> None:
    """Fills `model`."""
    from shardline.steps import exporting, training

    run = _join(root, run_id, "train", settings)
    try:
        with announcing.if_it_ends(run.root, run.id):
            result = training.train(run, _id_of(dataset, "datasets", run))
    except LastingError:
        if fail_later and run.failure(journal.TRAIN):
            return
        raise
    if saved_model and not result.saved_model:
        exporting.unpack(trained := models.load(run.root, result.model))
        result = result.replace(saved_model=trained.file(models.SAVED_MODEL))
    _fill_model(model, run, result)


def evaluate(
    root: str,
    dataset: Artifact,
    model: Artifact,
    metrics: Artifact,
    confusion: Artifact,
    report: Artifact,
    evaluation: Artifact,
    settings: Parameters,
    run_id: str,
) -> None:
    """Fills the four artifacts after `model`."""
    from shardline.steps import evaluating

    run = _join(root, run_id, "evaluate", settings)
    if failure := run.failure(journal.TRAIN):
        raise failure.replace(message=f"The train step failed: {failure.message}").as_error()
    ids = _id_of(model, "models", run), _id_of(dataset, "datasets", run)
    with announcing.if_it_ends(run.root, run.id):
        result = evaluating.evaluate(run, *ids)
    fill_metrics(metrics, confusion, result)
    _point(report, run, result.report)
    _point(evaluation, run, run.file("evaluate.json"))


def promote(root: str, evaluation: Artifact, settings: Parameters, run_id: str) -> str:
    """Returns `promoted` or `kept`."""
    from shardline.steps import promoting

    run = _join(root, run_id, "promote", settings)
    with announcing.if_it_ends(run.root, run.id):
        return promoting.promote(run, _read_evaluation(_place_of(evaluation))).status


def predict(
    root: str, source: str, table: str, model: str, top_k: int, settings: Parameters
) -> int:
    """Returns how many images were labelled."""
    from shardline.steps import predicting

    root, source, table = map(unquote, (root, source, table))
    checked = parsing.build(unquote(settings))
    return predicting.to_file(root, source, table, model or None, max(1, top_k), checked).labelled


def drift(
    root: str,
    source: str,
    metrics: Any,
    report: Artifact,
    model: str,
    false_alarms: float,
    fail: bool,
) -> bool:
    """Fills `metrics` and `report`, and returns whether the images have drifted."""
    from shardline.steps import drifting

    roots.require(storage.absolute(unquote(root)))
    run = _join(root, "", "drift", {})
    result = drifting.drift(run, [unquote(source)], model or None, false_alarms)
    for test in result.tests:
        metrics.log_metric(f"p_value/{test.name}", test.p_value)
    metrics.log_metric("count", result.count)
    _point(report, run, result.report)
    if fail and result.drifted:
        raise LastingError(f"{result.reason} See {run.path('drift.html')}")
    return result.drifted


def record_ending(root: str, status: Any, run_id: str, job: str, job_name: str = "") -> None:
    """`status` is KFP's `PipelineTaskFinalStatus`."""
    message = f"The pipeline ended {status.state} with no result. {status.error_message or ''}"
    id = _run_id(run_id, job, job_name)
    with announcing.if_it_ends(root := storage.absolute(unquote(root)), id):
        outcomes.record_failure(root, id, message.strip())


def _run_id(given: str, job: str, job_name: str) -> str:
    # A cluster fills in a placeholder only if it is a whole argument, so these come apart.
    # Before 2.5, all runs of a schedule may get one `job`, and only the workflow tells them apart.
    return given or journal.id_for(f"{job_name} {job and job + pod.workflow()}".strip())


def _join(
    root: str, run_id: str, command: Command, settings: Parameters, source: str = ""
) -> journal.Run:
    return journal.join_or_start(unquote(root), run_id, command, unquote(settings), unquote(source))


def _is_uploaded(artifact: Artifact) -> bool:
    """A cluster's launcher copies artifacts to and from its own bucket, and refuses other URIs."""
    return pod.is_ours() or artifact.uri.startswith(("minio://", "s3://"))


def _point(artifact: Artifact, run: Run, file: str, only: str = "") -> None:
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


def _place_of(artifact: Artifact) -> str:
    """Where an input that `_point` made can be read."""
    is_copy = _is_uploaded(artifact) and os.path.exists(artifact.path)  # Or the root is on S3.
    return artifact.path if is_copy else artifact.uri


def _id_of(artifact: Artifact, folder: str, run: Run | None = None) -> str:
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


def _fill_dataset(artifact: Artifact, run: Run, result: ShardResult) -> None:
    """The artifact is the folder of the manifest."""
    _point(artifact, run, *posixpath.split(result.manifest))
    artifact.metadata |= result.model_dump(include={"id", "splits", "counts", "decoded"})
    artifact.metadata["classes"] = len(result.classes)


def _gcp_resources(result: ShardResult) -> str:
    """The Dataflow jobs, in the form that the Vertex AI console links to."""
    jobs = [{"resourceType": "DataflowJob", "resourceUri": job.uri} for job in result.dataflow]
    return json.dumps({"resources": jobs})


def _fill_model(artifact: Artifact, run: Run, result: TrainResult) -> None:
    """The artifact is the folder that holds the numbered SavedModel, or else the model's card."""
    if result.saved_model:
        _point(artifact, run, posixpath.dirname(result.saved_model))
    else:
        _point(artifact, run, result.folder or "", only=models.CARD)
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


def _read_evaluation(uri: str) -> EvaluateResult:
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

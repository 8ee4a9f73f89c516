"""The functions that the KFP components call, one each, and the code that fills their artifacts.

A compiled spec holds the components' bodies as text, and runs them in whichever image it is given.
So these functions must keep their names and parameters, and new parameters need defaults. The
parameters are documented in `components/`.

Where the platform allows it, artifacts point into the root instead of copying from it. Vertex AI
allows a step 131,072 bytes of metadata, so no metadata may grow with the number of classes.
"""

import contextlib
import json
import os
import posixpath
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from shardline import storage
from shardline.base import cpu_process, placeholders, pod
from shardline.base.errors import InputError, PermanentError
from shardline.base.placeholders import unquote
from shardline.records import keys, layout, roots, store
from shardline.records.evaluations import Metrics
from shardline.records.runs import Command, EvaluateResult, ShardResult, StepOutcome, TrainResult
from shardline.registry import journal, models, outcomes
from shardline.registry.journal import Run
from shardline.settings import parsing
from shardline.steps import announcing

Parameters = Mapping[str, Any]

_CLASSES_LOGGED = 30
_NAME_LENGTH = 60

pod.take_secret()  # Safe at import time: only a component's body imports this module.


class Artifact(Protocol):
    """The part of KFP's artifact interface that Shardline uses."""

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
    """Starts a run and scans its source. Returns the run's id, or "" if nothing has changed."""
    from shardline.steps import scanning

    try:
        checked = parsing.build(unquote(settings), parsing.from_parameters(unquote(typed)))
    except InputError:
        with announcing.announce_on_exit(
            unquote(root), "", parsing.only_webhook(unquote(settings))
        ):
            raise
    id = _run_id(run_id, job, job_name)
    run = journal.start(unquote(root), "run", checked, id=id, source=unquote(source), force=force)
    with announcing.announce_on_exit(run.root, run.id):
        return run.id if scanning.scan(run).changed else ""


def shard(
    root: str, dataset: Artifact, report: Artifact, source: str, settings: Parameters, run_id: str
) -> tuple[str]:
    """Runs the shard step, fills `dataset` and `report`, and returns `(gcp_resources,)`."""
    from shardline.steps import sharding

    run = _join_or_start(root, run_id, "shard", settings, source)
    with announcing.announce_on_exit(run.root, run.id):
        result = sharding.shard(run)
    _fill_dataset(dataset, run, result)
    _link_artifact(report, run, result.report)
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
    """Runs the train step, and fills `model`. Every host of a TPU slice runs this."""
    from shardline.steps import exporting, training

    run = _join_or_start(root, run_id, "train", settings)
    try:
        with announcing.announce_on_exit(run.root, run.id), run.recording_errors(journal.TRAIN):
            is_chief = training.is_chief(run.settings)
        if not is_chief:
            with contextlib.suppress(PermanentError):  # The chief meets it too, and reports it.
                training.train(replace(run, writes=False), _id_of(dataset, "datasets", run))
            sys.exit()  # KFP's executor would overwrite the chief's outputs.
        with announcing.announce_on_exit(run.root, run.id):
            result = training.train(run, _id_of(dataset, "datasets", run))
    except PermanentError:
        if fail_later and run.failure(journal.TRAIN):
            return
        raise
    if saved_model and not result.saved_model:
        cpu_process.with_tensorflow(
            exporting.unpack, trained := models.load(run.root, result.model)
        )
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
    """Runs the evaluate step, and fills `metrics`, `confusion`, `report` and `evaluation`."""
    from shardline.steps import evaluating

    run = _join_or_start(root, run_id, "evaluate", settings)
    if failure := run.failure(journal.TRAIN):
        raise failure.replace(message=f"The train step failed: {failure.message}").as_error()
    ids = _id_of(model, "models", run), _id_of(dataset, "datasets", run)
    with announcing.announce_on_exit(run.root, run.id):
        result = evaluating.evaluate(run, *ids)
    fill_metrics(metrics, confusion, result)
    _link_artifact(report, run, result.report)
    _link_artifact(evaluation, run, run.file("evaluate.json"))


def promote(root: str, evaluation: Artifact, settings: Parameters, run_id: str) -> str:
    """Runs the promote step, and returns `promoted` or `kept`."""
    from shardline.steps import promoting

    run = _join_or_start(root, run_id, "promote", settings)
    with announcing.announce_on_exit(run.root, run.id):
        return promoting.promote(run, _read_evaluation(_artifact_location(evaluation))).status


def predict(
    root: str, source: str, table: str, model: str, top_k: int, settings: Parameters
) -> int:
    """Labels the images of `source`, writes `table`, and returns how many were labelled."""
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
    """Tests the images for drift, fills `metrics` and `report`, and returns true on drift."""
    from shardline.steps import drifting

    roots.require(storage.absolute(unquote(root)))
    run = _join_or_start(root, "", "drift", {})
    result = drifting.drift(run, [unquote(source)], model or None, false_alarms)
    for test in result.tests:
        metrics.log_metric(f"p_value/{test.name}", test.p_value)
    metrics.log_metric("count", result.count)
    _link_artifact(report, run, result.report)
    if fail and result.drifted:
        raise PermanentError(f"{result.reason} See {run.path('drift.html')}")
    return result.drifted


def record_ending(root: str, status: Any, run_id: str, job: str, job_name: str = "") -> None:
    """Records the run as failed if the pipeline ended without an outcome, and announces it.

    This is the exit handler. `status` is KFP's `PipelineTaskFinalStatus`.
    """
    message = f"The pipeline ended {status.state} with no result. {status.error_message or ''}"
    id = _run_id(run_id, job, job_name)
    with announcing.announce_on_exit(root := storage.absolute(unquote(root)), id):
        outcomes.record_failure(root, id, message.strip())


def _run_id(given: str, job: str, job_name: str) -> str:
    # `job` and `job_name` are separate because a cluster fills in a placeholder only if it is a
    # whole argument. Before KFP 2.5, all runs of a schedule may get the same `job`, and only the
    # workflow tells them apart.
    return given or journal.id_for(f"{job_name} {job and job + pod.workflow()}".strip())


def _join_or_start(
    root: str, run_id: str, command: Command, settings: Parameters, source: str = ""
) -> journal.Run:
    return journal.join_or_start(unquote(root), run_id, command, unquote(settings), unquote(source))


def _is_uploaded(artifact: Artifact) -> bool:
    """Returns whether the artifact must be a copy of a file, rather than point into the root.

    A cluster's launcher copies artifacts to and from its own bucket, and refuses other URIs.
    """
    return pod.is_ours() or artifact.uri.startswith(("minio://", "s3://"))


def _link_artifact(artifact: Artifact, run: Run, file: str, only: str = "") -> None:
    """Points an artifact at a file or folder of the root, or copies that if the platform needs it.

    When a folder is copied, `only` limits the copy to that one file in it.
    """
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


def _artifact_location(artifact: Artifact) -> str:
    """Returns the path or URI at which an artifact filled by `_link_artifact` can be read."""
    # An s3:// URI with no local copy points into a root on S3.
    is_copy = _is_uploaded(artifact) and os.path.exists(artifact.path)
    return artifact.path if is_copy else artifact.uri


def _id_of(artifact: Artifact, folder: str, run: Run | None = None) -> str:
    """Returns the id of the dataset or model that an artifact stands for.

    It tries the metadata, then the URI (for an imported artifact), then the results of the run.
    """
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
    """Points the artifact at the folder of the dataset's manifest, and adds metadata."""
    _link_artifact(artifact, run, *posixpath.split(result.manifest))
    artifact.metadata |= result.model_dump(include={"id", "splits", "counts", "decoded"})
    artifact.metadata["classes"] = len(result.classes)


def _gcp_resources(result: ShardResult) -> str:
    """Returns the Dataflow jobs as JSON, in the form that the Vertex AI console links to."""
    jobs = [{"resourceType": "DataflowJob", "resourceUri": job.uri} for job in result.dataflow]
    return json.dumps({"resources": jobs})


def _fill_model(artifact: Artifact, run: Run, result: TrainResult) -> None:
    """Points the artifact at the folder of the numbered SavedModel, and adds metadata.

    Without a SavedModel it points at the model's own folder, of which a copy holds only the card.
    """
    if result.saved_model:
        _link_artifact(artifact, run, posixpath.dirname(result.saved_model))
    else:
        _link_artifact(artifact, run, result.folder or "", only=models.CARD)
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
    for name, row in sorted(tested, key=lambda item: item[1].recall)[:_CLASSES_LOGGED]:
        metrics.log_metric(f"precision/{_shorten(name)}", row.precision)
        metrics.log_metric(f"recall/{_shorten(name)}", row.recall)
    if (matrix := result.confusion).labels:
        confusion.log_confusion_matrix([_shorten(name) for name in matrix.labels], matrix.rows)


def _read_evaluation(uri: str) -> EvaluateResult:
    """Reads the result that the evaluate step's artifact points at."""
    folder, name = posixpath.split(placeholders.unquote_uri(uri))
    outcome = store.read(folder, name, StepOutcome[EvaluateResult])
    if outcome.result is None:
        raise InputError(f"{uri} holds no result: that evaluation failed.")
    return outcome.result


def _shorten(name: str) -> str:
    """Truncates a long class name, and appends a hash so that names stay distinct."""
    if len(name) <= _NAME_LENGTH:
        return name
    return f"{name[: _NAME_LENGTH - 7]}…{keys.digest(name)[:6]}"

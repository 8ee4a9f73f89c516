"""The one function that each KFP component's body calls.

A compiled spec holds those bodies as text, and runs them in whichever image it is given. So this
module and its functions keep their names and parameters for good; new parameters get defaults.
The components document them.
"""

from collections.abc import Mapping
from typing import Any

from shardline import storage
from shardline.errors import LastingError
from shardline.placeholders import unquote
from shardline.records.runs import Command
from shardline.registry import endings, journal, models
from shardline.roots import marker
from shardline.settings import parsing
from shardline.steps import kfp_artifacts
from shardline.steps.kfp_artifacts import Artifact

Parameters = Mapping[str, Any]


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
    return run.id if scanning.scan(run).changed else ""


def shard(
    root: str, dataset: Artifact, report: Artifact, source: str, settings: Parameters, run_id: str
) -> tuple[str]:
    """Returns the component's named outputs."""
    from shardline.steps import sharding

    run = _join(root, run_id, "shard", settings, source)
    result = sharding.shard(run)
    kfp_artifacts.fill_dataset(dataset, run, result)
    kfp_artifacts.point(report, run, result.report)
    return (kfp_artifacts.gcp_resources(result),)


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
        result = training.train(run, kfp_artifacts.id_of(dataset, "datasets", run))
    except LastingError:
        if fail_later and run.failure(journal.TRAIN):
            return
        raise
    if saved_model and not result.saved_model:
        exporting.unpack(trained := models.load(run.root, result.model))
        result = result.replace(saved_model=trained.file(models.SAVED_MODEL))
    kfp_artifacts.fill_model(model, run, result)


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
    ids = kfp_artifacts.id_of(model, "models", run), kfp_artifacts.id_of(dataset, "datasets", run)
    result = evaluating.evaluate(run, *ids)
    kfp_artifacts.fill_metrics(metrics, confusion, result)
    kfp_artifacts.point(report, run, result.report)
    kfp_artifacts.point(evaluation, run, run.file("evaluate.json"))


def promote(root: str, evaluation: Artifact, settings: Parameters, run_id: str) -> str:
    """Returns `promoted` or `kept`."""
    from shardline.steps import promoting

    run = _join(root, run_id, "promote", settings)
    return promoting.promote(
        run, kfp_artifacts.read_evaluation(kfp_artifacts.place_of(evaluation))
    ).status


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

    marker.require(storage.absolute(unquote(root)))
    run = _join(root, "", "drift", {})
    result = drifting.drift(run, [unquote(source)], model or None, false_alarms)
    for test in result.tests:
        metrics.log_metric(f"p_value/{test.name}", test.p_value)
    metrics.log_metric("count", result.count)
    kfp_artifacts.point(report, run, result.report)
    if fail and result.drifted:
        raise LastingError(f"{result.reason} See {run.path('drift.html')}")
    return result.drifted


def record_ending(root: str, status: Any, run_id: str, job: str, job_name: str = "") -> None:
    """`status` is KFP's `PipelineTaskFinalStatus`."""
    message = f"The pipeline ended {status.state} with no result. {status.error_message or ''}"
    id = _run_id(run_id, job, job_name)
    endings.record_failure(storage.absolute(unquote(root)), id, message.strip())


def _run_id(given: str, job: str, job_name: str) -> str:
    # A cluster fills in a placeholder only if it is a whole argument, so these come apart.
    return given or journal.id_for(f"{job_name} {job}".strip())


def _join(
    root: str, run_id: str, command: Command, settings: Parameters, source: str = ""
) -> journal.Run:
    return journal.join_or_start(unquote(root), run_id, command, unquote(settings), unquote(source))

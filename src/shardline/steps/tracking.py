"""Logs a run to MLflow: its settings, metrics, reports and model."""

import os
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from shardline import storage
from shardline.base.errors import ShardlineError, require_extra
from shardline.records import store
from shardline.records.runs import RunSummary
from shardline.registry import models
from shardline.registry.journal import StoredRun

_LONGEST_VALUE = 500


def log(server: str, experiment: str, run: StoredRun, ended: RunSummary) -> None:
    """Logs a finished run to MLflow. For an unchanged run it logs only settings and outcome.

    `MLFLOW_EXPERIMENT_NAME` overrides `experiment`, since Databricks needs a path as the name.
    """
    require_extra("mlflow")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The default takes minutes.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    import mlflow

    mlflow.set_tracking_uri(server)  # MLflow's artifact store ignores the client's URI.
    client, experiment = mlflow.MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME", experiment)
    known = client.get_experiment_by_name(experiment)
    if known and known.lifecycle_stage != "active":
        raise ShardlineError(
            f"its experiment {experiment!r} was deleted. Restore it, or name another in "
            "MLFLOW_EXPERIMENT_NAME."
        )
    started = round(1000 * datetime.fromisoformat(ended.started).timestamp())
    tags = {"status": ended.status, "reason": ended.reason[:_LONGEST_VALUE], "root": run.root}
    result = ended.evaluation if ended.status != "unchanged" else None
    if result:
        tags |= {"model": result.model, "dataset": result.dataset}
    place = known.experiment_id if known else client.create_experiment(experiment)
    id, status = client.create_run(place, started, tags, run.id).info.run_id, "FAILED"
    try:
        model = models.read(run.root, result.model) if result else None
        recipe = model.card.recipe.model_dump(mode="json") if model else {}
        given = {"source": ended.source, **ended.settings}
        values = given | {f"recipe.{key}": value for key, value in recipe.items()}
        parameters = {key: str(value)[:_LONGEST_VALUE] for key, value in values.items()}
        metrics = {key: value for key, value in result or () if isinstance(value, int | float)}
        client.log_batch(
            id,
            [mlflow.entities.Metric(key, value, started, 0) for key, value in metrics.items()],
            [mlflow.entities.Param(*pair) for pair in parameters.items()],
        )
        if result and model:
            with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
                data = [ended.dataset.report] if ended.dataset else []
                for report in (result.report, result.predictions, *data):
                    Path(scratch, Path(report).name).write_bytes(storage.read(report))
                client.log_artifacts(id, scratch)
            _log_model(client, place, id, model, parameters)
        status = "FAILED" if ended.error else "FINISHED"
    finally:
        client.set_terminated(id, status)


def _log_model(
    client: Any, experiment: str, run: str, model: models.Model, parameters: dict[str, str]
) -> None:
    """Logs a model that `mlflow.pyfunc.load_model` can load, and the registry can take."""
    import mlflow

    logged = client.create_logged_model(experiment, "model", run, params=parameters)
    with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
        _write_model(model, folder := f"{scratch}/model")
        column, schema = mlflow.types.ColSpec, mlflow.types.Schema
        outputs = {"label": "string", "probability": "double", "needs_review": "boolean"}
        mlflow.pyfunc.save_model(
            f"{scratch}/logged",
            loader_module="shardline.serving.mlflow_model",
            data_path=folder,
            mlflow_model=mlflow.models.Model(run_id=run, model_id=logged.model_id),
            signature=mlflow.models.ModelSignature(
                schema([column("binary", "image")]),
                schema([column(kind, name) for name, kind in outputs.items()]),
            ),
            pip_requirements=[],  # Shardline is on no index, so nothing may be fetched by its name.
        )
        client.log_model_artifacts(logged.model_id, f"{scratch}/logged")
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run, [mlflow.entities.LoggedModelOutput(logged.model_id, 0)])


def _write_model(model: models.Model, folder: str) -> None:
    """Writes the model into a folder that `Classifier.load` and `shardline serve` can load."""
    extras, files = storage.join(folder, models.LITE_FOLDER), model.lite_files()
    for name, path in files.items():
        storage.write(storage.join(extras, name), storage.read(path))
    for file in () if files else storage.walk(saved := model.path(models.SAVED_MODEL)):
        storage.write(storage.join(folder, file.name), storage.read(storage.join(saved, file.name)))
    store.write(extras, models.DESCRIPTION_FILE, model.description)

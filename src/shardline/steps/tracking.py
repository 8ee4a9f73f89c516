"""Logs a run to MLflow: its settings, metrics, reports and model."""

import os
import tempfile
from datetime import datetime
from pathlib import Path

from shardline import storage
from shardline.base.errors import require_extra
from shardline.records import store
from shardline.records.runs import RunSummary
from shardline.registry import models
from shardline.registry.journal import StoredRun

_LONGEST_VALUE = 500


def log(server: str, experiment: str, run: StoredRun, ended: RunSummary) -> None:
    """Logs a finished run to MLflow. For an unchanged run it logs only settings and outcome."""
    require_extra("mlflow")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The default takes minutes.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    import mlflow
    from mlflow.entities import Metric, Param

    mlflow.set_tracking_uri(server)  # MLflow's artifact store ignores the client's URI.
    client = mlflow.MlflowClient()
    known = client.get_experiment_by_name(experiment)
    started = round(1000 * datetime.fromisoformat(ended.started).timestamp())
    tags = {"status": ended.status, "reason": ended.reason[:_LONGEST_VALUE], "root": run.root}
    result = ended.evaluation if ended.status != "unchanged" else None
    if result:
        tags |= {"model": result.model, "dataset": result.dataset}
    place = known.experiment_id if known else client.create_experiment(experiment)
    id = client.create_run(place, started, tags, run.id).info.run_id
    settings = {"source": ended.source, **ended.settings}
    client.log_batch(
        id,
        [
            Metric(key, value, started, 0)
            for key, value in result or ()
            if isinstance(value, int | float)
        ],
        [Param(key, str(value)[:_LONGEST_VALUE]) for key, value in settings.items()],
    )
    if result:
        with tempfile.TemporaryDirectory(prefix="shardline-") as scratch:
            data = [ended.dataset.report] if ended.dataset else []
            for report in (result.report, result.predictions, *data):
                Path(scratch, Path(report).name).write_bytes(storage.read(report))
            _write_model(models.read(run.root, result.model), f"{scratch}/model")
            client.log_artifacts(id, scratch)
    client.set_terminated(id, "FAILED" if ended.error else "FINISHED")


def _write_model(model: models.Model, folder: str) -> None:
    """Writes the model into a folder that `Classifier.load` and `shardline serve` can load."""
    extras, files = storage.join(folder, models.LITE_FOLDER), model.lite_files()
    for name, path in files.items():
        storage.write(storage.join(extras, name), storage.read(path))
    for file in () if files else storage.walk(saved := model.path(models.SAVED_MODEL)):
        storage.write(storage.join(folder, file.name), storage.read(storage.join(saved, file.name)))
    store.write(extras, models.DESCRIPTION_FILE, model.description)

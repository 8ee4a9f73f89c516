"""Configures, runs and cancels a Beam job on Dataflow."""

import json
import os
import posixpath
import threading
from typing import Any

from apache_beam.runners.runner import PipelineState

from shardline import storage
from shardline.base import progress, signals
from shardline.base.errors import InputError, ShardlineError
from shardline.cloud.vertex import UNPRIVILEGED_VARIABLE, dataflow_image
from shardline.records.runs import DataflowJob
from shardline.settings import Settings

THREADS_PER_TASK = 2
"""The threads of each task. A worker runs one Python process per core, each with one task."""

_POLL_SECONDS = 10


def flags(kind: str, folder: str, tasks: int, settings: Settings) -> list[str]:
    """Returns Beam's options for a Dataflow job of `tasks` tasks, whose work folder is `folder`."""
    vertex = settings.vertex
    needed = {
        "vertex.project": vertex.project,
        "vertex.region": vertex.region,
        "images.cpu": settings.images.cpu,
    }
    if missing := [key for key, value in needed.items() if not value]:
        raise InputError(f"Dataflow needs these settings: {', '.join(missing)}.")
    labels = {
        **json.loads(os.environ.get("VERTEX_AI_PIPELINES_RUN_LABELS") or "{}"),
        **vertex.labels,
    }
    disk = settings.resources.shard.disk_gb
    options = {
        "runner": "DataflowRunner",
        "project": vertex.project,
        "region": vertex.region,
        # The folder is new for each attempt, so a retry never clashes with a job that still runs.
        "job_name": f"{vertex.name}-{kind}-{posixpath.basename(folder)}",
        "temp_location": storage.join(folder, "dataflow"),
        "sdk_container_image": dataflow_image(settings.images, UNPRIVILEGED_VARIABLE in os.environ),
        "sdk_location": "container",
        "experiments": "enable_portable_runner",
        "disk_size_gb": 50 if disk == "auto" else disk,
        "number_of_worker_harness_threads": 1,
        "max_num_workers": min(tasks, 100),
        "service_account_email": vertex.service_account,
        "network": vertex.network.rpartition("/")[2],
        "subnetwork": vertex.subnetwork,
        "dataflow_kms_key": vertex.encryption_key,
    }
    return [
        *(f"--{name}={value}" for name, value in options.items() if value),
        *(f"--labels={key}={value}" for key, value in labels.items()),
        *settings.beam.options,
    ]


def run(pipeline: Any, settings: Settings) -> DataflowJob:
    """Runs a Beam pipeline on Dataflow, waits for it to finish, and returns the job's links.

    SIGTERM or Ctrl-C cancels the job. Beam installs no signal handler, so a cancelled step would
    otherwise leave its job running.
    """
    project, region = settings.vertex.project, settings.vertex.region
    stop = threading.Event()
    with signals.on_stop(stop.set):
        result = pipeline.run()
        id = result.job_id()
        links = DataflowJob(
            console=f"https://console.cloud.google.com/dataflow/jobs/{region}/{id}?project={project}",
            uri=f"https://dataflow.googleapis.com/v1b3/projects/{project}/locations/{region}/jobs/{id}",
        )
        progress.say(f"Dataflow job: {links.console}")
        while not PipelineState.is_terminal(state := result.state):
            if stop.wait(_POLL_SECONDS):
                result.cancel()
                raise ShardlineError(
                    "Stopped; the Dataflow job is cancelled. Its finished tasks are kept."
                )
    if state != PipelineState.DONE:
        raise ShardlineError(f"The Dataflow job ended {state}. Its log is at {links.console}")
    return links

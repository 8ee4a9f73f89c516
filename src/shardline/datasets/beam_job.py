"""Runs a job as a Beam pipeline, whose graph is the same for ten images and for ten million."""

import json
import re
from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from shardline import storage
from shardline.base.errors import InputError, ShardlineError, require_extra
from shardline.cloud import dataflow
from shardline.datasets.job import Job
from shardline.records.base import Failure
from shardline.records.runs import DataflowJob
from shardline.settings import Settings

_LANES = 64
"""The number of elements in the first step. Some runners, such as Dask, use no more partitions."""
_UNLISTED = {"DaskRunner": "apache_beam.runners.dask.dask_runner.DaskRunner"}
"""Runners that Beam knows only by their full name."""
_FAILURE = "shardline-failure:"


def _task_numbers(lane: int, count: int) -> Iterable[int]:
    return range(lane, count, _LANES)


def _run_task(task: int, job: Any) -> None:
    """Runs one task of a `Job`, which is typed `Any` because Beam cannot type-check a protocol."""
    try:
        job.run(task)
    except (OSError, ShardlineError) as error:
        # Runners pass on only an exception's text, inside their own. Hexadecimal survives that.
        packed = json.dumps(Failure.from_error(error).model_dump()).encode().hex()
        raise RuntimeError(f"{error} {_FAILURE}{packed}") from error


def build(job: Job, flags: list[str]) -> beam.Pipeline:
    """Returns the Beam pipeline for a job, without starting it."""
    try:
        pipeline = beam.Pipeline(options=PipelineOptions(flags))
    except (ValueError, ImportError) as error:
        raise InputError(f"Beam refuses beam.runner or beam.options: {error}") from error
    _ = (
        pipeline
        | "Start" >> beam.Create(range(_LANES), reshuffle=False)
        | "List tasks" >> beam.FlatMap(_task_numbers, job.tasks)
        | "Spread tasks" >> beam.Reshuffle()
        | f"Run {job.kind} tasks" >> beam.Map(_run_task, job)
    )
    return pipeline


def run(job: Job, name: str, settings: Settings) -> list[DataflowJob]:
    """Runs a job to completion on the Beam runner `name`. Returns its Dataflow links, if any."""
    if name == "dataflow":
        require_extra("vertex")
        job = job.with_threads(dataflow.THREADS_PER_TASK)
        return [dataflow.run(build(job, dataflow_flags(job, settings)), settings)]
    flags = [f"--runner={_UNLISTED.get(name, name)}"]
    if name in ("local", "DirectRunner"):
        flags = ["--runner=FnApiRunner"]  # DirectRunner would try to download the Prism binary.
    try:
        build(job, [*flags, *settings.beam.options]).run().wait_until_finish()
    except RuntimeError as error:
        if packed := re.search(f"{_FAILURE}([0-9a-f]+)", str(error)):
            raise Failure(**json.loads(bytes.fromhex(packed[1]))).as_error() from error
        raise
    return []


def dataflow_flags(job: Job, settings: Settings) -> list[str]:
    """Returns Beam's options for running this job on Dataflow."""
    flags = dataflow.flags(job.kind, storage.join(job.root, job.folder), job.tasks, settings)
    if not all(map(storage.is_on_google, job.places)):
        raise InputError(
            "Dataflow's workers cannot read this machine; give every path as a gs:// URI."
        )
    return flags

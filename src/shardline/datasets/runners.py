"""Where a shard job runs."""

from shardline import machine
from shardline.datasets import worker
from shardline.records.runs import DataflowJob
from shardline.settings import Settings

_TOP_UP = 2000
"""Beam takes about as long to start as this many photos take to shard."""


def choose(job: worker.Job, settings: Settings) -> str:
    """`local`, `dataflow`, or the name of one of Beam's other runners."""
    name = settings.beam.runner
    if name.lower() in ("dataflow", "dataflowrunner") or (
        name == "auto" and settings.vertex.enabled
    ):
        # Dataflow's workers take minutes to start.
        return "dataflow" if job.images >= settings.beam.min_images else "local"
    return "local" if name in ("auto", "DirectRunner") else name


def run(job: worker.Job, settings: Settings, is_top_up: bool) -> list[DataflowJob]:
    """Waits for the job. Returns the links to it, if it ran on Dataflow."""
    name = choose(job, settings)
    if name == "local" and is_top_up and job.images <= _TOP_UP and not settings.beam.options:
        for task in range(job.tasks):
            worker.run_task(task, job)
        return []
    with machine.importing():
        from shardline.datasets import beam_job

    return beam_job.run(job, name, settings)

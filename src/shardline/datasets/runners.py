"""Where a job runs: on this machine, or through Beam."""

from shardline import machine
from shardline.datasets import local_runner
from shardline.datasets.jobs import Job
from shardline.records.runs import DataflowJob
from shardline.settings import Settings


def choose(job: Job, settings: Settings) -> str:
    """`local`, `dataflow`, or the name of one of Beam's other runners."""
    name = settings.beam.runner
    if name.lower() in ("dataflow", "dataflowrunner") or (
        name == "auto" and settings.vertex.enabled
    ):
        # Dataflow's workers take minutes to start.
        return "dataflow" if job.images >= settings.beam.min_images else "local"
    return "local" if name == "auto" else name


def run(job: Job, settings: Settings) -> list[DataflowJob]:
    """Waits for the job. Returns the links to it, if it ran on Dataflow."""
    name = choose(job, settings)
    if name == "local" and not settings.beam.options:
        local_runner.run(job)
        return []
    with machine.importing():
        from shardline.datasets import beam_job

    return beam_job.run(job, name, settings)

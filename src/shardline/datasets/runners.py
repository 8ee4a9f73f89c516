"""Where a job of numbered tasks runs: sharding, or predicting."""

from typing import ClassVar, Protocol, Self

from shardline import machine
from shardline.records.runs import DataflowJob
from shardline.settings import Settings


class Job(Protocol):
    """Each task reads what it needs from files, so that only its number travels."""

    kind: ClassVar[str]

    @property
    def root(self) -> str:
        """Where it writes."""

    @property
    def folder(self) -> str:
        """Of this attempt, relative to that."""

    @property
    def places(self) -> tuple[str, ...]:
        """The folders that its workers must reach."""

    @property
    def tasks(self) -> int:
        """How many there are."""

    @property
    def images(self) -> int:
        """In all of them."""

    @property
    def is_mostly_python(self) -> bool:
        """If so, processes pay where threads would not."""

    def with_threads(self, threads: int) -> Self:
        """For each task."""

    def run(self, task: int) -> None:
        """Does one task. Doing it twice is harmless."""


def choose(job: Job, settings: Settings) -> str:
    """`local`, `dataflow`, or the name of one of Beam's other runners."""
    name = settings.beam.runner
    if name.lower() in ("dataflow", "dataflowrunner") or (
        name == "auto" and settings.vertex.enabled
    ):
        # Dataflow's workers take minutes to start.
        return "dataflow" if job.images >= settings.beam.min_images else "local"
    return "local" if name in ("auto", "DirectRunner") else name


def run(job: Job, settings: Settings, is_light: bool) -> list[DataflowJob]:
    """Waits for the job. Returns the links to it, if it ran on Dataflow.

    `is_light` if on one machine Beam would add nothing but the time that it takes to start.
    """
    name = choose(job, settings)
    if name == "local" and is_light and not settings.beam.options:
        for task in range(job.tasks):
            job.run(task)
        return []
    with machine.importing():
        from shardline.datasets import beam_job

    return beam_job.run(job, name, settings)

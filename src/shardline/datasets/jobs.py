"""A job of numbered tasks, such as sharding or predicting, and running it here or through Beam."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import ClassVar, Protocol, Self

from shardline.base import machine, signals
from shardline.base.errors import ShardlineError
from shardline.records.base import Failure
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
    def most_threads(self) -> int:
        """That one process can keep busy. A machine with more cores runs several processes."""

    def with_threads(self, threads: int) -> Self:
        """For each task."""

    def run(self, task: int) -> None:
        """Does one task. Doing it twice is harmless."""


def choose_runner(job: Job, settings: Settings) -> str:
    """`local`, `dataflow`, or the name of one of Beam's other runners."""
    name = settings.beam.runner
    if name.lower() in ("dataflow", "dataflowrunner") or (
        name == "auto" and settings.vertex.enabled
    ):
        # Dataflow's workers take minutes to start.
        return "dataflow" if job.images >= settings.beam.min_images else "local"
    return "local" if name == "auto" else name


def stays_here(job: Job, settings: Settings) -> bool:
    """Whether it runs on this machine, without Beam."""
    return choose_runner(job, settings) == "local" and not settings.beam.options


def run(job: Job, settings: Settings) -> list[DataflowJob]:
    """Waits for the job. Returns the links to it, if it ran on Dataflow."""
    if stays_here(job, settings):
        run_here(job)
        return []
    with machine.importing():
        from shardline.datasets import beam_job

    return beam_job.run(job, choose_runner(job, settings), settings)


def run_here(job: Job) -> None:
    """Waits for the job."""
    processes = min(job.tasks, math.ceil(machine.cores() / job.most_threads))
    if processes > 1:
        _run_in_processes(job.with_threads(math.ceil(machine.cores() / processes)), processes)
    else:
        for task in range(job.tasks):
            job.run(task)


def _run_in_processes(job: Job, processes: int) -> None:
    others = set(multiprocessing.active_children())
    afresh = multiprocessing.get_context("spawn")  # A fork would copy locks that threads hold.
    with ProcessPoolExecutor(processes, afresh, signals.stop_with, (os.getpid(),)) as pool:
        try:
            for failure in filter(None, pool.map(partial(_run_task, job), range(job.tasks))):
                raise failure.as_error()
        except BrokenProcessPool:
            raise ShardlineError(
                f"A process of the {job.kind} job was killed, perhaps for lack of memory. "
                "The same command goes on from the tasks that were finished."
            ) from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()  # Or leaving the pool would wait for their tasks.
            raise


def _run_task(job: Job, task: int) -> Failure | None:
    try:
        job.run(task)
    except (OSError, ShardlineError) as error:
        return Failure.from_error(error)
    return None

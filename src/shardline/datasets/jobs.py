"""Runs a job, such as sharding or predicting, on this machine or through Beam."""

import contextlib
import math
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextvars import ContextVar
from functools import partial

from shardline.base import machine, signals
from shardline.base.errors import ShardlineError
from shardline.datasets.job import Job
from shardline.records.base import Failure
from shardline.records.runs import DataflowJob
from shardline.settings import Settings


def choose_runner(job: Job, settings: Settings) -> str:
    """Returns where a job runs: `local`, `dataflow`, or the name of another Beam runner."""
    name = settings.beam.runner
    if name.lower() in ("dataflow", "dataflowrunner") or (
        name == "auto" and settings.vertex.enabled
    ):
        # Dataflow's workers take minutes to start.
        return "dataflow" if job.images >= settings.beam.min_images else "local"
    return "local" if name == "auto" else name


def stays_here(job: Job, settings: Settings) -> bool:
    """Returns whether a job runs on this machine, without Beam."""
    return choose_runner(job, settings) == "local" and not settings.beam.options


def run(job: Job, settings: Settings) -> list[DataflowJob]:
    """Runs a job to completion, here or through Beam. Returns its Dataflow links, if any."""
    if stays_here(job, settings):
        run_here(job)
        return []
    with machine.importing():
        from shardline.datasets import beam_job

    return beam_job.run(job, choose_runner(job, settings), settings)


def run_here(job: Job) -> None:
    """Runs a job to completion on this machine, in several processes if that is faster."""
    processes = min(job.tasks, math.ceil(machine.cores() / job.most_threads))
    if processes > 1:
        _run_in_processes(job.with_threads(math.ceil(machine.cores() / processes)), processes)
    else:
        for task in range(job.tasks):
            job.run(task)


_pools: ContextVar[dict[int, ProcessPoolExecutor] | None] = ContextVar("pools", default=None)
"""The process pool that was last used, keyed by its number of processes."""


@contextlib.contextmanager
def keeping_processes() -> Iterator[dict[int, ProcessPoolExecutor]]:
    """Lets the jobs within the block share worker processes, which take half a second to start."""
    if (pools := _pools.get()) is not None:
        yield pools
        return
    others, token = set(multiprocessing.active_children()), _pools.set(pools := {})
    try:
        yield pools
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others if pools else ():
            worker.terminate()  # Otherwise the pool's shutdown would wait for running tasks.
        raise
    finally:
        _pools.reset(token)
        for pool in pools.values():
            pool.shutdown()


def _run_in_processes(job: Job, processes: int) -> None:
    context = multiprocessing.get_context("spawn")  # A fork would copy locks that threads hold.
    with keeping_processes() as pools:
        if processes not in pools:
            while pools:
                pools.popitem()[1].shutdown()
            pools[processes] = ProcessPoolExecutor(processes, context, _set_up, (os.getpid(),))
        pool = pools[processes]
        try:
            for failure in filter(None, pool.map(partial(_run_task, job), range(job.tasks))):
                raise failure.as_error()
        except BrokenProcessPool:
            raise ShardlineError(
                f"A process of the {job.kind} job was killed, perhaps for lack of memory. "
                "The same command goes on from the tasks that were finished."
            ) from None


def _set_up(parent: int) -> None:
    signals.stop_with(parent)
    machine.collect_garbage_rarely()


def _run_task(job: Job, task: int) -> Failure | None:
    try:
        job.run(task)
    except (OSError, ShardlineError) as error:
        return Failure.from_error(error)
    return None

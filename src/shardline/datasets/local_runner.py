"""Runs a job's tasks on this machine, where Beam would add only its start-up and its memory."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from shardline import machine, signals
from shardline.datasets.jobs import Job
from shardline.errors import ShardlineError
from shardline.records.base import Failure


def run(job: Job) -> None:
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

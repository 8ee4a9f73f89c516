"""A large job on one machine runs in several processes, without Beam."""

import multiprocessing
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from user_jobs import Chores

from shardline import InputError, ShardlineError
from shardline.base import machine
from shardline.datasets import jobs
from tests import helpers

pytestmark = pytest.mark.skipif(machine.cores() < 2, reason="one core runs one process")


@pytest.mark.slow
def test_processes_write_the_dataset_that_beam_does(tmp_path):
    rng, source = np.random.default_rng(0), tmp_path / "source"
    for number in range(5_000):
        pixels = rng.integers(256, size=(4, 4), dtype=np.uint8)
        helpers.put(source / f"{number % 3}/{number}.png", helpers.encode(pixels))
    helpers.put(source / "0/half.png", helpers.picture(0)[:80])
    ours = helpers.shard(source, tmp_path / "a")
    by_beam = helpers.shard(source, tmp_path / "b", {"beam.runner": "DirectRunner"})
    assert ours["counts"]["written"] == 5_000
    assert ours["counts"]["rejected"] == 1
    shards = [
        {file.name: file.read_bytes() for file in (tmp_path / name).glob("shards/*/*.tfrecord")}
        for name in "ab"
    ]
    assert ours["id"] == by_beam["id"]
    assert len(shards[0]) > 2
    assert shards[0] == shards[1]


@pytest.mark.parametrize(
    ("behaviour", "error", "message"),
    [("fail", InputError, "first task cannot"), ("die", ShardlineError, "chores job was killed")],
)
def test_a_task_that_fails_or_dies_ends_the_others(tmp_path, behaviour, error, message):
    with pytest.raises(error, match=message):
        jobs.run_here(Chores(str(tmp_path), behaviour))
    assert multiprocessing.active_children() == []


def test_the_jobs_of_one_block_share_their_processes(tmp_path):
    with jobs.keeping_processes():
        jobs.run_here(Chores(str(tmp_path), "end"))
        workers = multiprocessing.active_children()
        jobs.run_here(Chores(str(tmp_path), "end"))
        assert workers
        assert all(worker.is_alive() for worker in workers)
        pids = {worker.pid for worker in multiprocessing.active_children()}
    assert {int(file.name.partition("-")[2]) for file in tmp_path.iterdir()} <= pids
    assert multiprocessing.active_children() == []


def test_workers_do_not_outlive_a_killed_command(tmp_path):
    script = f"""
from shardline.datasets import jobs
from user_jobs import Chores
jobs.run_here(Chores({str(tmp_path)!r}))
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as command:
        while len(begun := list(tmp_path.iterdir())) < 2:
            assert command.poll() is None
            time.sleep(0.05)
        workers = [psutil.Process(int(file.name.partition("-")[2])) for file in begun]
        command.kill()
    assert helpers.still_running(workers) == []

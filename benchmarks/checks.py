"""Behaviour that only real timings and real memory can show."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np

from benchmarks import photos
from benchmarks.harness import SHARDLINE, Setup, measure

CAP = 1_500_000_000


def verdicts(setup: Setup) -> None:
    root = setup.sharded(photos.flowers(setup.data, setup.work / "flowers", 3600))
    starved = [
        "model.name=examples.own_model.my_models:small",
        "train.cache=none",
        "train.parallelism=1",
    ]
    for expected, settings in (
        ("input-bound", starved),
        ("compute-bound", ["model.name=squeezenet"]),
    ):
        flags = [f"--set={setting}" for setting in settings]
        result = json.loads(
            measure([*SHARDLINE, "profile", "--root", root, "--seconds=1", "--json", *flags]).output
        )
        print(
            f"{' '.join(settings)}: {result['verdict']}, "
            f"{result['input_bound']:.0%} on input, {result['recommended']}"
        )
        assert result["verdict"] == expected


def memory_cap(setup: Setup) -> None:
    """Needs the superuser, to make a control group below this process's own."""
    source = setup.work / "noise"
    if not (setup.work / "noise-root").exists():
        for number in range(9000):  # Noise does not compress, so these are 1.8 GB as shards too.
            (source / str(number % 2)).mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(number).integers(0, 256, (256, 256, 3), np.uint8)
            cv2.imwrite(str(source / f"{number % 2}/{number}.png"), pixels)
    root = setup.sharded(source, "--set=data.test=0.01", "--set=data.validation=0.01")
    shutil.rmtree(source, ignore_errors=True)
    size = sum(shard.stat().st_size for shard in root.glob("shards/*/train-*.tfrecord"))

    groups = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    own, limit = (
        (f"memory{groups['memory']}", "memory.limit_in_bytes")
        if "memory" in groups
        else (f".{groups['']}", "memory.max")
    )
    group = Path("/sys/fs/cgroup", own, f"shardline-{os.getpid()}")
    group.mkdir()
    try:
        (group / limit).write_text(str(CAP))
        inside = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
        train = [
            "train",
            "--root",
            root,
            "--force",
            "--json",
            "--set=model.name=convnet",
            "--set=train.epochs=1",
        ]
        measured = measure([*inside, *SHARDLINE, *train])
    finally:
        group.rmdir()
    print(
        f"{json.loads(measured.output)['steps']} steps on {size / 1e9:.2f} GB of shards "
        f"under a cap of {CAP / 1e9} GB; peak resident {measured.peak_bytes / 1e9:.2f} GB"
    )

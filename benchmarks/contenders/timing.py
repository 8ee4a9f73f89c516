"""Shared by the contenders, some of which run in an environment without Shardline."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

SIZE, BATCH = 224, 64


def report_rate(batches: Iterator[object], warm_up: int, seconds: float = 3.0) -> None:
    """Prints images per second over endless batches, after `warm_up` of them."""
    for _ in range(warm_up):
        next(batches)
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        next(batches)
        count += BATCH
    print(json.dumps({"rate": count / elapsed}))


def train_shards(root: str) -> list[str]:
    (manifest,) = Path(root).glob("datasets/*/manifest.json")
    shards = json.loads(manifest.read_text())["shards"]
    return [f"{root}/{shard['path']}" for shard in shards if shard["split"] == "train"]

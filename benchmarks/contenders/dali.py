"""NVIDIA DALI on the CPU, reading Shardline's shards: python -m ... ROOT THREADS

It does our work: it decodes only the crop, enlarges images that are too small, and flips.
"""

import itertools
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

from nvidia.dali import fn, math, pipeline_def, tfrecord, types

from benchmarks.contenders.timing import BATCH, SIZE, report_rate, train_shards


def write_index(shard: str, folder: str) -> str:
    data, at, lines = Path(shard).read_bytes(), 0, []
    while at < len(data):
        size = 16 + struct.unpack_from("<Q", data, at)[0]
        lines.append(f"{at} {size}\n")
        at += size
    index = Path(folder, Path(shard).name)
    index.write_text("".join(lines))
    return str(index)


def crops(shards: list[str], indexes: list[str]) -> Any:
    numbers = ("image/height", "image/width", "image/class/label")
    features = {key: tfrecord.FixedLenFeature([], tfrecord.int64, 0) for key in numbers}
    features["image/encoded"] = tfrecord.FixedLenFeature((), tfrecord.string, "")
    record = fn.readers.tfrecord(
        path=shards, index_path=indexes, features=features, random_shuffle=True
    )
    sides = fn.cast(fn.stack(record["image/height"], record["image/width"]), dtype=types.FLOAT)
    side = math.min(fn.reductions.min(sides), float(SIZE))
    corner = math.floor(fn.random.uniform(range=(0, 1), shape=[2]) * (sides - side))
    images = fn.decoders.image_slice(
        record["image/encoded"],
        corner,
        fn.stack(side, side),
        axis_names="HW",
        normalized_anchor=False,
        normalized_shape=False,
        device="cpu",
    )
    if side < SIZE:
        images = fn.resize(images, size=(SIZE, SIZE), antialias=False)
    return fn.flip(images, horizontal=fn.random.coin_flip()), record["image/class/label"]


if __name__ == "__main__":
    shards = train_shards(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        define = pipeline_def(
            crops,
            enable_conditionals=True,
            batch_size=BATCH,
            num_threads=int(sys.argv[2]),
            device_id=None,
        )
        pipeline = define(shards, [write_index(shard, folder) for shard in shards])
        report_rate((pipeline.run() for _ in itertools.count()), 20)

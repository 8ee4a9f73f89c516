"""From shards to batches, and from batches to training steps."""

import contextlib
import os
import tempfile
import unittest.mock
from functools import partial
from pathlib import Path

from benchmarks import photos
from benchmarks.harness import Setup, contender, measure, race, ratio
from shardline import storage
from shardline.base import machine

BASELINE, LIMIT = "+ parallel map", "Limit: decoding alone"
ABLATION = {
    "Naive: one record at a time, full decode, float32": "0",
    "+ prefetch": "1",
    "+ parallel interleave": "2",
    BASELINE: "3",
    "+ vectorised parsing": "4",
    '+ fused decode and crop, uint8 (cache="none")': "none",
    '+ cache (cache="auto")': "auto",
}


def feed(setup: Setup) -> None:
    root = setup.sharded(photos.flowers(setup.data, setup.work / "flowers", 3600))
    ours = {
        name: partial(measure, contender("feeds", stage, root)) for name, stage in ABLATION.items()
    }
    dali = {
        f"DALI on CPU, {threads} threads": partial(
            measure, contender("dali", root, threads, python=setup.peer("dali") / "python")
        )
        for threads in (machine.cores(), 2 * machine.cores())
    }
    limit = {LIMIT: partial(measure, contender("feeds", "decode", root))}
    rates = race("Feed", "images/s", setup.rounds, ours | dali | limit)
    *_, uncached, cached = (rates[name] for name in ABLATION)
    best = max(rates[name] for name in dali)
    ratio("Uncached against parallel reads, full decode, float32", uncached / rates[BASELINE])
    ratio("Uncached against decoding alone", uncached / rates[LIMIT])
    ratio("Uncached against DALI", uncached / best)
    ratio("Cached against DALI", cached / best)
    _chart(
        setup.work / "ablation.svg", {name: rates[name] for name in ABLATION}, "images per second"
    )


def _chart(path: Path, rates: dict[str, float], unit: str) -> None:
    rows = []
    for row, (name, rate) in enumerate(rates.items()):
        y, width = 30 + 26 * row, 340 * rate / max(rates.values())
        rows.append(
            f'<text x="330" y="{y + 14}" text-anchor="end">{name}</text>'
            f'<rect x="340" y="{y}" width="{width:.0f}" height="19" rx="3" fill="#2563eb"/>'
            f'<text x="{346 + width:.0f}" y="{y + 14}">{rate:,.0f}</text>\n'
        )
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {36 + 26 * len(rows)}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        f'<text x="340" y="18">{unit}</text>\n{"".join(rows)}</svg>\n'
    )
    print(f"Chart: {path}")


def remote(setup: Setup) -> None:
    from tests.fakes.gcs import FakeStorage

    source = photos.flowers(setup.data, setup.work / "flowers", 3600)
    local_root = setup.sharded(source)
    with tempfile.TemporaryDirectory() as scratch, FakeStorage(Path(scratch)) as bucket:
        os.environ["STORAGE_EMULATOR_HOST"] = bucket.url
        root, files = bucket.upload(local_root, "root"), bucket.upload(source / "daisy", "photos")
        bucket.latency = 0.05
        commands = {
            'Shardline, cache="none"': contender("feeds", "none", root),
            "Files through a parallel map, AUTOTUNE": contender("feeds", "files", root, files),
            "The same with 32 threads": contender("feeds", "files", root, files, 32),
        }
        contenders = {
            name: partial(measure, command, bucket.environment)
            for name, command in commands.items()
        }
        ours, *theirs = race(
            "Emulator, 50 ms per request", "images/s", setup.rounds, contenders
        ).values()
        del os.environ["STORAGE_EMULATOR_HOST"]
    ratio("Against files one by one, the faster", ours / max(theirs))


def stores(setup: Setup) -> None:
    """The same shards with no cache, from both kinds of bucket. It needs `minio` on the PATH."""
    from tests.fakes import minio
    from tests.fakes.gcs import FakeStorage

    root = setup.sharded(photos.flowers(setup.data, setup.work / "flowers", 3600))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        google, url = (
            stack.enter_context(FakeStorage(scratch)),
            stack.enter_context(minio.running(scratch)),
        )
        front = stack.enter_context(minio.Front(url))
        variables = google.environment | minio.environment(front.url)
        stack.enter_context(unittest.mock.patch.dict(os.environ, variables))
        minio.client(url).create_bucket(Bucket="bucket")
        for file in storage.walk(str(root)):
            for scheme in storage.SCHEMES:
                storage.write(f"{scheme}bucket/{file.name}", (root / file.name).read_bytes())
        google.latency = front.latency = 0.05
        places = {"A local disk": root, "gs://": "gs://bucket", "s3://": "s3://bucket"}
        contenders = {
            name: partial(measure, contender("feeds", "none", place))
            for name, place in places.items()
        }
        rates = race("50 ms per request", "images/s", setup.rounds, contenders)
    ratio("s3:// against gs://", rates["s3://"] / rates["gs://"])


def steps(setup: Setup) -> None:
    root = setup.sharded(
        photos.mnist(setup.data, setup.work / "mnist1", 1), "--set=data.image_size=28"
    )
    for engine in ("tensorflow", "jax"):

        def on_engine(*words: object, engine: str = engine) -> partial:
            return partial(measure, contender("training", root, *words), {"KERAS_BACKEND": engine})

        jit = "jit" if engine == "jax" else "no"
        contenders = {
            "Shardline, auto": on_engine("shardline", "auto"),
            "Shardline, 1 per execution": on_engine("shardline", 1),
            # These divide an epoch.
            **{f"Keras fit, {n} per execution": on_engine("keras", n, jit) for n in (1, 47, 423)},
        }
        if engine == "tensorflow":
            contenders["Keras fit, 423 per execution, XLA"] = on_engine("keras", 423, "jit")
        rates = race(f"Small dense model, {engine}", "steps/s", setup.rounds, contenders)
        _chart(setup.work / f"steps-{engine}.svg", rates, "steps per second")
        ours, _, single, *others = rates.values()
        ratio("Against Keras at 1 step per execution", ours / single)
        ratio("Against Keras at its best", ours / max(single, *others))

"""The champion in production: do all routes agree, what does the server cost, does drift show?"""

import contextlib
import csv
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

import shardline
from benchmarks import photos
from benchmarks.accuracy import command_json, labelled, write_labels
from benchmarks.auditing import features_in, trained_on_tiles, with_features
from benchmarks.harness import SHARDLINE, Setup, contender, measure
from shardline.evaluation.drift import compare_samples, reference_for
from shardline.records.evaluations import DRIFT_FALSE_ALARMS
from shardline.registry import champion, models
from shardline.serving import loading
from shardline.steps import promoting

CLIENTS = 8


def _promoted(setup: Setup) -> tuple[Path, list[Path]]:
    """The default model on the flowers, and the original files of its test images."""
    source, root = setup.data / "flowers", setup.work / "scored"
    predictions = command_json("run", source, "--root", root)["evaluation"]["predictions"]
    return root, [
        source / row["path"] for row in csv.DictReader(Path(predictions).read_text().splitlines())
    ]


@contextlib.contextmanager
def _started(command, photo: bytes):
    """Yields a client, the process, and the seconds until its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began, words = time.perf_counter(), [*map(str, command), "--port", str(port)]
    process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120
        ) as client:
            while process.poll() is None:
                with contextlib.suppress(httpx.ConnectError):
                    client.post("/predict", content=photo).raise_for_status()
                    break
                time.sleep(0.05)
            yield client, process, time.perf_counter() - began
    finally:
        process.terminate()
        process.wait()


def routes(setup: Setup) -> None:
    """Each against the SavedModel, from the original files."""
    root, files = _promoted(setup)
    saved = command_json("export", "--root", root)["saved_model"]
    expected = json.loads(measure(contender("served_labels", saved, *files)).output)

    def show(route: str, labels: list[str]) -> None:
        alike = sum(ours == theirs for ours, theirs in zip(labels, expected, strict=True))
        print(f"| {route} | {alike} of {len(files)} |", flush=True)

    print("\n| Route | Labels alike |\n|---|--:|")
    show("predict", [answer["label"] for answer in command_json("predict", *files, "--root", root)])
    show("Classifier", [answer.label for answer in shardline.Classifier.load(root).predict(files)])
    with _started([*SHARDLINE, "serve", "--root", root], files[0].read_bytes()) as (client, *_):
        asking = contender(
            "kserve_client", client.base_url, *files, python=setup.peer("kserve") / "python"
        )
        show("serve, from KServe's client", json.loads(measure(asking).output))
    for name in ("model.tflite", "model.onnx"):
        result = command_json("export", "--root", root, "-o", setup.work / name)
        size = f"{result['bytes'] / 1e6:.0f} MB"
        print(f"| {name}, {size}, by its own check | {result['agreement']:.1%} |")
        example = Path(__file__).parents[1] / "examples/run_export.py"
        lines = measure([sys.executable, example, result["path"], *files]).output.splitlines()
        show(f"{name}, through the example", [json.loads(line)["labels"][0] for line in lines])


def server(setup: Setup) -> None:
    """Eight clients upload one photo at a time. They share the cores with the server.

    The photos are sent three times over. Neither server caches answers, but both are slower in the
    first pass, while they start threads and allocate memory.
    """
    root, files = _promoted(setup)
    bodies = [file.read_bytes() for file in files]
    python = setup.peer("pytorch") / "python"
    commands = {
        "shardline serve": [*SHARDLINE, "serve", "--root", root],
        "FastAPI round the script's model": contender("fastapi_wrapper", python=python),
    }
    print("\n| Server | Requests/s, first pass | After that | MB | First answer, s |")
    print("|---|--:|--:|--:|--:|")
    for name, command in [*commands.items()] * setup.rounds:
        with _started(command, bodies[0]) as (client, process, seconds):
            first, later = _request_rate(client, bodies), _request_rate(client, 2 * bodies)
            memory = process.memory_info().rss / 1e6
        print(f"| {name} | {first:.1f} | {later:.1f} | {memory:,.0f} | {seconds:.1f} |", flush=True)
    _champion_changes(root, bodies)


def _request_rate(client: httpx.Client, bodies: list[bytes]) -> float:
    with ThreadPoolExecutor(CLIENTS) as pool:
        began = time.perf_counter()
        for response in pool.map(lambda body: client.post("/predict", content=body), bodies):
            response.raise_for_status()
        return len(bodies) / (time.perf_counter() - began)


def _champion_changes(root: Path, bodies: list[bytes]) -> None:
    first = champion.current(str(root)).model
    other = command_json("train", "--root", root, "--set=review.precision=0.99")["model"]
    is_over = threading.Event()
    with (
        _started([*SHARDLINE, "serve", "--root", root], bodies[0]) as (client, process, _),
        ThreadPoolExecutor(4) as pool,
    ):

        def ask() -> list[int]:
            wanted = itertools.takewhile(lambda _: not is_over.is_set(), itertools.cycle(bodies))
            return [client.post("/predict", content=body).status_code for body in wanted]

        load = [pool.submit(ask) for _ in range(4)]
        for model in [other, first] * 10:
            promoting.promote_by_hand(str(root), model)
            while client.get("/health").json()["model"] != model:
                time.sleep(0.1)
        is_over.set()
        statuses = [status for future in load for status in future.result()]
        memory = process.memory_info().rss / 1e6
    print(
        f"Twenty changes: {statuses.count(200)} of {len(statuses)} answered; then {memory:,.0f} MB."
    )


def bulk(setup: Setup) -> None:
    """`predict --parquet`, with a small convnet."""
    root = trained_on_tiles(setup, 10_000)
    print("\n| Images | Seconds | Peak MB |\n|--:|--:|--:|")
    for count in (10_000, 100_000):
        source = photos.tiles(setup.data, setup.work / f"tiles-{count}", count)
        flags = ["--root", root, "--model", models.load(str(root)).id]
        done = measure(
            [*SHARDLINE, "predict", source, *flags, "--parquet", setup.work / "a.parquet"]
        )
        print(f"| {count:,} | {done.seconds:.0f} | {done.peak_bytes / 1e6:.0f} |", flush=True)


def drift(setup: Setup) -> None:
    """The model's source is 70% of a set. Samples of 100 come from the rest, and the other set."""
    sets, every = labelled(setup), {}
    for name, images in sets.items():
        root = with_features(setup, name)
        command_json(
            "shard",
            write_labels(setup.work / f"{name}.csv", ("path", "label"), images),
            "--root",
            root,
        )
        every[name] = features_in(root)
    print("\n| Model | Alarms on its own source | With a tenth foreign |\n|---|--:|--:|")
    for name, other in itertools.permutations(sets):
        rng, root = np.random.default_rng(0), setup.work / f"{name}-folds"
        kept = [image for image in sets[name] if rng.random() < 0.7]
        table = write_labels(setup.work / f"{name}.csv", ("path", "label"), kept)
        command_json("shard", table, "--root", root, "--set=data.allow_shrink=true")
        model = models.load(str(root), command_json("train", "--root", root)["model"])
        standard = reference_for(model, loading.for_model(model), model.card.features)
        known = features_in(root).images.digests("id")
        unseen = every[name].vectors[~np.isin(every[name].images.digests("id"), known)]
        alarms = dict.fromkeys((0, 10), 0)
        for foreign, _ in itertools.product(alarms, range(100)):
            parts = ((unseen, 100 - foreign), (every[other].vectors, foreign))
            vectors = np.concatenate([rng.choice(rows, n, replace=False) for rows, n in parts])
            tests = compare_samples(
                standard.sample, standard.sample_of(vectors), model.classes, DRIFT_FALSE_ALARMS
            )
            alarms[foreign] += any(test.alarm for test in tests)
        print(f"| {name} | {alarms[0]} of 100 | {alarms[10]} of 100 |", flush=True)

"""What wrong and right `/feedback` does to the served model, and what one feedback costs."""

import contextlib
import io
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks import photos
from benchmarks.accuracy import command_json, labelled, write_labels
from benchmarks.harness import SHARDLINE, Setup
from shardline import Classifier
from shardline.records import logs
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import ImageDecision

SOURCE, SERVED, FRESH, SENT = 600, 300, 300, 200


@contextlib.contextmanager
def _server(root: Path):
    command = [*SHARDLINE, "serve", "--root", str(root), "--port", "0", "--capture"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (line := process.stderr.readline()).startswith("Serving"):
                assert line, "The server did not start"
            url = line.split()[-1].partition("/v1/")[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
                yield client
        finally:
            process.terminate()


def _seen_by(camera: str, path: Path) -> bytes:
    """The same camera as the source's, a slightly greyer one, or a very different one."""
    image = Image.open(path).convert("RGB")
    image.thumbnail((400, 400))
    if camera != "same":
        image = Image.blend(image, Image.new("RGB", image.size, (128,) * 3), 0.2)
    if camera == "other":
        image = ImageEnhance.Color(image.rotate(35, fillcolor=(60,) * 3)).enhance(0)
        image = image.filter(ImageFilter.GaussianBlur(max(image.size) / 70))
    image.save(file := io.BytesIO(), "PNG" if max(image.size) < 64 else "JPEG")
    return file.getvalue()


def _clients(classes: list[str]):
    """By name: the camera, how many labels are sent, and a label from the truth and the answer."""
    rng, (first, second, *_) = np.random.default_rng(0), classes
    following = dict(zip(classes, [*classes[1:], first], strict=True))
    swapped = {first: second, second: first}
    return {
        "Index off by one": ("greyer", SENT, lambda true, _: following[true]),
        "The same, 30 labels": ("greyer", 30, lambda true, _: following[true]),
        "The same, on the source's camera": ("same", SENT, lambda true, _: following[true]),
        "Two classes swapped": ("greyer", SENT, lambda true, _: swapped.get(true, true)),
        "Always one class": ("greyer", SENT, lambda *_: first),
        "Half at random": (
            "greyer",
            SENT,
            lambda true, _: str(rng.choice(classes)) if rng.random() < 0.5 else true,
        ),
        "Right": ("greyer", SENT, lambda true, _: true),
        "Right, corrections only": ("greyer", SERVED, lambda true, said: true != said and true),
        "Right, after a change of camera": ("other", SENT, lambda true, _: true),
    }


def _accuracy(root: Path, model: str, images: list[tuple[bytes, str]]) -> float:
    answers = Classifier.load(root, model).predict([data for data, _ in images])
    return float(np.mean([a.label == true for a, (_, true) in zip(answers, images, strict=True)]))


def _send(root: Path, images: list[tuple[bytes, str]], count: int, label_of) -> None:
    with _server(root) as client:
        answers = [client.post("/predict", content=d).json()["predictions"][0] for d, _ in images]
        for answer, (_, true) in zip(answers[:count], images, strict=False):
            if label := label_of(true, answer["label"]):
                client.post("/feedback", json={"id": answer["id"], "label": label})


def _outcomes(setup: Setup, name: str, images: list[tuple[Path, str]], drip_runs: int = 0) -> None:
    images = [images[at] for at in np.random.default_rng(0).permutation(len(images))]
    table = write_labels(setup.work / f"feedback-{name}.csv", ("path", "label"), images[:SOURCE])
    base, root = setup.work / f"feedback-{name}", setup.work / "feedback-root"
    command_json("run", table, "--root", base)
    champion = Classifier.load(base)
    clients = _clients(champion.classes)

    def taken(camera: str, start: int, count: int) -> list[tuple[bytes, str]]:
        return [(_seen_by(camera, path), true) for path, true in images[start : start + count]]

    def reset() -> None:
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(base, root)

    fresh = {camera: taken(camera, SOURCE, FRESH) for camera in ("same", "greyer", "other")}
    before = {camera: _accuracy(base, champion.id, some) for camera, some in fresh.items()}

    def run_and_print(title: str, camera: str) -> bool:
        ended = command_json("run", table, "--root", root)
        result, waits = ended["evaluation"], ended["evaluation"]["verdict"]["needs_person"]
        counts = result["production"][-1]["overall"]
        after = _accuracy(root, result["model"], fresh[camera])
        print(
            f"| {title} | {before[camera]:.0%} | {after:.0%} | {counts['overturned']} of "
            f"{counts['count']} | {'waits' if waits else ended['status']} |",
            flush=True,
        )
        return ended["status"] == "promoted"

    print(f"\n| {name} | Champion | Challenger | Overturned | Outcome |\n|---|--:|--:|--:|---|")
    for title, (camera, count, label_of) in clients.items():
        reset()
        _send(root, taken(camera, SOURCE + FRESH, SERVED), count, label_of)
        run_and_print(title, camera)
    reset()
    for number in range(drip_runs):
        served = taken("greyer", SOURCE + FRESH + number * SERVED, SERVED)
        _send(root, served, 5, clients["Index off by one"][2])
        if not run_and_print(f"Five wrong labels a run, run {number + 1}", "greyer"):
            break


def _digits(setup: Setup) -> list[tuple[Path, str]]:
    folder = photos.mnist(setup.data, setup.work / "mnist1", 1)
    return [(file, file.parent.name) for file in sorted(folder.rglob("*.png"))]


def feedback_digits(setup: Setup) -> None:
    _outcomes(setup, "Digits", _digits(setup), drip_runs=10)


def feedback_photos(setup: Setup) -> None:
    _outcomes(setup, "Flowers", labelled(setup)["flowers"])


def feedback_cost(setup: Setup) -> None:
    """Milliseconds from request to reply, for 100 feedbacks on logs of several lengths."""
    digits, root = _digits(setup)[::97], setup.work / "feedback-cost"
    table = write_labels(setup.work / "feedback-cost.csv", ("path", "label"), digits)
    shutil.rmtree(root, ignore_errors=True)
    command_json("run", table, "--root", root)
    log = logs.decisions(str(root))
    print("\n| Entries | First, ms | Median, ms | 99th percentile |\n|--:|--:|--:|--:|")
    for length in (0, 20_000, 200_000):
        for number in range(log.length() + 1, length + 1):
            decision = ImageDecision(image=f"{number:032x}", path="", labels=None, source=None)
            log.put(DecisionEntry(number=number, who="old", is_feedback=True, decisions=[decision]))
        command_json("shard", table, "--root", root)  # As a scheduled run would have.
        with _server(root) as client:
            files = [_seen_by("greyer", path) for path, _ in digits[:100]]
            answers = [client.post("/predict", content=d).json()["predictions"][0] for d in files]
            times = []
            for answer in answers:
                started = time.perf_counter()
                reply = client.post("/feedback", json={"id": answer["id"], "label": "0"})
                times.append(1000 * (time.perf_counter() - started))
                assert reply.json()["saved"]
        slow = statistics.quantiles(times, n=100)[-1]
        print(f"| {length:,} | {times[0]:.1f} | {statistics.median(times):.1f} | {slow:.1f} |")

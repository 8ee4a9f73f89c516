"""The browser application, on a root with 100,000 images and a year of runs."""

import contextlib
import csv
import io
import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks import photos
from benchmarks.accuracy import command_json, write_labels
from benchmarks.harness import SHARDLINE, Setup
from shardline.datasets import dataset as datasets
from shardline.records import logs, store
from shardline.records.logs import DecisionEntry
from shardline.records.reviews import ImageDecision
from shardline.registry import history, journal

IMAGES, CLASSES, DAYS, DECISIONS_A_DAY = 100_000, 20, 365, 10
BACKBONE = "--set=model.name=backbone:benchmarks.contenders.wide_pixels:PIXELS"


def made_up(number: int) -> tuple[str, bytes]:
    """One in a hundred is filed under the wrong class."""
    pattern = np.random.default_rng(number % CLASSES).integers(80, 176, (16, 16, 3))
    pixels = pattern + np.random.default_rng(number + CLASSES).integers(-80, 80, pattern.shape)
    Image.fromarray(np.uint8(pixels)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"class {(number + (number % 101 == 0)) % CLASSES}/{number}.png", file.getvalue()


def large_root(setup: Setup) -> Path:
    """One real run, whose records are copied for each day of a year, and decisions on each day."""
    root = setup.work / "year-root"
    if (root / "index.html").exists():
        return root
    source = photos.fill(setup.work / "hundred-thousand", IMAGES, made_up)
    ended = command_json("run", source, "--root", root, BACKBONE, "--set=data.image_size=16")
    run, log = journal.find(str(root), ended["id"]), logs.champions(str(root))
    images = iter(datasets.load(str(root)).images("train"))
    for day in range(1, DAYS):
        then = (datetime.now(UTC) - timedelta(days=DAYS - day)).isoformat(timespec="milliseconds")
        shutil.copytree(root / "runs" / run.id, root / f"runs/day-{day}")
        for step in (step for step in journal.RECORDS if run.result(step)):
            text = json.dumps(store.read_json(str(root), run.file(f"{step.name}.json")))
            moved = json.loads(text.replace(f"runs/{run.id}/", f"runs/day-{day}/"))
            store.write_json(str(root), f"runs/day-{day}/{step.name}.json", moved)
        request = run.request.replace(time=then, number=0)
        store.write(str(root), f"runs/day-{day}/run.json", request)
        log.put(log.read(1).replace(number=day + 1, time=then))
        for number, image in zip(range(DECISIONS_A_DAY), images, strict=False):
            names = [image.label]
            made = ImageDecision(image=image.id, path=image.path, labels=names, source=names)
            entry = DecisionEntry(who="ann", decisions=[made], time=then)
            logs.decisions(str(root)).put(
                entry.replace(number=(day - 1) * DECISIONS_A_DAY + number + 1)
            )
    history.write_index(str(root))
    return root


@contextlib.contextmanager
def _served(root: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    started, command = time.perf_counter(), [*SHARDLINE, "ui", "--root", root, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while " at http" not in (line := server.stderr.readline()):
                assert line
            with httpx.Client(base_url=line.split()[-1], trust_env=False, timeout=300) as client:
                client.get("/overview").raise_for_status()
                print(f"The first page after {time.perf_counter() - started:.1f} s")
                yield client, server
        finally:
            server.kill()


def _time(title: str, rounds: int, work: Callable[[], object]) -> None:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - started))
    print(f"| {title} | {statistics.median(times):.0f} | {min(times):.0f} to {max(times):.0f} |")


def application(setup: Setup) -> None:
    """A screen is open once the browser has drawn it, with its thumbnails."""
    with _served(root := large_root(setup)) as (client, server), sync_playwright() as playwright:

        def post(action: str, **body: object) -> dict:
            return client.post(f"/{action}", json=body).raise_for_status().json()

        started = time.perf_counter()
        while not post("view", queue="suspects")["count"] or server.cpu_percent(1) > 20:
            time.sleep(0.5)
        print(f"The suspect labels are queued after {time.perf_counter() - started:.0f} s more")
        post("view", shown=[])
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def visit(screen: str) -> None:
            page.goto(f"{client.base_url}{screen}")
            if page.locator("#grid").count():
                page.locator("#grid figure.focus").wait_for()

        run = f"runs/{journal.all_runs(str(root))[-1].id}/"
        cell = f"images?run={run.split('/')[1]}&true=class+3&predicted=class+3"
        page.route("**/picture/**", lambda route: route.continue_())  # It turns the cache off.
        for screen in ("overview", "runs", run, "images", cell, "review", "decisions"):
            _time(screen, setup.rounds, partial(visit, screen))
        ids = [item["id"] for item in post("view", filters={"split": "test"})["items"]]
        _time("Search by name", setup.rounds, partial(post, "view", filters={"name": "777"}))
        _time(
            "Search by likeness", setup.rounds, lambda: post("view", filters={}, like=[ids.pop()])
        )
        _time("Similar, in a queue", setup.rounds, lambda: post("view", like=[ids.pop()]))
        _time("A decision", 20, lambda: post("decide", labels={ids.pop(): ["class 1"]}))
        print(f"{server.memory_info().rss / 1e6:,.0f} MB")


def words(setup: Setup) -> None:
    """A search by words among 750 photos of clothes, whose features SigLIP 2 has stored."""
    root = setup.work / "words-root"
    if not root.exists():
        rows = csv.DictReader((setup.data / "clothing/images.csv").read_text().splitlines())
        pairs = [(setup.data / f"clothing/images/{r['image']}.jpg", r["label"]) for r in rows]
        table = write_labels(setup.work / "words.csv", ("path", "label"), pairs[:750])
        command_json("run", table, "--root", root, "--set=model.name=siglip2_base")
    with _served(root) as (client, server):

        def search(text: str) -> dict:
            return client.post("/view", json={"filters": {"words": text}}).json()

        while search("a hat")["note"] or server.cpu_percent(1) > 20:
            time.sleep(0.5)
        texts = (f"{number} red shoes" for number in range(setup.rounds))
        _time("Search by words", setup.rounds, lambda: search(next(texts)))
        print([item["given"] for item in search("a pair of shoes")["items"][:8]])

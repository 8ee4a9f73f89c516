"""What a run costs before and around its real work: starting, scanning, and finding nothing new."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import photos
from benchmarks.harness import SHARDLINE, Measured, Setup, afresh, contender, measure, race, ratio

_SMALL = ("--set=model.name=convnet", "--set=train.augment=none")


def start_up(setup: Setup) -> None:
    source, root = photos.tiles(setup.data, setup.work / "tiles-300", 300), setup.work / "output"
    run = [
        "run",
        source,
        "--root",
        root,
        *_SMALL,
        "--set=data.image_size=32",
        "--set=train.epochs=3",
    ]
    programs = {"Shardline": SHARDLINE, "The last release": setup.last_release()}
    contenders = {name: partial(afresh, root, [*start, *run]) for name, start in programs.items()}
    ours, theirs = race("`run` on 300 small images", "s", setup.rounds, contenders).values()
    ratio("Against the last release", theirs / ours)


def bucket_scan(setup: Setup) -> None:
    from benchmarks.large_bucket import LargeBucket

    count, root = 1_000_000, setup.work / "output"
    names = [f"photos/class-{number % 1000:04}/IMG_{number:07}.jpg" for number in range(count)]
    with LargeBucket(names, latency=0.05) as bucket:

        def listing(way: str, *arguments: Path) -> Callable[[], Measured]:
            def run() -> Measured:
                shutil.rmtree(root, ignore_errors=True)
                bucket.requests.clear()
                command = contender("listing", way, "gs://bucket/photos", *arguments)
                measured = measure(command, {"STORAGE_EMULATOR_HOST": bucket.url})
                assert int(measured.output) == count
                return measured

            return run

        contenders = {
            "Google's client, page after page": listing("client"),
            "Shardline's listing": listing("walk"),
            "The whole scan step": listing("scan", root),
        }
        plain, listed, scanned = race("A million objects", "s", setup.rounds, contenders).values()
        print(f"The scan made {len(bucket.requests):,} requests.")
    ratio("The listing against page after page", plain / listed)
    ratio("The whole step against page after page", plain / scanned)


def unchanged_run(setup: Setup) -> None:
    """Every file is listed and compared. Only a hundredth are trained on, to spare an hour."""
    source, root = (
        photos.mnist(setup.data, setup.work / "mnist10", 10),
        setup.work / "unchanged-root",
    )
    small = [
        *_SMALL,
        "--set=data.image_size=8",
        "--set=train.epochs=1",
        '--set=data.exclude=["*-[1-9].png", "*[1-9]-0.png"]',
    ]
    command = [*SHARDLINE, "run", source, "--root", root, *small, "--json"]
    measure(command)

    def run_again() -> Measured:
        measured = measure(command)
        assert json.loads(measured.output)["status"] == "unchanged"
        return measured

    contenders = {
        "`run`, with nothing new": run_again,
        "Shardline's listing": partial(measure, contender("listing", "walk", source)),
        "`scandir` and `stat` alone": partial(measure, contender("listing", "stat", source)),
    }
    ours, listed, least = race("700,000 files", "s", setup.rounds, contenders).values()
    ratio("Times as long as the listing", ours / listed)
    ratio("Times as long as `scandir` and `stat`", ours / least)

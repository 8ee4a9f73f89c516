"""What erasing costs in a large root, and whether a root stays flat over a year of runs."""

import collections
import os
import re
import shutil
import statistics
import sys
import time
from pathlib import Path

from benchmarks import application
from benchmarks.harness import SHARDLINE, Setup, measure
from shardline.base import progress
from shardline.registry import journal
from shardline.settings import parsing
from shardline.steps import announcing, evaluating, promoting, scanning, sharding, training

_WINDOW, _A_DAY, _DAYS = 600, 6, 365
_SETTINGS = {"model.name": "backbone:wide_pixels:PIXELS", "data.image_size": 16}
_HISTORY = ("runs", "log", "cache/spares/log", "cache/history.json", "index.html")


def _files(root: Path) -> dict[str, os.stat_result]:
    return {str(p.relative_to(root)): p.stat() for p in root.rglob("*") if p.is_file()}


def forget_one(setup: Setup) -> None:
    """One image of 100,000, in a root with the records of a year."""
    shutil.rmtree(root := setup.work / "output", ignore_errors=True)
    before = _files(shutil.copytree(application.large_root(setup), root))
    done = measure([*SHARDLINE, "forget", "class 7/54327.png", "--root", root])
    after = _files(root)
    changed = [n for n in before if n not in after or after[n].st_ino != before[n].st_ino]
    print(f"{done.seconds:.1f} s and {done.peak_bytes / 1e6:,.0f} MB.")
    kinds = collections.Counter(re.sub("^runs/[^/]+", "runs/*", name) for name in changed)
    print(f"Of {len(before):,} files, these were rewritten or deleted:")
    print(*(f"  {count} × {name}" for name, count in kinds.items()), sep="\n")
    measure([*SHARDLINE, "verify", "--root", root])


def daily_runs(setup: Setup) -> None:
    """Each day some images are added, and the oldest deleted. A day lasts as long as its run."""
    source, root = setup.work / "window", setup.work / "window-root"
    for folder in (source, root):
        shutil.rmtree(folder, ignore_errors=True)
    os.environ[progress.VARIABLE] = os.devnull
    sys.path.append(str(Path(__file__).with_name("contenders")))
    seconds, shown = [], (30, 120, 240, _DAYS)
    print("| Day | Run, s | `status`, s | Files | MB | Of the history: files | MB |")
    for day in range(_DAYS + 1):
        for number in range(_WINDOW + (day - 1) * _A_DAY if day else 0, _WINDOW + day * _A_DAY):
            name, data = application.made_up(number)
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(data)
            if number >= _WINDOW:
                (source / application.made_up(number - _WINDOW)[0]).unlink()
        week = sum(seconds[-7:]) / 86_400
        settings = parsing.build(_SETTINGS, {"retention.days": week})
        started = time.perf_counter()
        run = journal.start(str(root), "run", settings, source=str(source))
        scanning.scan(run)
        model = training.train(run, dataset := sharding.shard(run).id).model
        ended = promoting.promote(run, evaluating.evaluate(run, model, dataset))
        assert not any("prune" in warning for warning in ended.warnings), ended.warnings
        announcing.announce(run.root, run.id)
        seconds.append(time.perf_counter() - started)
        if day in shown:
            status, files = measure([*SHARDLINE, "status", "--root", root]), _files(root)
            history = [files.pop(name) for name in list(files) if name.startswith(_HISTORY)]
            counts = (
                f"{len(some):,} | {sum(file.st_size for file in some) / 1e6:.1f}"
                for some in (list(files.values()), history)
            )
            times = f"{statistics.median(seconds[-10:]):.2f} | {status.seconds:.2f}"
            print(f"| {day} | {times} | {' | '.join(counts)} |", flush=True)

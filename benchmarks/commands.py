"""The time of every command and Python call, and of the ways to make the backbone faster."""

import collections
import csv
import itertools
import json
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks import photos
from benchmarks.accuracy import labelled
from benchmarks.hard_images import tile_rows
from benchmarks.harness import SHARDLINE, Command, Measured, Setup, contender, measure, race, ratio
from tests.fakes.gcs import FakeStorage

_SMALL = "--set=model.name=dinov2_small"
_QUICK_SETTINGS = {"model.name": "dinov2_small", "data.image_size": 112}
"""With a quarter of the usual patches, the backbone hides less of each command's own time."""
_QUICK = [f"--set={key}={value}" for key, value in _QUICK_SETTINGS.items()]


def _python(program: Command, code: str, *arguments: object) -> Command:
    python = Path(str(program[0])).with_name("python")
    return [python, "-c", f"import sys, shardline; _, root, *images = sys.argv; {code}", *arguments]


def _on_a_root(
    source: Path, root: object, scratch: Path, program: Command
) -> Iterator[tuple[str, Command]]:
    def command(*words: object) -> Command:
        return [*program, *words, "--root", root]

    yield "`run --dry-run`", command("run", source, "--dry-run")
    yield "`shard`", command("shard", source, *_QUICK)
    yield "`train`", command("train", *_QUICK)
    yield "`evaluate`", command("evaluate")
    yield "`run`, reusing those", command("run", source, *_QUICK)
    yield "`run`, unchanged", command("run", source, *_QUICK)
    yield "`audit`", command("audit")
    yield "`compare`, two seeds", command("compare", *_QUICK, "--try", "train.seed=0,1")
    yield "`export` to LiteRT", command("export", "-o", scratch / "model.tflite")
    for name in ("status", "verify", "prune"):
        yield f"`{name}`", command(name)
    yield "`ImageDataset`", _python(program, "list(shardline.ImageDataset(root))", root)
    yield "`shardline.load`", _python(program, "list(shardline.load(root))", root)
    yield "`shardline.info`", _python(program, "shardline.info(root)", root)
    unchanged = f"shardline.run(*images, root=root, settings={_QUICK_SETTINGS})"
    yield "`shardline.run`, unchanged", _python(program, unchanged, root, source)
    sharded = f"shardline.shard(*images, root=root, settings={_QUICK_SETTINGS})"
    yield "`shardline.shard`, unchanged", _python(program, sharded, root, source)
    yield "`compile`", command("compile", source, "-o", scratch / "pipeline.yaml")
    yield "`profile`", command("profile", *_QUICK, "--seconds", 0.5)
    yield "`promote`", command("promote", _second_model(root, program))
    yield "`rollback`", command("rollback")


def _second_model(root: object, program: Command) -> str:
    """Returns the id of the model with the second seed, which `compare` has trained."""
    training = [*program, "train", *_QUICK, "--set=train.seed=1", "--root", root, "--json"]
    return json.loads(measure(training).output)["model"]


def _since_last_release(
    source: Path, root: object, program: Command
) -> Iterator[tuple[str, Command]]:
    model = _second_model(root, program)
    for name in ("pin", "unpin"):
        yield f"`{name}`", [*program, name, model, "--root", root]
    yield "`forget`, one image", [*program, "forget", min(source.glob("*/*")), "--root", root]


def _on_new_images(
    images: Path, root: object, scratch: Path, program: Command = SHARDLINE
) -> Iterator[tuple[str, Command]]:
    def command(*words: object) -> Command:
        return [*program, *words, "--root", root]

    yield "`predict`", command("predict", images)
    yield "`predict --pick`", command("predict", images, "--pick", 10, "--csv", scratch / "p.csv")
    yield "`explain`", command("explain", images, "-o", scratch / "maps")
    yield "`similar`", command("similar", min(images.glob("*/*")), "--in", images)
    yield "`drift`", command("drift", images)
    yield (
        "`review --export`, after `similar`",
        command("review", images, "--export", scratch / "r.csv"),
    )
    for method in ("predict", "embed", "explain"):
        code = f"shardline.Classifier.load(root).{method}(images)"
        yield f"`Classifier.{method}`", _python(program, code, root, images)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _flowers(setup: Setup, count: int, start: int = 0) -> Path:
    return photos.flowers(setup.data, setup.work / f"unlike-{start}-{count}", count, start, True)


def every_command(setup: Setup) -> None:
    """Once each. New images go to a model of 500 photos, or of 5,000 if they are as many."""
    table: dict[str, dict[str, float]] = collections.defaultdict(dict)
    program, scratch = setup.this_release(), setup.work / "output"

    def time(column: str, root: object, images: Path, source: Path | None = None) -> None:
        commands = _on_new_images(images, root, _emptied(scratch), program)
        if source:
            before = _on_a_root(source, root, scratch, program)
            commands = itertools.chain(before, commands, _since_last_release(source, root, program))
        for name, command in commands:
            table[name][column] = seconds = measure(command).seconds
            print(f"{column}: {name} {seconds:.1f}", file=sys.stderr, flush=True)

    def with_as_many(column: str, root: object, count: int) -> None:
        time(column, root, _flowers(setup, count, 6000), _flowers(setup, count))

    with_as_many("500", root := _emptied(setup.work / "commands-500"), 500)
    time("20", root, _flowers(setup, 20, 12_000))
    time("20 of 12 MP", root, photos.phone(setup.data, setup.work / "phone-20", 20))
    with FakeStorage(setup.work) as bucket, patch.dict(os.environ, bucket.environment):
        bucket.latency = 0.03
        with_as_many("500, in a bucket", "gs://bucket/root", 500)
    with_as_many("5,000", _emptied(setup.work / "commands-5000"), 5000)
    columns = ["20", "20 of 12 MP", "500", "5,000", "500, in a bucket"]
    print(f"\n| Seconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in table.items():
        print(f"| {name} | {' | '.join(f'{row[c]:.1f}' if c in row else '' for c in columns)} |")


def without_images(setup: Setup) -> None:
    """The commands that take none of the user's images and need no cloud. Once each."""
    program, root = setup.this_release(), _emptied(setup.work / "demo")
    commands = {
        "`--help`": ["--help"],
        "`demo`": ["demo", "--root", root],
        "`selftest`, on the CPU": ["selftest", "--set=train.accelerator=cpu"],
    }
    print("\n| | Seconds | Peak MB |\n|---|--:|--:|")
    for name, words in commands.items():
        done = measure([*program, *words])
        print(f"| {name} | {done.seconds:.1f} | {done.peak_bytes / 1e6:,.0f} |", flush=True)


def against_last_release(setup: Setup) -> None:
    """On 500 photos and 100 new ones. The releases take turns at each command."""
    source, images = _flowers(setup, 500), _flowers(setup, 100, 6000)
    programs = {"this": setup.this_release(), "last": setup.last_release()}
    results: dict[str, dict[str, list[Measured]]] = collections.defaultdict(
        lambda: {release: [] for release in programs}
    )

    def commands(release: str) -> Iterator[tuple[str, Command]]:
        root, scratch = (_emptied(setup.work / f"{release}-{name}") for name in ("root", "output"))
        yield from _on_a_root(source, root, scratch, programs[release])
        yield from _on_new_images(images, root, scratch, programs[release])

    for _ in range(setup.rounds):
        for pair in zip(*map(commands, programs), strict=True):
            for release, (name, command) in zip(programs, pair, strict=True):
                results[name][release].append(measure(command))

    def median(runs: list[Measured]) -> float:
        return statistics.median(run.seconds for run in runs)

    def cells(runs: list[Measured]) -> str:
        low, high = (extreme(run.seconds for run in runs) for extreme in (min, max))
        peak = max(run.peak_bytes for run in runs) / 1e6
        return f"{median(runs):.2f} ({low:.2f} to {high:.2f}) | {peak:,.0f}"

    print("\n| | Median, s | Peak MB | The last release, s | Peak MB | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, runs in results.items():
        ours, theirs = runs.values()
        print(f"| {name} | {cells(ours)} | {cells(theirs)} | {median(ours) / median(theirs):.2f} |")


def beside_predict(setup: Setup) -> None:
    """On 200 new photos. Each command gets a new copy of the root, so nothing is cached."""
    trained, root, scratch = (setup.work / name for name in ("scored", "scored-copy", "output"))
    measure([*SHARDLINE, "run", setup.data / "flowers", "--root", trained])

    def afresh(command: Command) -> Measured:
        shutil.copytree(trained, _emptied(root), dirs_exist_ok=True)
        _emptied(scratch)
        return measure(command)

    commands = dict(_on_new_images(_flowers(setup, 200, 3000), root, scratch))
    names = "`predict`", "`explain`", "`similar`", "`drift`"
    seconds = race(
        "200 photos", "s", setup.rounds, {n: partial(afresh, commands[n]) for n in names}
    )
    for name in names[1:]:
        ratio(f"{name} against `predict`", seconds[name] / seconds[names[0]])


def onnx_export(setup: Setup) -> None:
    """Of DINOv2-small. Each release exports the model that it has trained on 500 photos."""
    contenders = {}
    for name, program in (
        ("Shardline", setup.this_release("onnx")),
        ("The last release", setup.last_release("onnx")),
    ):
        root = setup.work / f"onnx-{len(contenders)}"
        measure([*program, "run", _flowers(setup, 500), "--root", root, _SMALL])
        export = [*program, "export", "--root", root, "-o", root.with_suffix(".onnx")]
        contenders[name] = partial(measure, export)
    ours, theirs = race("An ONNX export", "s", setup.rounds, contenders).values()
    ratio("Its share of the last release's time", ours / theirs)


def fewer_tokens(setup: Setup) -> None:
    """Outside the pipeline, in PyTorch. The folds keep each sender and each tile together."""
    senders = csv.DictReader((setup.data / "clothing/images.csv").read_text().splitlines())
    sender_of, images = {row["image"]: row["sender_id"] for row in senders}, labelled(setup)
    sets = {
        "Flowers": [(str(file), label, file.name) for file, label in images["flowers"][::3]],
        "Clothing": [
            (str(file), label, sender_of[file.stem]) for file, label in images["clothing"]
        ],
        "Tiles": [(row["path"], row["label"], row["group"]) for row in tile_rows(setup)[::2]],
    }
    (rows := setup.work / "sets.json").write_text(json.dumps(sets))
    print(measure(contender("fewer_tokens", rows, python=setup.peer("pytorch") / "python")).output)

"""The time of every command and Python call, and of the ways to make the backbone faster."""

import csv
import json
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import photos
from benchmarks.accuracy import labelled
from benchmarks.hard_images import tile_rows
from benchmarks.harness import SHARDLINE, Command, Measured, Setup, contender, measure, race, ratio
from tests.fakes.gcs import FakeStorage

_SMALL = "--set=model.name=dinov2_small"
_QUICK = (_SMALL, "--set=data.image_size=112")
"""With a quarter of the usual patches, the backbone hides less of each command's own time."""


def _python(program: Command, code: str, *arguments: object) -> Command:
    python = Path(str(program[0])).with_name("python")
    return [python, "-c", f"import sys, shardline; _, root, *images = sys.argv; {code}", *arguments]


def _on_a_root(
    source: Path, root: object, scratch: Path, program: Command = SHARDLINE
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
    if program == SHARDLINE:
        yield "`forget`, one image", command("forget", min(source.glob("*/*")))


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
    yield (
        "`Classifier.predict`",
        _python(program, "shardline.Classifier.load(root).predict(images)", root, images),
    )


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _flowers(setup: Setup, count: int, start: int = 0) -> Path:
    return photos.flowers(setup.data, setup.work / f"unlike-{start}-{count}", count, start, True)


def every_command(setup: Setup) -> None:
    """Once each. New images go to a model of 500 photos, or of 5,000 if they are as many."""
    table: dict[str, dict[str, float]] = {}

    def time(column: str, commands: Iterator[tuple[str, Command]], **variables: str) -> None:
        for name, command in commands:
            table.setdefault(name, {})[column] = seconds = measure(command, variables).seconds
            print(f"{column}: {name} {seconds:.1f}", file=sys.stderr, flush=True)

    scratch, phone = setup.work / "output", photos.phone(setup.data, setup.work / "phone-20", 20)
    for column, count, program in (
        ("500", 500, SHARDLINE),
        ("500, last release", 500, setup.last_release()),
        ("5,000", 5000, SHARDLINE),
    ):
        root = _emptied(setup.work / f"commands-{column}")
        time(column, _on_a_root(_flowers(setup, count), root, _emptied(scratch), program))
        time(column, _on_new_images(_flowers(setup, count, 6000), root, scratch, program))
    for column, images in (("20", _flowers(setup, 20, 12_000)), ("20 of 12 MP", phone)):
        time(column, _on_new_images(images, setup.work / "commands-500", _emptied(scratch)))
    with FakeStorage(setup.work) as bucket:
        bucket.latency, root = 0.03, "gs://bucket/root"
        for commands, images in (
            (_on_a_root, _flowers(setup, 500)),
            (_on_new_images, _flowers(setup, 500, 6000)),
        ):
            time(
                "500, in a bucket", commands(images, root, _emptied(scratch)), **bucket.environment
            )
    columns = ["20", "20 of 12 MP", "500", "5,000", "500, in a bucket", "500, last release"]
    print(f"\n| Seconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in table.items():
        print(f"| {name} | {' | '.join(f'{row[c]:.1f}' if c in row else '' for c in columns)} |")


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

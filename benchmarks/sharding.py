"""From image files to shards: whole processes, start-up included."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import photos
from benchmarks.harness import (
    SHARDLINE,
    Command,
    Measured,
    Setup,
    afresh,
    contender,
    measure,
    race,
    ratio,
)
from shardline.base import machine

CORES = machine.cores()
LAST, LIMIT = "The last release", "Limit: scaled decoding alone"


def _sharding(program: Command, source: Path, root: Path) -> Callable[[], Measured]:
    return partial(afresh, root, [*program, "shard", source, "--root", root])


def _decoding(source: Path) -> Callable[[], Measured]:
    return partial(measure, contender("decode_only", source, CORES))


def _common(setup: Setup, source: Path) -> dict[str, Callable[[], Measured]]:
    output, urls = setup.work / "output", setup.work / "urls.txt"
    files = sorted(source.glob("*/*.jpg"))
    urls.write_text("\n".join(file.as_uri() for file in files))
    options = {
        "url_list": urls,
        "output_folder": output,
        "output_format": "webdataset",
        "image_size": 256,
        "resize_mode": "keep_ratio",
        "resize_only_if_bigger": True,
        "encode_quality": 90,
        "processes_count": CORES,
        "thread_count": 4,
        "number_sample_per_shard": -(-len(files) // CORES),
    }
    img2dataset = [
        setup.peer("img2dataset") / "img2dataset",
        *(f"--{k}={v}" for k, v in options.items()),
    ]
    return {
        "Shardline": _sharding(SHARDLINE, source, output),
        "img2dataset": partial(afresh, output, img2dataset),
        LIMIT: _decoding(source),
    }


def flowers(setup: Setup) -> None:
    source, output = (
        photos.flowers(setup.data, setup.work / "unlike-3600", 3600, unlike=True),
        setup.work / "output",
    )
    beam = {
        f"Beam with TensorFlow ops, {mode}": partial(
            afresh, output, contender("beam_tensorflow", source, output, mode, CORES)
        )
        for mode in ("multi_threading", "multi_processing")
    }
    last = {LAST: _sharding(setup.last_release(), source, output)}
    seconds = race("3,600 flower photos", "s", setup.rounds, _common(setup, source) | last | beam)
    ratio("Against the last release", seconds[LAST] / seconds["Shardline"])
    ratio(
        "Against Beam with TensorFlow ops",
        min(seconds[name] for name in beam) / seconds["Shardline"],
    )
    ratio("Against img2dataset", seconds["img2dataset"] / seconds["Shardline"])


def phone(setup: Setup) -> None:
    source = photos.phone(setup.data, setup.work / "phone", 300)
    seconds = race("300 phone photos", "s", setup.rounds, _common(setup, source))
    ratio("Against img2dataset", seconds["img2dataset"] / seconds["Shardline"])


def incremental(setup: Setup) -> None:
    source = photos.flowers(setup.data, setup.work / "unlike", 20_000, unlike=True)
    extra = photos.flowers(setup.data, setup.work / "extra", 200, start=20_000, unlike=True)
    copies, root = photos.flowers(setup.data, setup.work / "many", 20_000), setup.work / "output"
    command = [*SHARDLINE, "shard", source, "--root", root, "--json"]

    def from_scratch() -> Measured:
        for file in extra.glob("*/*"):
            (source / file.relative_to(extra)).unlink(missing_ok=True)
        return afresh(root, command)

    def after_adding() -> Measured:
        shutil.copytree(extra, source, dirs_exist_ok=True)
        measured = measure(command)
        assert json.loads(measured.output)["decoded"] == 200
        return measured

    contenders = {
        "From scratch": from_scratch,
        LIMIT: _decoding(source),
        "After adding 1%": after_adding,
        LAST: _sharding(setup.last_release(), source, root),
        "Each picture 14 times": _sharding(SHARDLINE, copies, root),
    }
    seconds = race("20,000 photos", "s", setup.rounds, contenders)
    ratio("Times as long as decoding alone", seconds["From scratch"] / seconds[LIMIT])
    ratio("Against from scratch", seconds["From scratch"] / seconds["After adding 1%"])


def _with_warm_files(source: Path, run: Callable[[], Measured]) -> Measured:
    """Reads them first, untimed, so that no contender meets a cold disk."""
    measure(contender("listing", "read", source))
    return run()


def scale(setup: Setup) -> None:
    root = setup.work / "output"
    for copies in (1, 10):
        source = photos.mnist(setup.data, setup.work / f"mnist{copies}", copies)
        programs = {"Shardline": SHARDLINE, LAST: setup.last_release()}
        contenders = {
            name: partial(_with_warm_files, source, _sharding(program, source, root))
            for name, program in programs.items()
        }
        title = f"{70_000 * copies:,} small files"
        ours, theirs = race(title, "s", setup.rounds, contenders).values()
        ratio("Against the last release", theirs / ours)


def planning(setup: Setup) -> None:
    measured = afresh(root := setup.work / "output", contender("planning", root, 10_000_000))
    result = json.loads(measured.output)
    print(
        f"10 million rows to a plan of {result['shards']:,} shards: {measured.seconds:.0f} s, "
        f"peak {result['peak_bytes'] / 1e9:.2f} GB"
    )

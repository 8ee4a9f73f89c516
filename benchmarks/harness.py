"""Runs contenders in turn, each in a process of its own, and tabulates them."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

SHARDLINE = [sys.executable, "-m", "shardline.cli"]
LAST_RELEASE = "ddb3f7c"
_UV = [sys.executable, "-m", "uv", "--quiet"]
Command = Sequence[object]
TRAINING_FLAGS: list[str] = []
"""Settings for every `run` and `train`, unless its own flags give others."""


def _uv_install(environment: Path, *wanted: object) -> None:
    install = ["pip", "install", "--python", environment, "--compile-bytecode", *wanted]
    subprocess.run([*_UV, *install], check=True)


def _environment(folder: Path, *wanted: object) -> Path:
    if not (folder / "ready").exists():
        subprocess.run([*_UV, "venv", "--clear", "--python", sys.executable, folder], check=True)
        _uv_install(folder, *wanted)
        (folder / "ready").touch()
    return folder / "bin"


@dataclass(frozen=True)
class Setup:
    data: Path
    work: Path
    rounds: int

    def peer(self, name: str) -> Path:
        """The bin folder of a peer's own environment, made from benchmarks/peers/NAME.txt."""
        pins = Path(__file__).with_name("peers") / f"{name}.txt"
        return _environment(self.work / "peers" / name, "-r", pins)

    def this_release(self, extra: str = "") -> list[Path]:
        """The checkout's command, installed in the same way as the last release's.

        The development environment has more packages, and libraries import some if they find them.
        """
        checkout = Path(__file__).parents[1]
        shardline = self._installed("this-release", checkout, extra)
        _uv_install(shardline.parents[1], "--no-deps", "--reinstall", checkout)
        return [shardline]

    def last_release(self, extra: str = "") -> list[Path]:
        """Its command, installed for the CPU with its own pins, and perhaps with one extra."""
        checkout = self.work / "last-release"
        if not checkout.exists():
            subprocess.run(["git", "clone", "-q", Path(__file__).parents[1], checkout], check=True)
            subprocess.run(["git", "checkout", "-q", LAST_RELEASE], cwd=checkout, check=True)
        return [self._installed("last-release", checkout, extra)]

    def _installed(self, name: str, checkout: Path, extra: str) -> Path:
        package = f"{checkout}[{extra}]" if extra else checkout
        files = {"-c": "cpu.txt", "-r": "cpu.in", "--override": "overrides.in"}
        flags = ((flag, checkout / "requirements" / name) for flag, name in files.items())
        wanted = (*itertools.chain(*flags), package)
        return _environment(self.work / f"peers/{name}{extra}", *wanted) / "shardline"

    def sharded(self, source: Path, *flags: str) -> Path:
        root = self.work / f"{source.name}-root"
        if not (root / "log/datasets").exists():
            measure([*SHARDLINE, "shard", source, "--root", root, *flags])
        return root


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    """Resident memory, summed over the process and its children, sampled five times a second."""
    output: str

    @property
    def rate(self) -> float:
        return float(json.loads(self.output.splitlines()[-1])["rate"])


def contender(module: str, *arguments: object, python: object = sys.executable) -> Command:
    return [python, "-m", f"benchmarks.contenders.{module}", *arguments]


def measure(command: Command, environment: dict[str, str] | None = None) -> Measured:
    variables = {
        **os.environ,
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "NO_GCE_CHECK": "true",
        "ORT_DISABLE_TELEMETRY": "1",
        **(environment or {}),
    }
    words = list(map(str, command))
    if words[:3] == SHARDLINE and words[3] in ("run", "train"):
        words[4:4] = TRAINING_FLAGS
    os.sync()  # Or this process would wait for what the last one left unwritten.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(words, stdout=out, stderr=errors, env=variables)
        while True:
            try:
                status = process.wait(0.2)
                break
            except psutil.TimeoutExpired:
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
        seconds = time.perf_counter() - started
        out.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{command} ended with {status}:\n{errors.read()[-2000:]}")
        return Measured(seconds, peak, out.read())


def afresh(output: Path, command: Command) -> Measured:
    shutil.rmtree(output, ignore_errors=True)
    return measure(command, {"NO_ALBUMENTATIONS_UPDATE": "1"})


def race(
    title: str, unit: str, rounds: int, contenders: dict[str, Callable[[], Measured]]
) -> dict[str, float]:
    """Alternates the contenders, prints a table, and returns their medians."""
    results: dict[str, list[Measured]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(run())
    print(f"\n| {title} | Median, {unit} | Range | Peak MB |\n|---|--:|--:|--:|")
    medians = {}
    for name, runs in results.items():
        values = [run.seconds if unit == "s" else run.rate for run in runs]
        medians[name], digits = statistics.median(values), int(unit == "s")
        middle, low, high = (f"{v:,.{digits}f}" for v in (medians[name], min(values), max(values)))
        print(
            f"| {name} | {middle} | {low} to {high} "
            f"| {max(run.peak_bytes for run in runs) / 1e6:,.0f} |",
            flush=True,
        )
    return medians


def ratio(what: str, measured: float) -> None:
    print(f"{what}: {measured:.2f}×", flush=True)

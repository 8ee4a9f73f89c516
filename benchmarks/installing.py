"""Each way to install, into an empty environment: its size, and whether it works from elsewhere."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Setup

CHECKOUT = Path(__file__).resolve().parents[1]


def installs(setup: Setup) -> None:
    """The git URL gives the last commit, and the others the working files."""
    dist, pins = setup.work / "dist", CHECKOUT / "requirements"
    _run(sys.executable, "-m", "build", "--outdir", dist, CHECKOUT)
    (wheel,), (archive,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    ways = {
        "The wheel": [wheel],
        "The source archive": [archive],
        "A git URL": [f"git+{CHECKOUT.as_uri()}"],
        "For the CPU alone": ["--no-deps", "-r", pins / "cpu.txt", wheel],
        "For serving alone": ["--no-deps", "-r", pins / "serving.txt", wheel],
    }
    print("\n| Install | Packages | GB | With bytecode | Ran |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory(dir=setup.work) as elsewhere:
        for name, wanted in ways.items():
            with tempfile.TemporaryDirectory(dir=setup.work) as venv:
                _run(sys.executable, "-m", "venv", venv)
                _run(f"{venv}/bin/pip", "install", *wanted)
                files = [file for file in Path(venv, "lib").rglob("*") if file.is_file()]
                packages = sum(file.match("*.dist-info/INSTALLER") for file in files)
                whole = sum(file.stat().st_size for file in files)
                bytecode = sum(file.stat().st_size for file in files if file.suffix == ".pyc")
                command = ["demo", "--force"]
                if "serving" in name:
                    command = ["predict", "shardline-demo/digits/7", "--root", "shardline-demo"]
                _run(f"{venv}/bin/shardline", *command, cwd=elsewhere)
            sizes = f"{(whole - bytecode) / 1e9:.2f} | {whole / 1e9:.2f}"
            print(f"| {name} | {packages} | {sizes} | `{command[0]}` |", flush=True)


def _run(*command: object, cwd: str | None = None) -> None:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr[-2000:]}")

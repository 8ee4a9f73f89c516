"""Installs and runs the TPU compiler.

It has a virtual environment of its own, because its libtpu would break TensorFlow's import.
"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from shardline.base.errors import InputError, ShardlineError

VARIABLE = "SHARDLINE_TPU_COMPILER"
PACKAGES = ("jax[tpu]==0.10.2",)

CORE_MEMORY = {"v2": 8 << 30, "v3": 16 << 30, "v5e": 16 << 30, "v6e": 32 << 30}

_SMALLEST_TYPE = {"v2": "v2-8", "v3": "v3-8", "v5e": "v5litepod-4", "v6e": "v6e-4"}
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Compiled:
    """The result of compiling a step for a TPU."""

    fits: bool = False
    memory: int | None = None
    """The bytes of memory that the step needs on each core."""
    flops: float | None = None
    error: str = ""
    """Why it does not compile, if the reason is not memory."""


def environment() -> Path:
    """Returns the folder that the compiler is, or would be, installed in."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(VARIABLE) or f"{cache}/shardline/tpu-compiler").expanduser()


def is_installed() -> bool:
    """Returns whether the compiler is installed, in the pinned version."""
    marker = environment() / "shardline-packages.txt"
    return marker.exists() and tuple(marker.read_text().split()) == PACKAGES


def require() -> None:
    """Raises InputError, with install instructions, if the compiler is not installed."""
    if not is_installed():
        raise InputError(
            "The TPU compiler is an optional install of 1.3 GB, in an environment of its own.\n"
            f"`shardline preflight --install` puts it in {environment()}; {VARIABLE} names "
            "another folder."
        )


def install() -> None:
    """Creates the compiler's virtual environment, and installs the compiler with pip."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise InputError("Google publishes the TPU compiler only for Linux on x86-64.")
    folder = environment()
    for command in (
        [sys.executable, "-m", "venv", str(folder)],
        [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", *PACKAGES],
    ):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise ShardlineError(
                f"Installing the TPU compiler failed: {done.stderr.strip()[-600:]}"
            )
    (folder / "shardline-packages.txt").write_text("\n".join(PACKAGES))


def compile_for(generation: str, stablehlo: str) -> Compiled:
    """Compiles a step for one core of a TPU generation, such as `v5e`."""
    script = Path(__file__).with_name("compile_step.py")
    with tempfile.TemporaryDirectory() as logs:
        # With these set, libtpu has no reason to ask a metadata server, or to claim a chip.
        offline = {
            "JAX_PLATFORMS": "cpu",
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": _SMALLEST_TYPE[generation],
            "TPU_WORKER_HOSTNAMES": "localhost",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_LOG_DIR": logs,
        }
        inherited = {key: value for key, value in os.environ.items() if "TPU" not in key}
        done = subprocess.run(
            [str(environment() / "bin/python"), "-I", str(script), f"{generation}:2x2"],
            input=stablehlo,
            env=inherited | offline,
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise ShardlineError(f"The TPU compiler crashed: {done.stderr.strip()[-600:]}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" not in answer:
        return Compiled(
            answer["memory"] <= CORE_MEMORY[generation], answer["memory"], answer["flops"]
        )
    if "RESOURCE_EXHAUSTED" not in answer["error"]:
        return Compiled(error=answer["error"].splitlines()[0][:400])
    return Compiled(memory=_bytes_needed(answer["error"]))


def _bytes_needed(message: str) -> int | None:
    """Returns the bytes needed, from an out-of-memory message.

    The compiler words that message in several ways. In each, the first size is what it needed.
    """
    match = re.search(r"(\d+(?:\.\d+)?)([KMGT])\b|size=(\d+)", message)
    if match is None:
        return None
    return int(match[3]) if match[3] else int(float(match[1]) * _UNITS[match[2]])

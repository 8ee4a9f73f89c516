"""Detects the training hardware, as far as that is possible without importing an engine."""

import ctypes.util
import glob
import importlib.metadata
import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path

from shardline.base.errors import InputError, require_extra
from shardline.records.models import Hardware, HardwareKind
from shardline.settings import Train
from shardline.settings.schema import Engine

CHIPS_PER_HOST = 8
"""The most chips that one host has. A larger slice has several hosts, with four chips each."""
TOPOLOGIES = {
    1: "1x1",
    4: "2x2",
    8: "2x4",
    16: "4x4",
    32: "4x8",
    64: "8x8",
    128: "8x16",
    256: "16x16",
}
"""The shapes of v5e and v6e slices, by their number of chips."""


@dataclass(frozen=True)
class Cluster:
    """This process's place among the hosts that train together."""

    hosts: int = 1
    index: int = 0
    chief_address: str = ""

    @property
    def is_chief(self) -> bool:
        """Whether this is the one host that writes."""
        return self.index == 0


def requested(settings: Train) -> Hardware:
    """Returns the hardware that the settings ask for. `auto` counts as one CPU."""
    replicas = 1 if settings.replicas == "auto" else settings.replicas
    name, _, size = settings.accelerator.partition("-")
    if not size:
        return Hardware.model_validate({"kind": name.replace("auto", "cpu"), "replicas": replicas})
    if settings.replicas not in ("auto", int(size)):
        raise InputError(f"train.replicas={replicas}, but a {settings.accelerator} has {size}.")
    return Hardware(kind="tpu", replicas=int(size))


def expected(settings: Train, system: str = "/") -> Hardware:
    """Returns the hardware that training would likely use here. Only the engine knows for sure.

    `system` is the folder that contains `proc`.
    """
    asked = requested(settings)
    if wants_tpu(settings, system):
        return asked.replace(kind="tpu")
    count = gpus(system)
    if not count or settings.accelerator == "cpu" or not _gpu_engines(settings):
        return asked
    return Hardware(
        kind="gpu", replicas=count if settings.replicas == "auto" else settings.replicas
    )


def gpus(system: str = "/") -> int:
    """Returns the number of GPUs that the NVIDIA driver exposes to this process."""
    count = len(glob.glob(os.path.join(system, "proc/driver/nvidia/gpus/*")))
    # WSL2 lists no GPUs there, and has the Windows driver's library instead.
    count = count or int(os.path.exists(os.path.join(system, "usr/lib/wsl/lib/libcuda.so.1")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, len([name for name in visible.split(",") if name not in ("", "-1")]))


def cluster() -> Cluster:
    """Returns the cluster that `TF_CONFIG` describes, or a single host if it is not set."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = config.get("cluster", {})
        chiefs = list(jobs.get("chief", []))
        addresses = chiefs + list(jobs.get("worker", []))
        if len(addresses) < 2:
            return Cluster()
        index = int(config["task"]["index"]) + len(chiefs) * (config["task"]["type"] != "chief")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(f"TF_CONFIG is not a cluster and a task in JSON: {error!r}.") from None
    return Cluster(len(addresses), index, addresses[0])


def _is_installed(*distributions: str) -> bool:
    """Returns whether any of these is installed."""
    return any(any(importlib.metadata.distributions(name=name)) for name in distributions)


def tensorflow_has_cuda() -> bool:
    """Returns whether TensorFlow has the libraries that it needs for a GPU."""
    has_cudnn = _is_installed("nvidia-cudnn-cu12") or ctypes.util.find_library("cudnn")
    return bool(has_cudnn) and _is_installed("tensorflow")


def jax_has_cuda() -> bool:
    """Returns whether JAX has a plug-in for NVIDIA's GPUs."""
    return _is_installed("jax-cuda12-plugin", "jax-cuda13-plugin")


def has_tpu_device(system: str = "/") -> bool:
    """Returns whether this machine's PCI bus has a TPU chip. No metadata server is queried."""
    google, chips = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
    return any(
        Path(device, "vendor").read_text().strip() == google
        and Path(device, "device").read_text().strip() in chips
        for device in glob.glob(os.path.join(system, "sys/bus/pci/devices/*"))
    )


def wants_tpu(settings: Train, system: str = "/") -> bool:
    """Returns whether the settings ask for a TPU, or say `auto` where there is one to use."""
    if settings.accelerator != "auto":
        return requested(settings).kind == "tpu"
    return settings.tpu != "local" or (has_tpu_device(system) and bool(_tpu_engines(settings)))


def _tpu_engines(settings: Train) -> list[Engine]:
    """Returns the engines that the settings allow and that can drive a TPU, the preferred first."""
    can: dict[Engine, bool] = {
        "tensorflow": _is_installed("tensorflow-tpu"),
        "jax": _is_installed("jax") and _is_installed("libtpu", "libtpu-nightly"),
    }
    return [name for name in can if can[name] and settings.engine in ("auto", name)]


def _gpu_engines(settings: Train) -> list[Engine]:
    """Returns the same for a GPU."""
    can: dict[Engine, bool] = {"tensorflow": tensorflow_has_cuda(), "jax": jax_has_cuda()}
    return [name for name in can if can[name] and settings.engine in ("auto", name)]


def is_slice(settings: Train) -> bool:
    """Returns whether the settings name a TPU of several hosts."""
    is_local = "-" in settings.accelerator and settings.tpu == "local"
    return is_local and requested(settings).replicas > CHIPS_PER_HOST


def requested_engine(settings: Train) -> Engine:
    """Returns the engine that the settings alone call for, which decides the container image."""
    needs_jax = is_slice(settings) or settings.accelerator.startswith("v6e")
    if settings.engine == "tensorflow" and is_slice(settings):
        raise InputError(
            f"A {settings.accelerator} has several hosts, which only JAX can drive. Leave out "
            "train.engine."
        )
    if settings.engine == "jax" and settings.tpu != "local":
        raise InputError("JAX uses only this machine's own TPU. Leave out train.tpu.")
    return ("jax" if needs_jax else "tensorflow") if settings.engine == "auto" else settings.engine


def engine(settings: Train, system: str = "/") -> Engine:
    """Returns the engine for this machine. `auto` is JAX where TensorFlow cannot drive the chip."""
    if (asked := requested_engine(settings)) == "jax" or settings.engine != "auto":
        return asked
    if wants_tpu(settings, system):
        return asked if settings.tpu != "local" else [*_tpu_engines(settings), "jax"][0]
    if not _is_installed("tensorflow", "tensorflow-cpu", "tensorflow-tpu") and _is_installed("jax"):
        return "jax"
    has_gpu = settings.accelerator != "cpu" and gpus(system)
    return [*_gpu_engines(settings), asked][0] if has_gpu else asked


def how_to_install(kind: HardwareKind, name: Engine | None = None) -> str:
    """Returns the sentence that says what an engine needs for a kind of device."""
    if kind == "gpu" and name == "jax":
        return "It needs an NVIDIA driver, and: pip install 'jax[cuda12]'"
    if kind == "tpu" and name == "tensorflow":
        return (
            "It needs the tensorflow-tpu package, as in the TPU image. Or leave out train.engine."
        )
    needs = "a recent NVIDIA driver, and " if kind == "gpu" else ""
    extra = "jax" if kind == "cpu" else kind
    return f"It needs {needs}Shardline's extra `{extra}`. In a checkout: pip install '.[{extra}]'"


def unused_chip(settings: Train, system: str = "/") -> str:
    """Says what to install, for when `auto` has taken the CPU. It is empty if there is no chip."""
    if settings.accelerator != "auto" or not (has_tpu_device(system) or gpus(system)):
        return ""
    kind: HardwareKind = "tpu" if has_tpu_device(system) else "gpu"
    advice = how_to_install(kind, None if settings.engine == "auto" else settings.engine)
    return f"This machine has a {kind.upper()}, but training cannot use it. {advice}"


def require_chips(settings: Train, found: int) -> None:
    """Raises InputError if the settings name a TPU of another size than the one found."""
    if "-" in settings.accelerator and found != (asked := requested(settings).replicas):
        raise InputError(
            f"train.accelerator={settings.accelerator} has {asked} cores, and this TPU has {found}."
        )


def prepare_environment(settings: Train) -> None:
    """Checks that the engine is installed, and sets the variables for TensorFlow on a local TPU.

    Call it before importing TensorFlow to train.
    """
    name, has_own_tpu = engine(settings), wants_tpu(settings) and settings.tpu == "local"
    if has_own_tpu and name not in _tpu_engines(settings):
        raise InputError(
            f"train.accelerator={settings.accelerator} cannot train here. "
            + how_to_install("tpu", name)
        )
    if name == "jax":
        require_extra("jax")
    elif has_own_tpu and (libtpu := importlib.util.find_spec("libtpu")) and libtpu.origin:
        # These are what keras-rs sets for its tests on real chips.
        library = str(Path(libtpu.origin).with_name("libtpu.so"))
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
        os.environ.setdefault("PJRT_DEVICE", "TPU")
        os.environ.setdefault("TPU_NAME", "local")
        if "tf_mlir_enable_mlir_bridge" not in (flags := os.environ.get("TF_XLA_FLAGS", "")):
            os.environ["TF_XLA_FLAGS"] = f"{flags} --tf_mlir_enable_mlir_bridge=true".strip()


def image_kind(settings: Train) -> str:
    """Returns the key below `images` of the container image that trains."""
    return "jax" if requested_engine(settings) == "jax" else requested(settings).kind

"""Detects the training hardware, as far as that is possible without importing TensorFlow."""

import glob
import importlib.metadata
import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path

from shardline.base import machine
from shardline.base.errors import InputError
from shardline.records.models import Hardware
from shardline.settings import Train


@dataclass(frozen=True)
class Cluster:
    """This process's place among the hosts that `TF_CONFIG` lists."""

    hosts: int = 1
    is_chief: bool = True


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
    """Returns the hardware that training would likely use here. Only TensorFlow knows for sure.

    `system` is the folder that contains `proc`.
    """
    asked = requested(settings)
    if wants_tpu(settings):
        return asked.replace(kind="tpu")
    count = gpus(system)
    if not count or settings.accelerator == "cpu":
        return asked
    return Hardware(
        kind="gpu", replicas=count if settings.replicas == "auto" else settings.replicas
    )


def gpus(system: str = "/") -> int:
    """Returns the number of GPUs that the NVIDIA driver exposes to this process."""
    count = len(glob.glob(os.path.join(system, "proc/driver/nvidia/gpus/*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, len([name for name in visible.split(",") if name not in ("", "-1")]))


def cluster() -> Cluster:
    """Returns the cluster that `TF_CONFIG` describes, or a single host if it is not set."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = config.get("cluster", {})
        hosts = len(jobs.get("chief", [])) + len(jobs.get("worker", []))
        if hosts < 2:
            return Cluster()
        task = (config["task"]["type"], int(config["task"]["index"]))
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(f"TF_CONFIG is not a cluster and a task in JSON: {error!r}.") from None
    return Cluster(hosts, task == ("chief" if jobs.get("chief") else "worker", 0))


def has_tpu_build() -> bool:
    """Returns whether the installed TensorFlow supports TPUs."""
    try:
        return bool(importlib.metadata.version("tensorflow-tpu"))
    except importlib.metadata.PackageNotFoundError:
        return False


def has_tpu_device(system: str = "/sys") -> bool:
    """Returns whether this machine's PCI bus has a TPU chip. No metadata server is queried."""
    google, chips = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f")
    return any(
        Path(device, "vendor").read_text().strip() == google
        and Path(device, "device").read_text().strip() in chips
        for device in glob.glob(f"{system}/bus/pci/devices/*")
    )


def wants_tpu(settings: Train) -> bool:
    """Returns whether the settings ask for a TPU, or say `auto` on a machine that has one."""
    if settings.accelerator != "auto":
        return requested(settings).kind == "tpu"
    return settings.tpu != "local" or (has_tpu_build() and has_tpu_device())


def prepare_environment(settings: Train) -> None:
    """Sets TensorFlow's environment variables, including those for a local TPU.

    Call it before importing TensorFlow to train.
    """
    machine.prepare_tensorflow()
    if not wants_tpu(settings) or settings.tpu != "local":
        return
    libtpu = importlib.util.find_spec("libtpu")
    if not has_tpu_build() or libtpu is None or libtpu.origin is None:
        raise InputError(
            f"train.accelerator={settings.accelerator} needs the tensorflow-tpu package, which is "
            "not installed here. Use the TPU image, or set train.accelerator=auto."
        )
    library = str(Path(libtpu.origin).with_name("libtpu.so"))
    os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
    os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
    os.environ.setdefault("PJRT_DEVICE", "TPU")

"""Runs each step in a container on this machine, with KFP's `DockerRunner`."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Any

import docker
from kfp import local as kfp_local

from shardline import components, storage
from shardline.base import progress, signals
from shardline.base.errors import InputError
from shardline.pipelines import local
from shardline.pipelines.request import Request
from shardline.records.runs import RunSummary
from shardline.settings import Settings
from shardline.sources import reading
from shardline.storage import globs

_LABEL = "shardline.run"
_FORWARDED_VARIABLES = (
    progress.VARIABLE,
    "STORAGE_EMULATOR_HOST",
    "HF_TOKEN",
    "HF_ENDPOINT",
    "NO_GCE_CHECK",
)


def run(request: Request, scratch: Path) -> RunSummary:
    """Runs the pipeline with one container per step, mounting the local inputs and the root."""
    engine = _engine(request.settings)
    rootless = any("rootless" in option for option in engine.info().get("SecurityOptions", []))
    environment = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
    environment |= {progress.CONTAINER_VARIABLE: "1", "HOME": "/tmp", "USER": "shardline"}
    mounts = folders_to_mount(request)
    places = request.source, request.root
    if any(map(storage.is_on_google, places)) and (key := _credentials()):
        environment["GOOGLE_APPLICATION_CREDENTIALS"], mounts[key] = key, True
    if any(place.startswith("s3://") for place in places):
        environment |= {name: text for name, text in os.environ.items() if name.startswith("AWS_")}
    options: dict[str, Any] = {
        "mounts": [
            docker.types.Mount(path, path, "bind", read_only) for path, read_only in mounts.items()
        ],
        "environment": environment,
        "entrypoint": ["env"],  # The image's own entrypoint starts a Dataflow worker.
        "labels": {_LABEL: request.run_id},
    }
    # Run as this user, who should own the root's files. A rootless engine maps this user to uid 0.
    options["user"] = "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"
    if request.settings.train.accelerator == "gpu":
        options["device_requests"] = [docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])]

    def stop() -> None:
        for container in engine.containers.list(filters={"label": f"{_LABEL}={request.run_id}"}):
            with contextlib.suppress(docker.errors.APIError):  # It may just have ended.
                container.kill(int(signal.SIGINT))

    with signals.on_stop(stop):
        return local.run_with(kfp_local.DockerRunner(**options), request, scratch)


def folders_to_mount(request: Request) -> dict[str, bool]:
    """Returns each local path that the steps need, and whether to mount it read-only.

    Each is mounted at the same path inside the container.
    """
    inputs = reading.required_folders(request.source, request.settings.data)
    for path in map(storage.absolute, request.other_inputs().values()):
        is_pattern = globs.is_pattern(path) and not os.path.exists(path)
        inputs.append(globs.split(path)[0] if is_pattern else path)
    mounts = dict.fromkeys(filter(os.path.exists, inputs), True) | {request.root: False}
    return {path: mounts[path] for path in sorted(mounts) if not storage.is_remote(path)}


def _credentials() -> str | None:
    default = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    path = os.path.abspath(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default)
    return path if os.path.exists(path) else None


def _engine(settings: Settings) -> Any:
    try:
        engine = docker.from_env()
    except docker.errors.DockerException as error:
        raise InputError(
            "No container engine answers. Start Docker, or run `podman system service` and point "
            "DOCKER_HOST at its socket."
        ) from error
    image = settings.images.cpu or components.DEFAULT_IMAGE
    try:
        engine.images.get(image)
    except docker.errors.ImageNotFound:
        raise InputError(
            f"There is no image {image} here. Build it with `make images` or pull it, or name "
            "another with images.cpu."
        ) from None
    return engine

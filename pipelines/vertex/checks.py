"""Refuses what Vertex AI would, before anything is sent and with the setting to change."""

import re

from shardline import placeholders, storage
from shardline.errors import InputError
from shardline.models import weights
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import machines
from shardline.training import hardware

_RESERVED_LABEL = "vertex-ai-pipelines-run-billing-id"


def check(request: Request) -> None:
    """Names every problem at once. An empty source or root is left for whoever starts the run."""
    settings, vertex = request.settings, request.settings.vertex
    problems = []
    if not re.fullmatch(r"[a-z][-a-z0-9:.]+[a-z0-9]", vertex.project):
        problems.append(
            f"vertex.project must be a project's id, not its number; got {vertex.project!r}."
        )
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+", vertex.region):
        problems.append(
            f"vertex.region must be a region such as us-central1; got {vertex.region!r}."
        )
    else:
        try:
            machines.for_training(settings)
        except InputError as error:
            problems.append(str(error))

    paths = {"The source": request.source, "--root": request.root}
    if weights.is_path(settings.model):
        paths["model.weights"] = settings.model.weights
    problems += [
        f"{name} must be a gs:// URI, since Vertex AI cannot read this machine; got {path}."
        for name, path in paths.items()
        if path and not storage.is_remote(path)
    ]
    if not placeholders.is_safe(request.root):
        problems.append(
            f"--root must not hold '{{{{' or '$(', which Vertex AI would replace; "
            f"got {request.root}."
        )
    for kind in dict.fromkeys(("cpu", hardware.requested(settings.train).kind)):
        image = getattr(settings.images, kind)
        if "/" not in image or image.startswith("localhost"):
            problems.append(
                f"images.{kind} must name an image in a registry, as `make push` prints; "
                f"got {image!r}."
            )
    for key, value in vertex.labels.items():
        if (
            not (key[:1].isalpha() and _is_label(key) and _is_label(value))
            or key == _RESERVED_LABEL
        ):
            problems.append(
                f"vertex.labels {key!r}: {value!r} is refused. Use up to 63 lowercase letters, "
                "digits, '_' and '-', and start a key with a letter."
            )
    if vertex.endpoint and not vertex.register_model:
        problems.append("vertex.endpoint needs vertex.register_model=true.")
    if problems:
        raise InputError("\n".join(problems))


def _is_label(text: str) -> bool:
    return re.fullmatch(r"[\w-]{0,63}", text) is not None and text == text.lower()

"""Refuses what Vertex AI would, before anything is sent and with the setting to change."""

import re
from collections.abc import Iterator

from shardline import placeholders, storage
from shardline.errors import InputError
from shardline.models import weights
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import machines
from shardline.registry import journal
from shardline.settings.schema import Vertex
from shardline.training import hardware

_RESERVED_LABEL = "vertex-ai-pipelines-run-billing-id"
_MOST_EMAILS = 3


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
        for step in journal.STEPS:
            try:
                machines.for_step(step, settings)
            except InputError as error:
                problems.append(str(error))
    problems += _about_reaching(vertex)

    paths = {"The source": request.source, "--root": request.root}
    if weights.is_path(settings.model):
        paths["model.weights"] = settings.model.weights
    problems += [
        f"{name} must be a gs:// URI, since Vertex AI reads nothing else; got {path}."
        for name, path in paths.items()
        if path and not storage.is_on_google(path)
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


def _about_reaching(vertex: Vertex) -> Iterator[str]:
    """The network, and the people."""
    if vertex.network and not re.fullmatch(
        r"projects/\d+/global/networks/[a-z][-a-z0-9]*", vertex.network
    ):
        yield (
            "vertex.network must be projects/NUMBER/global/networks/NAME, with the project's "
            f"number and not its id; got {vertex.network!r}."
        )
    subnetwork = r"(https://.+/projects/[^/]+/)?regions/([^/]+)/subnetworks/[a-z][-a-z0-9]*"
    match = re.fullmatch(subnetwork, vertex.subnetwork)
    if vertex.subnetwork and not (match and match[2] == vertex.region):
        yield (
            f"vertex.subnetwork must be regions/{vertex.region}/subnetworks/NAME, or its whole URL "
            f"in a shared network; got {vertex.subnetwork!r}."
        )
    if len(vertex.emails) > _MOST_EMAILS:
        yield (
            f"vertex.emails has {len(vertex.emails)} addresses, and Vertex AI takes at most "
            f"{_MOST_EMAILS}. Use a mailing list."
        )


def _is_label(text: str) -> bool:
    return re.fullmatch(r"[\w-]{0,63}", text) is not None and text == text.lower()

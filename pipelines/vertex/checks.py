"""Rejects a request that Vertex AI would reject, before it is sent, naming the setting to fix."""

import re
from collections.abc import Iterator

from shardline import storage
from shardline.base import placeholders
from shardline.base.errors import InputError
from shardline.cloud.vertex import serving_image
from shardline.pipelines.request import Request
from shardline.recipes import hardware
from shardline.registry import journal
from shardline.settings import Settings
from shardline.settings.schema import Vertex

_RESERVED_LABEL = "vertex-ai-pipelines-run-billing-id"
_MOST_EMAILS = 3

_TPUS: dict[str, dict[str, str | int]] = {
    f"{generation}-{chips}": {
        "machine_type": f"{family}-{chips if chips <= hardware.CHIPS_PER_HOST else 4}t",
        "tpu_topology": topology,
    }
    for generation, family in (("v5e", "ct5lp-hightpu"), ("v6e", "ct6e-standard"))
    for chips, topology in hardware.TOPOLOGIES.items()
}
_TPUS |= {
    "v2-8": {"machine_type": "cloud-tpu", "accelerator_type": "TPU_V2", "accelerator_count": 8},
    "v3-8": {"machine_type": "cloud-tpu", "accelerator_type": "TPU_V3", "accelerator_count": 8},
}
_TPU_REGIONS = {
    "v2": ("us-central1", "europe-west4", "asia-east1"),
    "v3": ("us-central1", "europe-west4"),
    "v5e": ("us-central1", "us-east1", "us-west1", "us-west4"),
    "v6e": (
        *("us-central1", "us-east1", "us-east5", "us-south1", "europe-west4"),
        *("asia-northeast1", "southamerica-west1"),
    ),
}
_GPU_MACHINES = {
    "NVIDIA_L4": {
        1: "g2-standard-12",
        2: "g2-standard-24",
        4: "g2-standard-48",
        8: "g2-standard-96",
    },
    "NVIDIA_TESLA_T4": {1: "n1-standard-8", 2: "n1-standard-16", 4: "n1-standard-32"},
    "NVIDIA_TESLA_A100": {count: f"a2-highgpu-{count}g" for count in (1, 2, 4, 8)},
}
_CPU_MACHINES = sorted(
    (cores, cores * gigabytes, f"n1-{family}-{cores}")
    for family, gigabytes in (("standard", 3.75), ("highmem", 6.5))
    for cores in (4, 8, 16, 32, 64, 96)
)
_TRAINING_CORES = 8
_DISK_GB = range(100, 64_001)


def check(request: Request) -> None:
    """Raises `InputError` with every reason why the request could not run on Vertex AI.

    An empty source or root is allowed, since whoever starts the run can supply it.
    """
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
                machine_for(step, settings)
            except InputError as error:
                problems.append(str(error))
    problems += [*_network_and_email_problems(vertex), *request.secret_problems()]

    paths = {"The source": request.source, "--root": request.root} | request.other_inputs()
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
    for kind in dict.fromkeys(("cpu", hardware.image_kind(settings.train))):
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
    serving = serving_image(settings.images)
    if vertex.endpoint and not serving.startswith(f"{vertex.region}-docker.pkg.dev/"):
        problems.append(
            f"An endpoint takes its image only from Artifact Registry in its own region, so "
            f"images.serving must start with {vertex.region}-docker.pkg.dev/; got {serving!r}."
        )
    if vertex.spot and hardware.is_slice(settings.train):
        problems.append("Vertex AI has no Spot TPUs of several hosts, so leave out vertex.spot.")
    if vertex.endpoint and not vertex.register_model:
        problems.append("vertex.endpoint needs vertex.register_model=true.")
    if problems:
        raise InputError("\n".join(problems))


def _network_and_email_problems(vertex: Vertex) -> Iterator[str]:
    """Yields the problems with the network, subnetwork and email settings."""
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


def machine_for(step: str, settings: Settings) -> dict[str, str | int]:
    """Returns the `machineSpec` of a step that runs as a CustomJob.

    Raises `InputError` if Vertex AI does not offer the requested size.
    """
    size = settings.resources.for_step(step)
    if size.disk_gb != "auto" and size.disk_gb not in _DISK_GB:
        raise InputError(f"On Vertex AI, resources.{step}.disk_gb is from 100 to 64,000.")
    is_fixed = settings.vertex.machine_type or hardware.requested(settings.train).kind != "cpu"
    if step == "train" and is_fixed:
        if (size.cpu, size.memory_gb) != ("auto", "auto"):
            raise InputError(
                "The machine for training follows from train.accelerator or vertex.machine_type, "
                "so leave out resources.train.cpu and resources.train.memory_gb."
            )
        return _training_machine(settings)
    cores = (_TRAINING_CORES if step == "train" else 0) if size.cpu == "auto" else size.cpu
    memory = 0 if size.memory_gb == "auto" else size.memory_gb
    for its_cores, its_memory, name in _CPU_MACHINES:
        if its_cores >= cores and its_memory >= memory:
            return {"machine_type": name}
    raise InputError(f"On Vertex AI, resources.{step} is at most 96 CPUs and 624 GB.")


def smallest_tpu(settings: Settings) -> str:
    """Returns the smallest TPU of the generation that the settings name, or else in their region.

    For a region without TPUs it returns v5e-1, which `check` then rejects.
    """
    asked, region = settings.train.accelerator.partition("-")[0], settings.vertex.region
    offered = [name for name, regions in _TPU_REGIONS.items() if region in regions]
    generations = [asked] if asked in _TPU_REGIONS else offered
    return next((name for name in _TPUS if name.partition("-")[0] in generations), "v5e-1")


def _training_machine(settings: Settings) -> dict[str, str | int]:
    vertex, wanted = settings.vertex, hardware.requested(settings.train)
    if wanted.kind == "cpu":
        return {"machine_type": vertex.machine_type}
    if wanted.kind == "gpu":
        machine = vertex.machine_type or _GPU_MACHINES.get(vertex.gpu_type, {}).get(wanted.replicas)
        if not machine:
            known = "; ".join(f"{name} × {list(counts)}" for name, counts in _GPU_MACHINES.items())
            raise InputError(
                f"No machine is known for {wanted.replicas} × {vertex.gpu_type}. Set "
                f"vertex.machine_type, or choose from {known}."
            )
        return {
            "machine_type": machine,
            "accelerator_type": vertex.gpu_type,
            "accelerator_count": wanted.replicas,
        }

    name = settings.train.accelerator
    if name not in _TPUS:
        raise InputError(
            f"On Vertex AI a TPU is one of {', '.join(_TPUS)}; got train.accelerator={name}."
        )
    if vertex.machine_type not in ("", _TPUS[name]["machine_type"]):
        raise InputError(f"A {name} is a {_TPUS[name]['machine_type']}; unset vertex.machine_type.")
    regions = _TPU_REGIONS[name.partition("-")[0]]
    if vertex.region not in regions:
        raise InputError(
            f"Vertex AI does not train on a {name} in {vertex.region}. Set vertex.region to one of "
            f"{', '.join(regions)}."
        )
    return _TPUS[name]

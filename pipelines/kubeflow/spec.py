"""The pipeline for a cluster: each step a pod, with its volume, secrets and resources."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from kfp import dsl, kubernetes
from typing_extensions import override

from shardline import storage
from shardline.base import pod
from shardline.base.errors import InputError
from shardline.pipelines import dag
from shardline.pipelines.request import Request
from shardline.recipes import hardware
from shardline.recipes import recipe as recipes
from shardline.settings import Settings

_SECRET = "/var/secrets/shardline"
_RETRY_WITHIN = "720h"
"""The time limit for all attempts of a step, counted from the start of the first. Argo kills a
retry that is still running at the limit, which is 1 h by default."""
_SCRATCH = "/scratch"
_CPUS_AND_GIGABYTES = {
    "scan": (1, 4),
    "shard": (2, 8),
    "train": (2, 8),
    "evaluate": (2, 6),
    "promote": (0.5, 2),
}
_TPUS = {
    f"{generation}-{chips}": {
        "cloud.google.com/gke-tpu-accelerator": name,
        "cloud.google.com/gke-tpu-topology": hardware.TOPOLOGIES[chips],
    }
    for generation, name in (("v5e", "tpu-v5-lite-podslice"), ("v6e", "tpu-v6e-slice"))
    for chips in (1, 4, 8)
}
"""The labels of GKE's nodes for each TPU of one host."""
_CPUS_AND_GIGABYTES_PER_CHIP = 16, 32
"""Most of a TPU host, which the input pipeline needs, and which no other pod can use anyway."""


class Platform(dag.Platform):
    """Turns steps into pods. There is no exit handler: older clusters cannot give it a status."""

    def __init__(self, settings: Settings, knows_retry_policy: bool) -> None:
        super().__init__(settings)
        # Without a policy, a cluster retries either lost pods or failed steps, as it is configured.
        self._policy = "Always" if knows_retry_policy else None

    @override
    def task(self, step: str, **arguments: Any) -> Any:
        task = super().task(step, **arguments)
        retries = self.settings.kubeflow.retries
        task.set_retry(retries, "60s", backoff_max_duration=_RETRY_WITHIN, policy=self._policy)
        self._give_access(task)
        self._give_resources(task, step)
        return task

    def _give_access(self, task: Any) -> None:
        cluster = self.settings.kubeflow
        if cluster.volume:
            kubernetes.mount_pvc(task, *cluster.volume.split(":"))
        if cluster.pull_secret:
            kubernetes.set_image_pull_secrets(task, [cluster.pull_secret])
        if cluster.secret:
            kubernetes.use_secret_as_volume(task, cluster.secret, _SECRET)
            task.set_env_variable(pod.SECRET_VARIABLE, _SECRET)

    def _give_resources(self, task: Any, step: str) -> None:
        cluster, size = self.settings.kubeflow, self.settings.resources.for_step(step)
        cpus, gigabytes = _CPUS_AND_GIGABYTES[step]
        wanted = hardware.requested(self.settings.train)
        if step == "train" and wanted.kind == "tpu":
            cpus, gigabytes = (each * wanted.replicas for each in _CPUS_AND_GIGABYTES_PER_CHIP)
        task.set_cpu_request(f"{math.ceil(1000 * (cpus if size.cpu == 'auto' else size.cpu))}m")
        # The limit is also what the steps size their caches by.
        memory = f"{math.ceil(1000 * (gigabytes if size.memory_gb == 'auto' else size.memory_gb))}M"
        task.set_memory_request(memory).set_memory_limit(memory)
        if size.disk_gb != "auto":
            kubernetes.empty_dir_mount(task, "scratch", _SCRATCH, size_limit=f"{size.disk_gb}G")
            task.set_env_variable("TMPDIR", _SCRATCH)
        own = cluster.train_node_selector if step == "train" else {}
        pool = _TPUS.get(self.settings.train.accelerator, {}) if step == "train" else {}
        for label, value in (cluster.node_selector | pool | own).items():
            kubernetes.add_node_selector(task, label, value)
        if step == "train" and wanted.kind != "cpu":
            resource = "google.com/tpu" if wanted.kind == "tpu" else cluster.gpu_resource
            task.set_accelerator_type(resource).set_accelerator_limit(wanted.replicas)
            kubernetes.add_toleration(task, resource, "Exists", effect="NoSchedule")

    @override
    def pipeline(self, function: Callable[..., None]) -> Any:
        return dsl.pipeline(function, name=self.settings.kubeflow.name)


def build(request: Request, knows_retry_policy: bool = False) -> Any:
    """Checks the request, and returns the pipeline for a cluster."""
    request = validate(request)
    return dag.build(Platform(request.settings, knows_retry_policy), request.source, request.root)


def validate(request: Request) -> Request:
    """Returns the request as it will run. Raises `InputError` with all its `problems`, if any."""
    settings = recipes.without_idle_accelerator(request.settings)
    request = dataclasses.replace(request, settings=settings)
    if found := list(problems(request)):
        raise InputError("\n".join(found))
    return request


def problems(request: Request) -> Iterator[str]:
    """Yields each reason why the request could not run on a cluster.

    An empty source or root is allowed, since whoever starts the run can supply it.
    """
    settings = request.settings
    mount = settings.kubeflow.volume.partition(":")[2]
    paths = {"The source": request.source, "--root": request.root} | request.other_inputs()
    for name, path in paths.items():
        if (
            path
            and not storage.is_remote(path)
            and not (mount and f"{path}/".startswith(f"{mount}/"))
        ):
            where = f"below {mount}" if mount else "on a kubeflow.volume=CLAIM:/mount/path"
            yield f"{name} must be in a bucket or {where}, since steps share no disk; got {path}."
    yield from request.secret_problems()
    if hardware.requested(settings.train).kind == "tpu":
        if settings.train.accelerator not in _TPUS:
            yield (
                f"A step on a cluster is one pod, so its TPU is one of {', '.join(_TPUS)}; got "
                f"train.accelerator={settings.train.accelerator}."
            )
            return
        if request.root and not storage.is_remote(request.root):
            yield (
                "With a TPU, --root must be in a bucket. That step runs as the superuser, whose "
                "files on a volume the other steps could not replace."
            )
    for needed in dict.fromkeys(("cpu", hardware.image_kind(settings.train))):
        if not getattr(settings.images, needed):
            yield f"images.{needed} must name an image that the cluster can pull."

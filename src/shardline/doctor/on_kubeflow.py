"""The checks for a Kubeflow cluster."""

from collections.abc import Iterator

from shardline.doctor import check, places, registry
from shardline.doctor.check import Check
from shardline.errors import ShardlineError
from shardline.pipelines.kubeflow import cluster, spec
from shardline.pipelines.request import Request
from shardline.settings.schema import Kubeflow
from shardline.training import hardware


def checks(request: Request) -> Iterator[Check]:
    """Through the API of Kubeflow Pipelines, which does not show Kubernetes' own objects."""
    settings = request.settings
    if problems := list(spec.problems(request)):
        yield check.failed("settings", "\n".join(problems), "Correct the settings.")
        yield check.unchecked("the rest", "The settings come first.")
        return
    yield check.ok("settings", "The steps can reach the source and the root.")
    yield _api(settings.kubeflow)
    yield from places.from_here(request)
    for kind in dict.fromkeys(("cpu", hardware.requested(settings.train).kind)):
        found, image = registry.checked(kind, getattr(settings.images, kind))
        if image and found.status == "ok" and not image.is_unprivileged:
            detail = "It runs as the superuser, which a restricted namespace refuses."
            found = check.unchecked(found.name, detail, "End its Dockerfile with USER 1000.")
        yield found
    kubectl = f"kubectl describe -n {settings.kubeflow.namespace or 'kubeflow'}"
    if claim := settings.kubeflow.volume.partition(":")[0]:
        detail = "That each step's node can mount the claim, and user 1000 write to it."
        yield check.unchecked("volume", detail, f"{kubectl} pvc {claim}")
    if secret := settings.kubeflow.secret:
        yield check.unchecked(
            "secret", "That it exists, with the right keys.", f"{kubectl} secret {secret}"
        )
    yield check.unchecked(
        "nodes", "That some node has room for each step.", "kubectl describe nodes"
    )


def _api(settings: Kubeflow) -> Check:
    try:
        with cluster.explaining_errors(settings):
            cluster.client(settings).list_experiments(namespace=settings.namespace)
    except ShardlineError as error:
        detail, _, fix = str(error).partition("\n")
        return check.failed("Kubeflow Pipelines", detail, fix or "Check kubeflow.host.")
    return check.ok("Kubeflow Pipelines", f"{settings.host} answers, and lets you in.")

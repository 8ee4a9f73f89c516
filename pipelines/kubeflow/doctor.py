"""The checks for a Kubeflow cluster."""

from collections.abc import Iterator

from shardline.base.errors import ShardlineError
from shardline.pipelines import doctor
from shardline.pipelines.kubeflow import runs, spec
from shardline.pipelines.request import Request
from shardline.recipes import hardware
from shardline.records.answers import Check
from shardline.settings.schema import Kubeflow


def checks(request: Request) -> Iterator[Check]:
    """Yields the checks of the settings, the cluster's API, the source, the root and the images.

    The Kubeflow Pipelines API does not show Kubernetes objects, so the volume, the secret and the
    nodes are reported as unchecked.
    """
    settings = request.settings
    if problems := list(spec.problems(request)):
        yield doctor.failed("settings", "\n".join(problems), "Correct the settings.")
        yield doctor.unchecked("the rest", "The settings come first.")
        return
    yield doctor.ok("settings", "The steps can reach the source and the root.")
    yield _check_api(settings.kubeflow)
    yield from doctor.check_places(request)
    for kind in dict.fromkeys(("cpu", hardware.image_kind(settings.train))):
        found, image = doctor.check_image(kind, getattr(settings.images, kind))
        if image and found.status == "ok" and not image.is_unprivileged:
            detail = "It runs as the superuser, which a restricted namespace refuses."
            found = doctor.unchecked(found.name, detail, "End its Dockerfile with USER 1000.")
        yield found
    kubectl = f"kubectl describe -n {settings.kubeflow.namespace or 'kubeflow'}"
    if claim := settings.kubeflow.volume.partition(":")[0]:
        detail = "That each step's node can mount the claim, and user 1000 write to it."
        yield doctor.unchecked("volume", detail, f"{kubectl} pvc {claim}")
    if secret := settings.kubeflow.secret:
        yield doctor.unchecked(
            "secret", "That it exists, with the right keys.", f"{kubectl} secret {secret}"
        )
    yield doctor.unchecked(
        "nodes", "That some node has room for each step.", "kubectl describe nodes"
    )


def _check_api(settings: Kubeflow) -> Check:
    try:
        with runs.explaining_errors(settings):
            api = runs.client(settings)
            version = ".".join(map(str, runs.version(api))) or "unknown"
            api.list_experiments(namespace=settings.namespace)
    except ShardlineError as error:
        detail, _, fix = str(error).partition("\n")
        return doctor.failed("Kubeflow Pipelines", detail, fix or "Check kubeflow.host.")
    return doctor.ok(
        "Kubeflow Pipelines", f"{settings.host} lets you in. Its version is {version}."
    )

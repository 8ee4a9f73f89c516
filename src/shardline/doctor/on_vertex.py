"""The checks for Vertex AI."""

from collections.abc import Iterator

from google.api_core.exceptions import NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import Request as Transport

from shardline.cloud import images, rest
from shardline.doctor import check, needs, permissions, places, registry
from shardline.doctor.check import Check
from shardline.doctor.permissions import FAILURES
from shardline.errors import InputError, first_line
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import checks as rules
from shardline.settings import Settings
from shardline.storage import bucket
from shardline.training import hardware


def checks(request: Request) -> Iterator[Check]:
    """It stops where nothing further could be asked."""
    settings = request.settings
    try:
        rules.check(request)
    except InputError as error:
        fix = "Correct the settings. `tofu output -raw settings` in deploy/ prints ones that fit."
        yield check.failed("settings", str(error), fix)
        yield check.unchecked("the rest", "The settings come first.")
        return
    yield check.ok("settings", f"{settings.vertex.project} in {settings.vertex.region}.")
    try:
        api = rest.Api()
        if not isinstance(api.credentials, AnonymousCredentials):
            api.credentials.refresh(Transport())
    except FAILURES as error:
        yield check.failed(
            "credentials", first_line(error), "gcloud auth application-default login"
        )
        yield check.unchecked("the rest", "The credentials come first.")
        return
    yield check.ok("credentials", "They are accepted.")
    yield _apis(api, settings.vertex.project)
    yield _bucket(api, request)
    yield from places.from_here(request)
    yield from permissions.of_both(api, request)
    yield from _images(settings, api.credentials.token)
    yield from _beyond_reach(settings)


def _apis(api: rest.Api, project: str) -> Check:
    names = [f"{name}.googleapis.com" for name in needs.APIS]
    try:
        states = [api.call("serviceusage", f"v1/projects/{project}/services/{n}") for n in names]
    except FAILURES as error:
        return check.unchecked(
            "APIs", first_line(error), f"gcloud services list --project={project}"
        )
    if off := [
        name for name, state in zip(names, states, strict=True) if state.get("state") != "ENABLED"
    ]:
        fix = f"gcloud services enable {' '.join(off)} --project={project}"
        return check.failed("APIs", f"Not enabled: {', '.join(off)}.", fix)
    return check.ok("APIs", f"{', '.join(needs.APIS)} are enabled.")


def _bucket(api: rest.Api, request: Request) -> Check:
    """Steps write their outputs through a mount, which some kinds of bucket do not support."""
    if not request.root:
        return check.unchecked("bucket", "No root was given.", "Give --root.")
    name, vertex = bucket.split(request.root)[0], request.settings.vertex
    create = (
        f"gcloud storage buckets create gs://{{}} --location={vertex.region} "
        f"--project={vertex.project}"
    )
    try:
        found = api.call("storage", f"storage/v1/b/{name}")
    except NotFound:
        return check.failed("bucket", f"There is no bucket {name}.", create.format(name))
    except FAILURES as error:
        return check.unchecked("bucket", first_line(error))
    location, update = (
        str(found.get("location")).lower(),
        f"gcloud storage buckets update gs://{name}",
    )
    if location != vertex.region:
        fix = f"{create.format('ANOTHER_NAME')}, and put the root there."
        return check.failed("bucket", f"{name} is in {location}, and not in {vertex.region}.", fix)
    if found.get("retentionPolicy"):
        return check.failed(
            "bucket", f"{name} has a retention policy.", f"{update} --clear-retention-period"
        )
    if found.get("versioning", {}).get("enabled"):
        return check.failed("bucket", f"{name} keeps versions.", f"{update} --no-versioning")
    return check.ok("bucket", f"{name} is in {location}.")


def _images(settings: Settings, token: str | None) -> Iterator[Check]:
    found, cpu = registry.checked("cpu", settings.images.cpu, token)
    yield found
    if (kind := hardware.requested(settings.train).kind) != "cpu":
        yield registry.checked(kind, getattr(settings.images, kind), token)[0]
    if settings.vertex.register_model:
        yield registry.checked("serving", images.for_serving(settings.images), token)[0]
    if cpu and settings.beam.runner.lower() in ("auto", "dataflow", "dataflowrunner"):
        reference = images.for_dataflow(settings.images, cpu.is_unprivileged)
        found, worker = registry.checked("dataflow", reference, token)
        if worker and worker.is_unprivileged:
            fix = "Set images.dataflow to the shardline-dataflow image that `make push` builds."
            found = check.failed(found.name, f"{reference} does not run as the superuser.", fix)
        yield found


def _beyond_reach(settings: Settings) -> Iterator[Check]:
    vertex, kind = settings.vertex, hardware.requested(settings.train).kind
    if kind != "cpu":
        page = f"https://console.cloud.google.com/iam-admin/quotas?project={vertex.project}"
        detail = f"Without training quota for a {settings.train.accelerator}, the job only waits."
        yield check.unchecked("quota", detail, page)
    detail = "Organisation policies, the network, encryption keys, and access across projects."
    yield check.unchecked("policies", detail)

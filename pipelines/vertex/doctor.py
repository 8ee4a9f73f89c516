"""What `doctor` checks for Vertex AI. The Terraform module in deploy/ grants exactly `NEEDS`."""

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from google.api_core.exceptions import GoogleAPIError, NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request as Transport
from google.oauth2.credentials import Credentials
from requests import RequestException

from shardline import storage
from shardline.base.errors import InputError, first_line
from shardline.cloud import vertex
from shardline.pipelines import doctor
from shardline.pipelines.request import Request
from shardline.pipelines.vertex import checks as rules
from shardline.recipes import hardware
from shardline.records.answers import Check
from shardline.settings import Settings
from shardline.storage import bucket

APIS = ("aiplatform", "artifactregistry", "compute", "dataflow", "storage")
"""The APIs that a run needs. Terraform also enables those for these checks and for its alert."""

Principal = Literal["user", "pipeline"]
Resource = Literal["project", "bucket", "source", "repository", "pipeline", "endpoint"]
"""What a role is granted on. "pipeline" and "endpoint" mean their service accounts."""

FAILURES = (GoogleAPIError, GoogleAuthError, RequestException)
REPOSITORY = re.compile(r"([a-z0-9-]+)-docker\.pkg\.dev/([^/]+)/([^/]+)/")


class Need(NamedTuple):
    """The permissions that are checked, and the narrowest predefined role that has them."""

    who: Principal
    on: Resource
    role: str
    permissions: tuple[str, ...]


def _each(prefix: str, names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}" for name in names.split())


_OBJECTS = _each("storage.objects", "create delete get list")
_ACT_AS = ("iam.serviceAccounts.actAs",)

NEEDS = (
    Need(
        "user",
        "project",
        "roles/aiplatform.user",
        _each("aiplatform", "pipelineJobs.create pipelineJobs.get schedules.create"),
    ),
    Need(
        "user", "project", "roles/serviceusage.serviceUsageConsumer", ("serviceusage.services.use",)
    ),
    Need("user", "bucket", "roles/storage.objectUser", _OBJECTS),
    Need("user", "bucket", "roles/storage.legacyBucketReader", ("storage.buckets.get",)),
    Need(
        "user",
        "repository",
        "roles/artifactregistry.writer",
        ("artifactregistry.repositories.uploadArtifacts",),
    ),
    Need("user", "pipeline", "roles/iam.serviceAccountUser", _ACT_AS),
    Need(
        "user",
        "pipeline",
        "roles/iam.serviceAccountTokenCreator",
        ("iam.serviceAccounts.getAccessToken",),
    ),
    Need("user", "endpoint", "roles/iam.serviceAccountUser", _ACT_AS),
    Need(
        "pipeline",
        "project",
        "roles/aiplatform.user",
        _each("aiplatform", "customJobs.create metadataStores.get models.upload endpoints.deploy"),
    ),
    Need(
        "pipeline", "project", "roles/dataflow.developer", _each("dataflow.jobs", "create cancel")
    ),
    Need("pipeline", "project", "roles/dataflow.worker", ("dataflow.workItems.lease",)),
    Need("pipeline", "bucket", "roles/storage.objectUser", _OBJECTS),
    Need("pipeline", "bucket", "roles/storage.legacyBucketReader", ("storage.buckets.get",)),
    Need("pipeline", "source", "roles/storage.objectViewer", _each("storage.objects", "get list")),
    Need(
        "pipeline",
        "repository",
        "roles/artifactregistry.reader",
        ("artifactregistry.repositories.downloadArtifacts",),
    ),
    Need("pipeline", "pipeline", "roles/iam.serviceAccountUser", _ACT_AS),
    Need("pipeline", "endpoint", "roles/iam.serviceAccountUser", _ACT_AS),
)
OPTIONAL_ROLES = (
    "roles/artifactregistry.writer",
    "roles/iam.serviceAccountTokenCreator",
    "roles/serviceusage.serviceUsageConsumer",
)
"""Roles that only pushing images and these checks need. A run works without them."""


class _Target(NamedTuple):
    service: str
    path: str
    command: str
    """The start of the gcloud command that grants a role on this resource."""


def _targets(request: Request) -> dict[Resource, _Target]:
    vertex, grant = request.settings.vertex, "add-iam-policy-binding"
    found: dict[Resource, _Target] = {
        "project": _Target(
            "cloudresourcemanager",
            f"v1/projects/{vertex.project}",
            f"projects {grant} {vertex.project}",
        )
    }
    places: dict[Resource, str] = {"bucket": request.root, "source": request.source}
    for resource, path in places.items():
        if storage.is_on_google(path):
            name = bucket.split(path)[0]
            found[resource] = _Target(
                "storage", f"storage/v1/b/{name}", f"storage buckets {grant} gs://{name}"
            )
    accounts: dict[Resource, str] = {
        "pipeline": vertex.service_account,
        "endpoint": vertex.endpoint_service_account,
    }
    for resource, account in accounts.items():
        if account:
            path = f"v1/projects/-/serviceAccounts/{account}"
            found[resource] = _Target("iam", path, f"iam service-accounts {grant} {account}")
    if match := REPOSITORY.match(request.settings.images.cpu):
        path = "projects/{1}/locations/{0}/repositories/{2}".format(*match.groups())
        found["repository"] = _Target(
            "artifactregistry", f"v1/{path}", f"artifacts repositories {grant} {path}"
        )
    return found


def _granted_permissions(api: vertex.Api, target: _Target, wanted: list[str]) -> set[str]:
    if target.service == "storage":
        answer = api.call("storage", f"{target.path}/iam/testPermissions", permissions=wanted)
    else:
        answer = api.call(
            target.service, f"{target.path}:testIamPermissions", {"permissions": wanted}
        )
    return set(answer.get("permissions", ()))


def _check_permissions(api: vertex.Api, request: Request) -> Iterator[Check]:
    """Checks the permissions of the user, whose client is `api`, and of the pipeline's account."""
    yield from _check_permissions_of("user", "user:YOUR_ADDRESS", api, request)
    name, account = "pipeline's permissions", request.settings.vertex.service_account
    if not account:
        detail = (
            "It runs as Compute Engine's default account, which may have too few roles or too many."
        )
        yield doctor.unchecked(name, detail, "Set vertex.service_account; deploy/ makes one.")
        return
    try:
        path = f"v1/projects/-/serviceAccounts/{account}:generateAccessToken"
        token = api.call("iamcredentials", path, {"scope": [vertex.SCOPE]})["accessToken"]
    except FAILURES as error:
        fix = f"Get roles/iam.serviceAccountTokenCreator on {account}, and check again."
        yield doctor.unchecked(name, f"You cannot ask as that account: {first_line(error)}", fix)
        return
    yield from _check_permissions_of(
        "pipeline", f"serviceAccount:{account}", vertex.Api(Credentials(token)), request
    )


def _check_permissions_of(
    who: Principal, member: str, api: vertex.Api, request: Request
) -> Iterator[Check]:
    targets = _targets(request)
    own = (need for need in NEEDS if need.who == who and need.on in targets)
    for resource, group in itertools.groupby(own, lambda need: need.on):
        name, target = f"{who}'s permissions on the {resource}", targets[resource]
        if target.service == "iam":
            name += "'s account"
        if not (wanted := [need for need in group if need.role not in OPTIONAL_ROLES]):
            continue
        try:
            held = _granted_permissions(
                api, target, [p for need in wanted for p in need.permissions]
            )
        except FAILURES as error:
            yield doctor.unchecked(name, first_line(error))
            continue
        yield _check_roles(name, wanted, held, f"gcloud {target.command} --member={member}")


def _check_roles(name: str, wanted: list[Need], held: set[str], grant: str) -> Check:
    lacking = [need for need in wanted if not held.issuperset(need.permissions)]
    if not lacking:
        return doctor.ok(name, f"As in {', '.join(need.role for need in wanted)}.")
    missing = ", ".join(p for need in lacking for p in need.permissions if p not in held)
    fix = "\n".join(f"{grant} --role={need.role}" for need in lacking)
    return doctor.failed(name, f"It lacks {missing}.", fix)


def checks(request: Request) -> Iterator[Check]:
    """Yields the checks for Vertex AI. Stops early if the settings or the credentials are bad."""
    settings = request.settings
    try:
        rules.check(request)
    except InputError as error:
        fix = "Correct the settings. `tofu output -raw settings` in deploy/ prints ones that fit."
        yield doctor.failed("settings", str(error), fix)
        yield doctor.unchecked("the rest", "The settings come first.")
        return
    yield doctor.ok("settings", f"{settings.vertex.project} in {settings.vertex.region}.")
    try:
        api = vertex.Api()
        if not isinstance(api.credentials, AnonymousCredentials):
            api.credentials.refresh(Transport())
    except FAILURES as error:
        yield doctor.failed(
            "credentials", first_line(error), "gcloud auth application-default login"
        )
        yield doctor.unchecked("the rest", "The credentials come first.")
        return
    yield doctor.ok("credentials", "They are accepted.")
    yield _check_apis(api, settings.vertex.project)
    yield _check_bucket(api, request)
    yield from doctor.check_places(request)
    yield from _check_permissions(api, request)
    yield from _check_images(settings, api.credentials.token)
    yield from _manual_checks(settings)


def _check_apis(api: vertex.Api, project: str) -> Check:
    names = [f"{name}.googleapis.com" for name in APIS]
    try:
        states = [api.call("serviceusage", f"v1/projects/{project}/services/{n}") for n in names]
    except FAILURES as error:
        return doctor.unchecked(
            "APIs", first_line(error), f"gcloud services list --project={project}"
        )
    if off := [
        name for name, state in zip(names, states, strict=True) if state.get("state") != "ENABLED"
    ]:
        fix = f"gcloud services enable {' '.join(off)} --project={project}"
        return doctor.failed("APIs", f"Not enabled: {', '.join(off)}.", fix)
    return doctor.ok("APIs", f"{', '.join(APIS)} are enabled.")


def _check_bucket(api: vertex.Api, request: Request) -> Check:
    """Checks the root's bucket: its region, retention policy and versioning.

    Steps write their outputs through a mount, which some kinds of bucket do not support.
    """
    if not request.root:
        return doctor.unchecked("bucket", "No root was given.", "Give --root.")
    name, vertex = bucket.split(request.root)[0], request.settings.vertex
    create = (
        f"gcloud storage buckets create gs://{{}} --location={vertex.region} "
        f"--project={vertex.project}"
    )
    try:
        found = api.call("storage", f"storage/v1/b/{name}")
    except NotFound:
        return doctor.failed("bucket", f"There is no bucket {name}.", create.format(name))
    except FAILURES as error:
        return doctor.unchecked("bucket", first_line(error))
    location = str(found.get("location")).lower()
    update = f"gcloud storage buckets update gs://{name}"
    if location != vertex.region:
        fix = f"{create.format('ANOTHER_NAME')}, and put the root there."
        return doctor.failed("bucket", f"{name} is in {location}, and not in {vertex.region}.", fix)
    if found.get("retentionPolicy"):
        return doctor.failed(
            "bucket", f"{name} has a retention policy.", f"{update} --clear-retention-period"
        )
    if found.get("versioning", {}).get("enabled"):
        return doctor.failed("bucket", f"{name} keeps versions.", f"{update} --no-versioning")
    return doctor.ok("bucket", f"{name} is in {location}.")


def _check_images(settings: Settings, token: str | None) -> Iterator[Check]:
    found, cpu = doctor.check_image("cpu", settings.images.cpu, token)
    yield found
    if (kind := hardware.image_kind(settings.train)) != "cpu":
        yield doctor.check_image(kind, getattr(settings.images, kind), token)[0]
    if settings.vertex.register_model:
        yield doctor.check_image("serving", vertex.serving_image(settings.images), token)[0]
    if cpu and settings.beam.runner.lower() in ("auto", "dataflow", "dataflowrunner"):
        reference = vertex.dataflow_image(settings.images, cpu.is_unprivileged)
        found, worker = doctor.check_image("dataflow", reference, token)
        if worker and worker.is_unprivileged:
            fix = "Set images.dataflow to the shardline-dataflow image that `make push` builds."
            found = doctor.failed(found.name, f"{reference} does not run as the superuser.", fix)
        yield found


def _manual_checks(settings: Settings) -> Iterator[Check]:
    vertex, kind = settings.vertex, hardware.requested(settings.train).kind
    if kind != "cpu":
        page = f"https://console.cloud.google.com/iam-admin/quotas?project={vertex.project}"
        detail = f"Without training quota for a {settings.train.accelerator}, the job only waits."
        yield doctor.unchecked("quota", detail, page)
    detail = "Organisation policies, the network, encryption keys, and access across projects."
    yield doctor.unchecked("policies", detail)

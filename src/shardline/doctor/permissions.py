"""Whether the user and the pipeline's account may do what a run does. Google is asked as each."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError
from google.oauth2.credentials import Credentials
from requests import RequestException

from shardline import storage
from shardline.cloud import rest
from shardline.doctor import check, needs
from shardline.doctor.check import Check
from shardline.doctor.needs import Need, Principal, Resource
from shardline.errors import first_line
from shardline.pipelines.request import Request
from shardline.storage import bucket

FAILURES = (GoogleAPIError, GoogleAuthError, RequestException)
REPOSITORY = re.compile(r"([a-z0-9-]+)-docker\.pkg\.dev/([^/]+)/([^/]+)/")


class _Target(NamedTuple):
    service: str
    path: str
    command: str
    """The start of the one that grants a role on it."""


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


def _held(api: rest.Api, target: _Target, wanted: list[str]) -> set[str]:
    if target.service == "storage":
        answer = api.call("storage", f"{target.path}/iam/testPermissions", permissions=wanted)
    else:
        answer = api.call(
            target.service, f"{target.path}:testIamPermissions", {"permissions": wanted}
        )
    return set(answer.get("permissions", ()))


def of_both(api: rest.Api, request: Request) -> Iterator[Check]:
    """`api` is the user's."""
    yield from _of("user", "user:YOUR_ADDRESS", api, request)
    name, account = "pipeline's permissions", request.settings.vertex.service_account
    if not account:
        detail = (
            "It runs as Compute Engine's default account, which may have too few roles or too many."
        )
        yield check.unchecked(name, detail, "Set vertex.service_account; deploy/ makes one.")
        return
    try:
        path = f"v1/projects/-/serviceAccounts/{account}:generateAccessToken"
        token = api.call("iamcredentials", path, {"scope": [rest.SCOPE]})["accessToken"]
    except FAILURES as error:
        fix = f"Get roles/iam.serviceAccountTokenCreator on {account}, and check again."
        yield check.unchecked(name, f"You cannot ask as that account: {first_line(error)}", fix)
        return
    yield from _of("pipeline", f"serviceAccount:{account}", rest.Api(Credentials(token)), request)


def _of(who: Principal, member: str, api: rest.Api, request: Request) -> Iterator[Check]:
    targets = _targets(request)
    own = (need for need in needs.NEEDS if need.who == who and need.on in targets)
    for resource, group in itertools.groupby(own, lambda need: need.on):
        name, target = f"{who}'s permissions on the {resource}", targets[resource]
        if target.service == "iam":
            name += "'s account"
        if not (wanted := [need for need in group if need.role not in needs.OPTIONAL_ROLES]):
            continue
        try:
            held = _held(api, target, [p for need in wanted for p in need.permissions])
        except FAILURES as error:
            yield check.unchecked(name, first_line(error))
            continue
        yield _judged(name, wanted, held, f"gcloud {target.command} --member={member}")


def _judged(name: str, wanted: list[Need], held: set[str], grant: str) -> Check:
    lacking = [need for need in wanted if not held.issuperset(need.permissions)]
    if not lacking:
        return check.ok(name, f"As in {', '.join(need.role for need in wanted)}.")
    missing = ", ".join(p for need in lacking for p in need.permissions if p not in held)
    fix = "\n".join(f"{grant} --role={need.role}" for need in lacking)
    return check.failed(name, f"It lacks {missing}.", fix)

"""What `doctor` checks on every platform: the source, the root and the container images."""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import requests

from shardline import storage
from shardline.base.errors import first_line
from shardline.cloud import vertex
from shardline.pipelines.request import Request
from shardline.records.answers import Check
from shardline.sources import reading

_FIX = "Check its address and your credentials; the bucket must exist."

VERSION_LABEL = "org.opencontainers.image.version"

_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *("oci.image.index.v1", "oci.image.manifest.v1"),
        *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
    )
)
_GOOGLE_REGISTRIES = re.compile(r".+\.pkg\.dev|(.+\.)?gcr\.io")
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")
_TIMEOUT_SECONDS = 30


def ok(name: str, detail: str) -> Check:
    """Returns a check that passed."""
    return Check(name=name, status="ok", detail=detail)


def failed(name: str, detail: str, fix: str) -> Check:
    """Returns a check that found a problem on which a run would fail."""
    return Check(name=name, status="failed", detail=detail, fix=fix)


def unchecked(name: str, detail: str, fix: str = "") -> Check:
    """Returns a check that could not be made from this machine."""
    return Check(name=name, status="unchecked", detail=detail, fix=fix)


def check_places(request: Request) -> Iterator[Check]:
    """Checks that a remote source exists, and that a remote root is writable.

    It uses the user's credentials. One small file is written to the root, and deleted again.
    """
    if not request.source:
        yield unchecked("source", "None was given.", "Give it as the argument.")
    elif storage.is_remote(request.source):
        yield _check_source(request)
    if storage.is_remote(request.root):
        yield _check_root(request.root)


def _check_source(request: Request) -> Check:
    try:
        if reading.required_folders(request.source, request.settings.data):
            return ok("source", f"{request.source} is there.")
    except OSError as error:
        return failed("source", f"{request.source}: {error.strerror}.", _FIX)
    return failed("source", f"There is nothing at {request.source}.", _FIX)


def _check_root(root: str) -> Check:
    probe = storage.join(root, "work", secrets.token_hex(8), "0.json")
    try:
        try:
            storage.create(probe, b"{}")
        finally:
            storage.delete(probe)
    except OSError as error:
        return failed("root", f"{root}: {error.strerror}.", _FIX)
    return ok("root", f"{root} can be written.")


class Image(NamedTuple):
    """A container image, as its registry describes it."""

    platforms: list[str]
    version: str = ""
    user: str = ""

    @property
    def is_unprivileged(self) -> bool:
        """Whether it runs as someone other than the superuser."""
        return self.user.partition(":")[0] not in ("", "0", "root")


def _registry_reader(reference: str, google_token: str | None) -> tuple[Callable[[str], Any], str]:
    """Returns a function that gets JSON from the image's repository, and the tag or digest."""
    host, _, path = reference.partition("/")
    name, _, tag = path.partition("@")[0].partition(":")
    base = f"{'http' if _LOOPBACK.fullmatch(host) else 'https'}://{host}"
    if not _LOOPBACK.fullmatch(host) and vertex.ENDPOINT_VARIABLE in os.environ:
        base = vertex.address(host)
    session = requests.Session()
    session.headers["Accept"] = _MANIFESTS
    if google_token and _GOOGLE_REGISTRIES.fullmatch(host):  # Send the token to Google only.
        session.headers["Authorization"] = f"Bearer {google_token}"

    def get(part: str) -> Any:
        response = session.get(f"{base}/v2/{name}/{part}", timeout=_TIMEOUT_SECONDS)
        asked = dict(re.findall(r'(\w+)="([^"]*)"', response.headers.get("WWW-Authenticate", "")))
        if (
            response.status_code == 401
            and "realm" in asked
            and "Authorization" not in session.headers
        ):
            granted = session.get(asked.pop("realm"), params=asked, timeout=_TIMEOUT_SECONDS)
            granted.raise_for_status()  # Even a public image needs a token, which anyone may get.
            session.headers["Authorization"] = f"Bearer {granted.json()['token']}"
            return get(part)
        response.raise_for_status()
        return response.json()

    return get, path.partition("@")[2] or tag or "latest"


def _describe_image(reference: str, google_token: str | None) -> Image:
    """Reads an image's description. For a multi-platform image, it reads the linux/amd64 one."""
    get, tag = _registry_reader(reference, google_token)
    manifest = get(f"manifests/{tag}")
    if "manifests" in manifest:
        digests = {_platform(m.get("platform", {})): m["digest"] for m in manifest["manifests"]}
        if "linux/amd64" not in digests:
            return Image(list(digests))
        manifest = get(f"manifests/{digests['linux/amd64']}")
    blob = get(f"blobs/{manifest['config']['digest']}")
    config = blob.get("config") or {}
    version = (config.get("Labels") or {}).get(VERSION_LABEL, "")
    return Image([_platform(blob)], version, config.get("User") or "")


def _platform(described: dict[str, Any]) -> str:
    return f"{described.get('os')}/{described.get('architecture')}"


def check_image(
    kind: str, reference: str, google_token: str | None = None
) -> tuple[Check, Image | None]:
    """Checks that an image exists for linux/amd64, and holds this version of Shardline.

    A serving image may hold any version. Returns the check, and the image if it could be read.
    """
    name, version = f"{kind} image", metadata.version("shardline")
    host, slash, _ = reference.partition("/")
    repository = reference.partition("@")[0].rpartition("/")[0]
    push = (
        f"make push REGISTRY={repository} TAG=A_NEW_TAG KINDS={kind}, and set images.{kind} to "
        "what it prints."
    )
    if not slash or not re.search(r"[.:]|^localhost$", host):
        return unchecked(name, f"{reference} does not start with a registry's address."), None
    try:
        image = _describe_image(reference, google_token)
    except (requests.RequestException, KeyError, TypeError) as error:
        if getattr(getattr(error, "response", None), "status_code", 0) == 404:
            return failed(name, f"There is no {reference}.", push), None
        detail = f"The registry did not show {reference}: {first_line(error)}"
        return unchecked(name, detail, f"docker manifest inspect {reference}"), None
    if "linux/amd64" not in image.platforms:
        detail = f"{reference} is for {', '.join(image.platforms)}, and not linux/amd64."
        return failed(name, detail, push), image
    if kind != "serving" and image.version != version:
        theirs = image.version or "of an unknown version"
        detail = f"{reference} holds Shardline {theirs}; this is {version}."
        return failed(name, detail, push), image
    return ok(name, f"{reference}, for linux/amd64."), image

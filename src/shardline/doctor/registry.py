"""Asks a container registry what an image is, by the OCI distribution protocol."""

import os
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import requests

from shardline.cloud import rest
from shardline.doctor import check
from shardline.doctor.check import Check
from shardline.errors import first_line

VERSION_LABEL = "org.opencontainers.image.version"

_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *("oci.image.index.v1", "oci.image.manifest.v1"),
        *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
    )
)
_GOOGLES = re.compile(r".+\.pkg\.dev|(.+\.)?gcr\.io")
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")
_SECONDS = 30


class Image(NamedTuple):
    """What its registry says of it."""

    platforms: list[str]
    version: str = ""
    user: str = ""

    @property
    def is_unprivileged(self) -> bool:
        """Whether it runs as someone other than the superuser."""
        return self.user.partition(":")[0] not in ("", "0", "root")


def _reader(reference: str, google_token: str | None) -> tuple[Callable[[str], Any], str]:
    """A function that gets JSON from the image's repository, and the image's tag or digest."""
    host, _, path = reference.partition("/")
    name, _, tag = path.partition("@")[0].partition(":")
    base = f"{'http' if _LOOPBACK.fullmatch(host) else 'https'}://{host}"
    if not _LOOPBACK.fullmatch(host) and rest.ENDPOINT_VARIABLE in os.environ:
        base = rest.address(host)
    session = requests.Session()
    session.headers["Accept"] = _MANIFESTS
    if google_token and _GOOGLES.fullmatch(host):  # No other registry may see it.
        session.headers["Authorization"] = f"Bearer {google_token}"

    def get(part: str) -> Any:
        response = session.get(f"{base}/v2/{name}/{part}", timeout=_SECONDS)
        asked = dict(re.findall(r'(\w+)="([^"]*)"', response.headers.get("WWW-Authenticate", "")))
        if (
            response.status_code == 401
            and "realm" in asked
            and "Authorization" not in session.headers
        ):
            granted = session.get(asked.pop("realm"), params=asked, timeout=_SECONDS)
            granted.raise_for_status()  # Even a public image needs a token, which anyone may get.
            session.headers["Authorization"] = f"Bearer {granted.json()['token']}"
            return get(part)
        response.raise_for_status()
        return response.json()

    return get, path.partition("@")[2] or tag or "latest"


def describe(reference: str, google_token: str | None) -> Image:
    """Of a list of images for several processors, the one for linux/amd64."""
    get, tag = _reader(reference, google_token)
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


def checked(
    kind: str, reference: str, google_token: str | None = None
) -> tuple[Check, Image | None]:
    """That it exists for linux/amd64; and, unless it is for serving, holds this Shardline."""
    name, version = f"{kind} image", metadata.version("shardline")
    host, slash, _ = reference.partition("/")
    repository = reference.partition("@")[0].rpartition("/")[0]
    push = (
        f"make push REGISTRY={repository} TAG=A_NEW_TAG KINDS={kind}, and set images.{kind} to "
        "what it prints."
    )
    if not slash or not re.search(r"[.:]|^localhost$", host):
        return check.unchecked(name, f"{reference} does not start with a registry's address."), None
    try:
        image = describe(reference, google_token)
    except (requests.RequestException, KeyError, TypeError) as error:
        if getattr(getattr(error, "response", None), "status_code", 0) == 404:
            return check.failed(name, f"There is no {reference}.", push), None
        detail = f"The registry did not show {reference}: {first_line(error)}"
        return check.unchecked(name, detail, f"docker manifest inspect {reference}"), None
    if "linux/amd64" not in image.platforms:
        detail = f"{reference} is for {', '.join(image.platforms)}, and not linux/amd64."
        return check.failed(name, detail, push), image
    if kind != "serving" and image.version != version:
        theirs = image.version or "of an unknown version"
        detail = f"{reference} holds Shardline {theirs}; this is {version}."
        return check.failed(name, detail, push), image
    return check.ok(name, f"{reference}, for linux/amd64."), image

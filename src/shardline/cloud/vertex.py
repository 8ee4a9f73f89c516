"""Clients of Vertex AI and other Google APIs, their error messages, and container image names."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import google.auth
import requests
from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession
from requests import RequestException

from shardline.base.errors import InputError, ShardlineError
from shardline.settings import Vertex
from shardline.settings.schema import Images

ENDPOINT_VARIABLE = "SHARDLINE_VERTEX_ENDPOINT"
"""The environment variable that overrides the address of every API except Cloud Storage."""
SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_SECONDS = 60

RETRY = retry.Retry(initial=0.5, timeout=300)
"""The retry policy for calls that are safe to repeat."""

UNPRIVILEGED_VARIABLE = "SHARDLINE_UNPRIVILEGED_IMAGE"
"""The environment variable that is set in our container images that do not run as root."""


def address(service: str) -> str:
    """Returns the base URL of an API such as `iam` or `us-central1-aiplatform`."""
    variable = "STORAGE_EMULATOR_HOST" if service == "storage" else ENDPOINT_VARIABLE
    host = os.environ.get(variable) or f"{service}.googleapis.com"
    return host if "://" in host else f"https://{host}"


def credentials() -> Any:
    """Returns the default Google credentials, or anonymous ones if the endpoint is plain HTTP."""
    if os.environ.get(ENDPOINT_VARIABLE, "").startswith("http://"):
        return AnonymousCredentials()
    return google.auth.default(scopes=[SCOPE])[0]


class Api:
    """A REST client for Google APIs, authorized as `principal` or by the default credentials."""

    def __init__(self, principal: Any = None) -> None:
        self.credentials = principal or credentials()
        self._session: requests.Session = AuthorizedSession(self.credentials)

    def call(self, service: str, path: str, body: Any = None, **query: Any) -> dict[str, Any]:
        """Sends a POST if there is a body, or else a GET, and returns the JSON response.

        It raises the same exceptions as Google's generated clients.
        """
        method, url = "GET" if body is None else "POST", f"{address(service)}/{path}"
        response = self._session.request(method, url, params=query, json=body, timeout=_SECONDS)
        if not response.ok:
            raise exceptions.from_http_response(response)
        return dict(response.json())


def client(kind: Any, vertex: Vertex) -> Any:
    """Returns a generated Vertex AI client of the class `kind`, for the configured region.

    Unlike the high-level SDK, such a client never creates a bucket or edits its IAM policy.
    """
    options = {"api_endpoint": address(f"{vertex.region}-aiplatform")}
    return kind(transport="rest", credentials=credentials(), client_options=options)


def parent(vertex: Vertex) -> str:
    """Returns the `projects/…/locations/…` name under which every resource is created."""
    if not vertex.project or not vertex.region:
        raise InputError("Set vertex.project and vertex.region.")
    return f"projects/{vertex.project}/locations/{vertex.region}"


def encryption(vertex: Vertex) -> dict[str, str] | None:
    """Returns a request's `encryption_spec`, or None if no encryption key is set."""
    return {"kms_key_name": vertex.encryption_key} if vertex.encryption_key else None


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Converts the client library's errors within the block into readable `ShardlineError`s."""
    try:
        yield
    except GoogleAuthError as error:
        raise ShardlineError(
            f"Vertex AI needs credentials: run `gcloud auth application-default login`. ({error})"
        ) from error
    except (exceptions.GoogleAPIError, RequestException) as error:
        raise ShardlineError(f"Vertex AI answered: {str(error)[:600]}") from error


def wait(operation: str) -> str:
    """Polls until a long-running operation is done. Returns its error, or the empty string.

    The generated clients would poll under /ui, and fail on metadata of a type that they lack.
    """
    get, region, pause = RETRY(Api().call), operation.split("/")[3], 0.05
    while not (latest := get(f"{region}-aiplatform", f"v1/{operation}")).get("done"):
        time.sleep(pause := min(15, 2 * pause))
    return str(latest["error"].get("message") or latest["error"]) if latest.get("error") else ""


def finish(started: Any) -> None:
    """Waits for the operation that a call started, and raises its error."""
    if error := wait(started.operation.name):
        raise ShardlineError(f"Vertex AI failed: {error}")


def _sibling_image(images: Images, kind: str) -> str:
    """Returns where `make push` puts the image of this kind: in the CPU image's repository."""
    repository, _, name = images.cpu.partition("@")[0].rpartition("/")
    return f"{repository}/shardline-{kind}:{name.partition(':')[2] or 'latest'}"


def serving_image(images: Images) -> str:
    """Returns the container image that serves the Model Registry's versions."""
    return images.serving or _sibling_image(images, "serving")


def dataflow_image(images: Images, is_cpu_unprivileged: bool) -> str:
    """Returns the container image for Dataflow's workers.

    A worker must run as root, which owns the folders that Dataflow mounts. An unprivileged CPU
    image is therefore not used.
    """
    return images.dataflow or (
        _sibling_image(images, "dataflow") if is_cpu_unprivileged else images.cpu
    )

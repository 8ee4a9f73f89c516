"""Clients of Vertex AI and Google's other APIs, their errors in plain words, and their images."""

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
"""Another address, which then stands for every API but Cloud Storage."""
SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_SECONDS = 60

RETRY = retry.Retry(initial=0.5, timeout=300)
"""For calls that are safe to repeat."""

UNPRIVILEGED_VARIABLE = "SHARDLINE_UNPRIVILEGED_IMAGE"
"""Set in our images that do not run as the superuser."""


def address(service: str) -> str:
    """Of an API such as `iam` or `us-central1-aiplatform`."""
    variable = "STORAGE_EMULATOR_HOST" if service == "storage" else ENDPOINT_VARIABLE
    host = os.environ.get(variable) or f"{service}.googleapis.com"
    return host if "://" in host else f"https://{host}"


def credentials() -> Any:
    """The user's own, unless requests go to an address that has no encryption."""
    if os.environ.get(ENDPOINT_VARIABLE, "").startswith("http://"):
        return AnonymousCredentials()
    return google.auth.default(scopes=[SCOPE])[0]


class Api:
    """As one principal."""

    def __init__(self, principal: Any = None) -> None:
        self.credentials = principal or credentials()
        self._session: requests.Session = AuthorizedSession(self.credentials)

    def call(self, service: str, path: str, body: Any = None, **query: Any) -> dict[str, Any]:
        """A POST if there is a body, and otherwise a GET. It raises as a generated client does."""
        method, url = "GET" if body is None else "POST", f"{address(service)}/{path}"
        response = self._session.request(method, url, params=query, json=body, timeout=_SECONDS)
        if not response.ok:
            raise exceptions.from_http_response(response)
        return dict(response.json())


def client(kind: Any, vertex: Vertex) -> Any:
    """A generated client: unlike the high-level SDK, it never creates a bucket or edits its IAM."""
    options = {"api_endpoint": address(f"{vertex.region}-aiplatform")}
    return kind(transport="rest", credentials=credentials(), client_options=options)


def parent(vertex: Vertex) -> str:
    """The location that every resource is created under."""
    if not vertex.project or not vertex.region:
        raise InputError("Set vertex.project and vertex.region.")
    return f"projects/{vertex.project}/locations/{vertex.region}"


def encryption(vertex: Vertex) -> dict[str, str] | None:
    """A request's `encryption_spec`."""
    return {"kms_key_name": vertex.encryption_key} if vertex.encryption_key else None


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Turns the client library's errors into ours."""
    try:
        yield
    except GoogleAuthError as error:
        raise ShardlineError(
            f"Vertex AI needs credentials: run `gcloud auth application-default login`. ({error})"
        ) from error
    except (exceptions.GoogleAPIError, RequestException) as error:
        raise ShardlineError(f"Vertex AI answered: {str(error)[:600]}") from error


def wait(operation: str) -> str:
    """Polls until an operation is done. Returns its error, or the empty string.

    The generated clients would ask under /ui, and fail on metadata of a type that they lack.
    """
    get, region, pause = RETRY(Api().call), operation.split("/")[3], 0.05
    while not (latest := get(f"{region}-aiplatform", f"v1/{operation}")).get("done"):
        time.sleep(pause := min(15, 2 * pause))
    return str(latest["error"].get("message") or latest["error"]) if latest.get("error") else ""


def finish(started: Any) -> None:
    """Waits for the operation that a call started, and raises its error."""
    if error := wait(started.operation.name):
        raise ShardlineError(f"Vertex AI failed: {error}")


def _beside_cpu(images: Images, kind: str) -> str:
    """Where `make push` puts it."""
    repository, _, name = images.cpu.partition("@")[0].rpartition("/")
    return f"{repository}/shardline-{kind}:{name.partition(':')[2] or 'latest'}"


def serving_image(images: Images) -> str:
    """Of the Model Registry's versions."""
    return images.serving or _beside_cpu(images, "serving")


def dataflow_image(images: Images, is_cpu_unprivileged: bool) -> str:
    """A worker must be the superuser, who owns the folders that Dataflow mounts."""
    return images.dataflow or (
        _beside_cpu(images, "dataflow") if is_cpu_unprivileged else images.cpu
    )

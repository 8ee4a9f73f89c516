"""Clients of Vertex AI, its errors in plain words, and its long-running operations."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from google.api_core import exceptions, retry
from google.auth.exceptions import GoogleAuthError
from requests import RequestException

from shardline.cloud import rest
from shardline.errors import InputError, ShardlineError
from shardline.settings import Vertex

RETRY = retry.Retry(initial=0.5, timeout=300)
"""For calls that are safe to repeat."""


def client(kind: Any, vertex: Vertex) -> Any:
    """A generated client: unlike the high-level SDK, it never creates a bucket or edits its IAM."""
    options = {"api_endpoint": rest.address(f"{vertex.region}-aiplatform")}
    return kind(transport="rest", credentials=rest.credentials(), client_options=options)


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
    get, region, pause = RETRY(rest.Api().call), operation.split("/")[3], 0.05
    while not (latest := get(f"{region}-aiplatform", f"v1/{operation}")).get("done"):
        time.sleep(pause := min(15, 2 * pause))
    return str(latest["error"].get("message") or latest["error"]) if latest.get("error") else ""


def finish(started: Any) -> None:
    """Waits for the operation that a call started, and raises its error."""
    if error := wait(started.operation.name):
        raise ShardlineError(f"Vertex AI failed: {error}")

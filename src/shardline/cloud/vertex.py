"""Clients of Vertex AI, its errors in plain words, and its long-running operations."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from requests import RequestException

from shardline.errors import InputError, ShardlineError
from shardline.settings import Vertex

ENDPOINT_VARIABLE = "SHARDLINE_VERTEX_ENDPOINT"
RETRY = retry.Retry(initial=0.5, timeout=300)
"""For calls that are safe to repeat."""


def client(kind: Any, vertex: Vertex) -> Any:
    """A generated client: unlike the high-level SDK, it never creates a bucket or edits its IAM."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE) or f"{vertex.region}-aiplatform.googleapis.com"
    credentials = AnonymousCredentials() if endpoint.startswith("http://") else None
    return kind(
        transport="rest", credentials=credentials, client_options={"api_endpoint": endpoint}
    )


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


def wait(api: Any, operation: str) -> Any:
    """Polls until an operation is done, whether or not it succeeded."""
    pause = 0.1
    while not (latest := api.get_operation({"name": operation}, retry=RETRY)).done:
        time.sleep(pause := min(15, 2 * pause))
    return latest


def finish(api: Any, started: Any) -> None:
    """Waits for the operation that a call started, and raises its error."""
    if (error := wait(api, started.operation.name).error).code:
        raise ShardlineError(f"Vertex AI failed: {error.message}")

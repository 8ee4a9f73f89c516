"""Plain requests to Google's APIs, where a generated client would be wrong or too much."""

import os
from typing import Any

import google.auth
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import AuthorizedSession

ENDPOINT_VARIABLE = "SHARDLINE_VERTEX_ENDPOINT"
"""Another address, which then stands for every API but Cloud Storage."""
SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_SECONDS = 60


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

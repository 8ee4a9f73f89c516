"""Decides whose HTTP requests are answered: by bearer token, and by where a request comes from.

Any web page can make a browser send requests to a loopback address, and by DNS rebinding it can do
so under its own host name. The `Origin`, `Sec-Fetch-Site` and `Host` headers give both away.
"""

import re
import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN_VARIABLE = "SHARDLINE_TOKEN"

_LOOPBACK_HOST = re.compile(r"(127(\.\d+){3}|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def has_loopback_host(headers: Headers) -> bool:
    """Whether a request calls the server by a name that only this machine can have."""
    return bool(_LOOPBACK_HOST.fullmatch(headers.get("host", "")))


def is_cross_site(headers: Headers) -> bool:
    """Whether a browser sent a request on behalf of a page from another server."""
    host = headers.get("host", "")
    is_own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
    return not is_own_origin or headers.get("sec-fetch-site") not in (None, "none", "same-origin")


def requiring_token(application: ASGIApp, token: str) -> ASGIApp:
    """Wraps an application, so that every request without this bearer token gets 401."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), token.encode())
        if scheme.lower() == "bearer" and is_right:
            await application(scope, receive, send)
        else:
            error = {"error": "Send the server's token in the header `Authorization: Bearer ...`."}
            await JSONResponse(error, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    return guarded

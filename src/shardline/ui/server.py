"""The application's HTTP server. It answers only requests from its own pages, on this machine."""

import os
import secrets
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import pydantic
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from shardline.base import limits, machine, pages, progress
from shardline.base.errors import InputError, ShardlineError, first_line
from shardline.imaging import decoding
from shardline.review.session import ReviewSession
from shardline.serving import access, listening
from shardline.ui import browsing, overview, pictures
from shardline.ui.browsing import Filters
from shardline.ui.grid import Asked, Grid
from shardline.ui.runs import Action, Runs
from shardline.ui.workspace import Workspace

Work = Callable[[Request, bytes], Response]

_STATIC = {"app.js": "javascript", "grid.js": "javascript", "app.css": "css"}
_NO_SCRIPTS = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
"""The policy of a stored report, which anyone who can write to the root may have changed."""
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_PAGE_NUMBER = pydantic.TypeAdapter(pydantic.NonNegativeInt)


def _is_allowed(request: Request, is_page: bool) -> bool:
    """Returns whether a request comes from the application itself, or is a link to a page of it.

    Another site can make a browser send requests here, even under that site's own host name.
    """
    is_link = is_page and not request.url.query and "origin" not in request.headers
    return access.has_loopback_host(request.headers) and (
        is_link or not access.is_cross_site(request.headers)
    )


class _Application:
    def __init__(self, workspace: Workspace, first_screen: str) -> None:
        self._workspace, self._first_screen = workspace, first_screen
        self._grid, self._runs = Grid(workspace), Runs(workspace)
        self._visit = secrets.token_hex(8)
        """Lets a browser tell this server from an earlier one on the same port."""

    def routes(self) -> list[Route]:
        grid, runs, workspace = self._grid, self._runs, self._workspace

        def page_number(request: Request) -> int:
            return _PAGE_NUMBER.validate_python(request.query_params.get("page", 0))

        def decisions(request: Request) -> dict[str, Any]:
            return grid.history(request.query_params.get("who", ""), page_number(request))

        def answer(_: Request, body: bytes) -> Response:
            return JSONResponse(pictures.answer(workspace, body))

        return [
            self._route("/", lambda *_: RedirectResponse(self._first_screen), is_page=True),
            self._route("/index.html", lambda *_: RedirectResponse("runs"), is_page=True),
            self._page(
                "/overview", "overview", lambda _: runs.controls() | overview.values(workspace)
            ),
            self._page("/runs", "runs", lambda request: runs.listing(page_number(request))),
            self._page("/runs/{id}/", "run", lambda request: runs.one(request.path_params["id"])),
            self._route("/runs/{id}/{name}.html", self._report, is_page=True),
            self._page("/images", "grid", self._images),
            self._page("/review", "grid", lambda _: {"filters": None}),
            self._page("/decisions", "decisions", decisions),
            self._route("/picture/{kind}/{id}", self._picture),
            self._route("/answer", answer, "POST"),
            self._action(runs.act, Action),
            *(self._action(f, Asked) for f in (grid.view, grid.decide, grid.undo, grid.nearest)),
            *map(self._static, _STATIC),
        ]

    def _render(self, request: Request, template: str, values: dict[str, Any]) -> bytes:
        shared = {"root": self._workspace.root, "user": machine.user(), "visit": self._visit}
        return pages.render(f"{template}.html", path=request.url.path, **shared, **values)

    def _route(self, path: str, work: Work, method: str = "GET", is_page: bool = False) -> Route:
        def refusal(request: Request, status: int, message: str) -> Response:
            if is_page:
                return HTMLResponse(self._render(request, "error", {"message": message}), status)
            return JSONResponse({"error": message}, status)

        async def respond(request: Request) -> Response:
            if not _is_allowed(request, is_page):
                return JSONResponse(
                    {"error": "Only the application's own pages are answered."}, 403
                )
            try:
                if int(request.headers.get("content-length", 0)) > limits.FILE_BYTES:
                    raise InputError("That file is too large.")
                response = await run_in_threadpool(work, request, await request.body())
            except KeyError:
                response = refusal(request, 404, "That is not in this root, or is no longer.")
            except (InputError, pydantic.ValidationError, decoding.UnreadableImage) as error:
                response = refusal(request, 400, str(error))
            except (ShardlineError, OSError) as error:
                response = refusal(request, 500, first_line(error))
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return Route(path, respond, methods=[method])

    def _page(self, path: str, template: str, values: Callable[[Request], dict[str, Any]]) -> Route:
        def work(request: Request, _: bytes) -> Response:
            return HTMLResponse(self._render(request, template, values(request)))

        return self._route(path, work, is_page=True)

    def _action(
        self, method: Callable[[Any], dict[str, Any]], kind: type[pydantic.BaseModel]
    ) -> Route:
        def work(_: Request, body: bytes) -> Response:
            return JSONResponse(method(kind.model_validate_json(body)))

        return self._route(f"/{method.__name__}", work, "POST")

    def _static(self, name: str) -> Route:
        content = resources.files("shardline.templates").joinpath(name).read_bytes()
        kind = f"text/{_STATIC[name]}"
        return self._route(f"/{name}", lambda *_: Response(content, media_type=kind))

    def _images(self, request: Request) -> dict[str, Any]:
        filters = Filters.model_validate(dict(request.query_params))
        now = self._workspace.now
        return browsing.choices(now.session) | {"filters": filters, "words": now.words}

    def _report(self, request: Request, _: bytes) -> Response:
        id, name = request.path_params["id"], request.path_params["name"]
        page = self._runs.page_of_run(id, f"{name}.html")
        return HTMLResponse(page, headers={"Content-Security-Policy": _NO_SCRIPTS})

    def _picture(self, request: Request, _: bytes) -> Response:
        content = pictures.draw(self._workspace, **request.path_params)
        media_type = "image/jpeg" if content.startswith(b"\xff") else "image/png"
        kept = "no-store" if request.path_params["kind"] == "heat" else "private, max-age=600"
        return Response(content, media_type=media_type, headers={"Cache-Control": kept})


def serve(session: ReviewSession, port: int, first_screen: str) -> None:
    """Serves the application on a loopback port until the process is interrupted."""
    listener = listening.open_listener("127.0.0.1", port, "--port")
    os.environ[progress.VARIABLE] = os.devnull  # The pages show what is under way.
    workspace = Workspace(session)
    application = Starlette(routes=_Application(workspace, first_screen).routes())
    # It starts after the greeting, which LiteRT's start would otherwise mute.
    following = threading.Thread(target=workspace.follow, daemon=True)
    greeting = f"{first_screen.capitalize()} at http://127.0.0.1:{listener.getsockname()[1]}/"
    listening.run(application, listener, greeting, workspace.claims.release, following.start)

"""The review page's HTTP server. It answers only requests from its own page, on this machine."""

import collections
import os
import threading
import time
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Annotated, Any, get_args

import pydantic
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardline.base import machine, progress
from shardline.base.errors import InputError, ShardlineError, first_line
from shardline.imaging import decoding
from shardline.review.items import Item, Queue
from shardline.review.session import ReviewSession
from shardline.serving import access, heat_maps, listening

_PER_PAGE, _THUMBNAIL, _PICTURE = 48, 256, 640
_POLL_SECONDS, _SUGGEST_SECONDS = 5, 0.5
_FILES = {
    "": ("review.html", "html"),
    "review.js": ("review.js", "javascript"),
    "review.css": ("review.css", "css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _RequestBody(pydantic.BaseModel):
    """The JSON body of a request from the page. Each action reads only some of the fields."""

    who: Annotated[str, pydantic.Field(max_length=200)] = ""
    queue: Queue | None = None
    only: list[str] | None = None
    """If given, only the images with these suggested labels are shown."""
    like: list[str] = []
    offset: pydantic.NonNegativeInt = 0
    labels: dict[str, list[str] | None] = {}
    entry: int = 0
    only_counts: bool = False
    """Whether the page will only update its counts, and not show the images."""


class _Page:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._alike: tuple[list[str], list[Item]] = [], []

    def view(self, asked: _RequestBody) -> dict[str, Any]:
        session, waiting = self._session, self._session.waiting()
        counts = collections.Counter(item.queue for item in waiting)
        queues = {name: counts[name] for name in get_args(Queue)}
        queue = asked.queue or next((name for name in queues if queues[name]), None)
        if asked.like:
            if (alike := self._alike)[0] != asked.like:
                alike = self._alike = asked.like, session.most_alike(asked.like)
            ids = {item.id for item in waiting}
            items = [item for item in alike[1] if item.id in ids]
        else:
            items = [item for item in waiting if item.queue == queue]
        suggestions = collections.Counter(tuple(item.suggested) for item in items)
        if asked.only is not None:
            items = [item for item in items if item.suggested == asked.only]
        offset = min(asked.offset, max(0, len(items) - 1) // _PER_PAGE * _PER_PAGE)
        if not asked.only_counts:
            session.on_screen = {item.id for item in items[: offset + _PER_PAGE]}
        return {
            "user": machine.user(),
            "hasLists": session.task.is_multi_label,
            "hasModel": session.has_model,
            "classes": session.classes(),
            "queues": queues,
            "queue": queue,
            "suggestions": sorted(suggestions.items()),
            "count": len(items),
            "offset": offset,
            "perPage": _PER_PAGE,
            "items": list(map(_item_as_json, items[offset : offset + _PER_PAGE])),
            "toCome": session.still_to_come,
            "problems": len(session.problems),
            "firstProblems": session.problems[:3],
        }

    def decide(self, asked: _RequestBody) -> dict[str, Any]:
        session, classes = self._session, self._session.classes()
        items = {id: session.items.get(id) for id in asked.labels}
        labels = [
            (item, None if names is None else session.checked(names, classes))
            for id, names in asked.labels.items()
            if (item := items[id])
        ]
        saved = session.decide(asked.who or machine.user(), labels, only_if_waiting=True)
        evicted = {id: "it is no longer kept" for id, item in items.items() if not item}
        skipped = evicted | saved.skipped
        return {"entry": saved.entry} | ({"skipped": skipped} if skipped else {})

    def undo(self, asked: _RequestBody) -> dict[str, Any]:
        undone = self._session.undo(asked.who or machine.user(), asked.entry)
        return {"images": undone.images, "overruledBy": undone.overruled_by}

    def nearest(self, asked: _RequestBody) -> dict[str, Any]:
        images = [image for id in asked.like[:1] for image in self._session.nearest(id)]
        shown = self._session.task.shown
        return {"items": [{"id": i.id, "path": i.path, "label": shown(i.label)} for i in images]}

    def picture(self, kind: str, id: str) -> Response:
        """Returns an image as a thumbnail, a large picture or a heat map, according to `kind`.

        It never sends the original file, which a browser might interpret as something else.
        """
        session = self._session
        data = session.file_of(id).read(session.root)
        if kind == "heat" and session.has_model:
            _, why = session.embedder.classifier.explained("", data, _PICTURE)
            if not why.picture:
                raise InputError(str(why.error))
            content = heat_maps.as_jpeg(why.picture)
        else:
            side = _THUMBNAIL if kind == "small" else _PICTURE
            content = decoding.prepare(
                data, session.preprocessing.replace(short_side=side), 0
            ).encoded
        media_type = "image/jpeg" if content.startswith(b"\xff") else "image/png"
        return Response(
            content, media_type=media_type, headers={"Cache-Control": "private, max-age=600"}
        )


def _item_as_json(item: Item) -> dict[str, Any]:
    shown = {"id": item.id, "path": item.file.example.path, "note": item.note}
    return shown | {"suggested": item.suggested, "given": item.given, "group": item.group}


def _is_from_own_page(request: Request) -> bool:
    """Returns whether a request comes from the review page itself, or is a link that opens it.

    Another site can make a browser send requests here, even under that site's own host name.
    """
    is_opening = request.url.path == "/" and request.method == "GET"
    is_link = is_opening and "origin" not in request.headers
    return access.has_loopback_host(request.headers) and (
        is_link or not access.is_cross_site(request.headers)
    )


def _guarded(
    work: Callable[[Request, bytes], Response],
) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        if not _is_from_own_page(request):
            return JSONResponse({"error": "Only the review page itself is answered."}, 403)
        try:
            response = await run_in_threadpool(work, request, await request.body())
        except KeyError:
            response = JSONResponse({"error": "That image no longer waits here."}, 404)
        except (InputError, pydantic.ValidationError, decoding.UnreadableImage) as error:
            response = JSONResponse({"error": str(error)}, 400)
        except (ShardlineError, OSError) as error:
            response = JSONResponse({"error": first_line(error)}, 500)
        response.headers.update(_HEADERS)
        return response

    return respond


def _application(session: ReviewSession) -> Starlette:
    page = _Page(session)

    def file(path: str) -> Route:
        name, kind = _FILES[path]
        content = resources.files("shardline.templates").joinpath(name).read_bytes()
        return Route(f"/{path}", _guarded(lambda *_: Response(content, media_type=f"text/{kind}")))

    def action(method: Callable[[_RequestBody], dict[str, Any]]) -> Route:
        def work(_: Request, body: bytes) -> Response:
            return JSONResponse(method(_RequestBody.model_validate_json(body)))

        return Route(f"/{method.__name__}", _guarded(work), methods=["POST"])

    pictures = _guarded(lambda request, _: page.picture(**request.path_params))
    actions = map(action, (page.view, page.decide, page.undo, page.nearest))
    return Starlette(routes=[*map(file, _FILES), *actions, Route("/picture/{kind}/{id}", pictures)])


def _keep_filling(session: ReviewSession) -> None:
    def attempt(work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 - The page shows it, and the other queues go on.
            if (problem := first_line(error)) not in session.problems:
                session.problems.insert(0, problem)

    def follow_servers() -> None:
        while True:
            started = time.monotonic()
            attempt(session.take_in_captured)
            time.sleep(max(_POLL_SECONDS, 10 * (time.monotonic() - started)))

    def follow_decisions() -> None:
        while True:
            started = time.monotonic()
            attempt(session.update_suggestions)
            time.sleep(max(_SUGGEST_SECONDS, 2 * (time.monotonic() - started)))

    attempt(session.take_in_captured)
    for follow in (follow_servers, follow_decisions):
        threading.Thread(target=follow, daemon=True).start()
    attempt(session.fill)
    attempt(session.embed_captured)


def serve(session: ReviewSession, port: int) -> None:
    """Serves the review page on a loopback port until the process is interrupted."""
    listener = listening.open_listener("127.0.0.1", port, "--port")
    os.environ[progress.VARIABLE] = os.devnull  # The page shows what is under way.
    # It starts after the greeting, which LiteRT's start would otherwise mute.
    filling = threading.Thread(target=_keep_filling, args=(session,), daemon=True)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    listening.run(
        _application(session), listener, f"Review at {address}", after_greeting=filling.start
    )

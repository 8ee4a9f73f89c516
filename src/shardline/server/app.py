"""The routes, and the limits that a request must keep."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import prometheus_client
from starlette.applications import Starlette
from starlette.datastructures import Headers, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardline import machine
from shardline.errors import first_line
from shardline.server import protocol
from shardline.server.following import Served
from shardline.server.metrics import Metrics
from shardline.server.protocol import NAME, Question, Refusal, Upload
from shardline.serving.classifier import Classifier

_BODY_SECONDS = 30
"""A client that sends more slowly would hold its place for nothing."""


@dataclass(frozen=True)
class Limits:
    """Past these a request is refused before its body is read."""

    body_bytes: int
    requests: int


class _Predictions:
    def __init__(self, served: Served, limits: Limits, metrics: Metrics) -> None:
        self._served, self._limits, self._metrics = served, limits, metrics
        self._workers, self._under_way = ThreadPoolExecutor(machine.cores()), 0
        metrics.under_way.set_function(lambda: self._under_way)

    async def respond(self, request: Request) -> Response:
        started = time.monotonic()
        try:
            response = await self._admitted(request)
            self._metrics.seconds.observe(time.monotonic() - started)
        except Refusal as refusal:
            wait = {"Retry-After": "1"} if refusal.status == 429 else None
            response = JSONResponse({"error": str(refusal)}, refusal.status, wait)
        except Exception:
            self._metrics.requests.labels(500).inc()
            raise
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _admitted(self, request: Request) -> Response:
        self._require_size(int(request.headers.get("content-length", 0)))
        if self._under_way >= self._limits.requests:
            raise Refusal(429, f"{self._under_way:,} requests are under way already. Try again.")
        self._under_way += 1
        try:
            asked = await _question(request.headers, await self._body(request))
            classifier, run = self._served.classifier, asyncio.get_running_loop().run_in_executor
            rows = await asyncio.gather(
                *(run(self._workers, self._row, classifier, image) for image in asked.images)
            )
        finally:
            self._under_way -= 1
        return JSONResponse(protocol.reply(asked, rows))

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._require_size(len(body))
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None
        return bytes(body)

    def _require_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(413, f"The body is over the limit of {self._limits.body_bytes:,} bytes.")

    def _row(self, classifier: Classifier, image: Upload) -> dict[str, object]:
        if image.problem:
            row = protocol.row(classifier, image, image.problem)
        else:
            output = classifier.one(classifier.runtime.answer, image.data)
            row = protocol.row(classifier, image, output)
        self._metrics.count(row)
        return row


async def _question(headers: Headers, body: bytes) -> Question:
    """`curl -d` calls whatever it sends a form, so the body itself says what it is."""
    kind = headers.get("content-type", "").lower()
    if kind.startswith("multipart/form-data"):
        images = await _files_of_form(headers, body)
    elif kind.startswith("application/json") or body[:256].lstrip()[:1] in (b"{", b"["):
        return await asyncio.to_thread(protocol.from_json, body)
    else:
        images = [Upload(body)] if body else []
    protocol.require_count(len(images))
    return Question(images)


async def _files_of_form(headers: Headers, body: bytes) -> list[Upload]:
    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await MultiPartParser(headers, whole()).parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, f"The form cannot be read: {first_line(error)}") from None
    files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
    images = [Upload(await file.read(), name=file.filename or "") for file in files]
    await form.close()
    return images


def build(served: Served, limits: Limits, metrics: Metrics) -> Starlette:
    """It also answers on the routes that Vertex AI names in the environment."""

    async def status(_: Request) -> Response:
        return JSONResponse({"status": "alive", **protocol.status(served.classifier)})

    async def metadata(_: Request) -> Response:
        return JSONResponse(protocol.metadata(served.classifier))

    async def listing(_: Request) -> Response:
        return JSONResponse({"models": [NAME]})

    async def counts(_: Request) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def failure(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return JSONResponse({"error": first_line(error)}, 500)
        message = f"{error.detail}. POST images to /v1/models/{NAME}:predict."
        return JSONResponse({"error": message}, error.status_code, error.headers)

    respond, given = _Predictions(served, limits, metrics).respond, os.environ.get
    models = (f"/v1/models/{NAME}", f"/v1/models/{NAME}/versions/1")
    to_predict = ("/predict", *(f"{model}:predict" for model in models), given("AIP_PREDICT_ROUTE"))
    for_health = ("/", "/health", "/healthz", *models, given("AIP_HEALTH_ROUTE"))
    routes = [
        *(Route(path, respond, methods=["POST"]) for path in to_predict if path),
        *(Route(path, status) for path in for_health if path),
        *(Route(f"{model}/metadata", metadata) for model in models),
        Route("/v1/models", listing),
        Route("/metrics", counts),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: failure, Exception: failure})

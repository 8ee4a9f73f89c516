"""Implements `shardline serve`: serves a model over HTTP, and follows changes of champion."""

import asyncio
import ipaddress
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import numpy as np
import prometheus_client
import python_multipart
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from python_multipart.multipart import Field, File
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from shardline import storage
from shardline.base import machine
from shardline.base.errors import InputError, first_line
from shardline.registry import champion
from shardline.serving import access, listening, loading, open_inference, protocol
from shardline.serving.capture import Capture
from shardline.serving.classifier import Classifier
from shardline.serving.feedback import Feedback
from shardline.serving.inputs import from_base64
from shardline.serving.protocol import Question, Refusal, Upload
from shardline.table import filenames

_POLL_SECONDS = {False: 0.5, True: 10.0}
"""Seconds between checks for a new champion, by whether the root is in a bucket."""
_RETRY_SECONDS = 30

_log = logging.getLogger("shardline")

_EXPLAIN = ("/explain", ":explain")
_BODY_SECONDS = 30


class Metrics:
    """The server's Prometheus metrics.

    No label's value comes from a request, so a client cannot make the number of series grow.
    """

    def __init__(self) -> None:
        self.registry = kept = CollectorRegistry()
        ProcessCollector(registry=kept)
        self.requests = Counter(
            "shardline_requests", "Prediction requests, by HTTP status.", ["status"], registry=kept
        )
        self.seconds = Histogram(
            "shardline_request_seconds",
            "Duration of the answered prediction requests.",
            registry=kept,
        )
        self.under_way = Gauge(
            "shardline_requests_under_way", "Prediction requests in progress.", registry=kept
        )
        self.images = Counter(
            "shardline_images", "Images in requests, by outcome.", ["outcome"], registry=kept
        )
        self.labels = Counter(
            "shardline_labels", "Images, by their likeliest label.", ["label"], registry=kept
        )
        self.failed_changes = Counter(
            "shardline_failed_model_changes",
            "Failed attempts to load a new champion.",
            registry=kept,
        )
        self._model = Info("shardline_model", "The model being served.", registry=kept)

    def track_dropped_captures(self, capture: Capture) -> None:
        """Adds a gauge of the images that `capture` failed to store."""
        about = "Images that a slow or failing root kept from being captured."
        dropped = Gauge("shardline_captures_dropped", about, registry=self.registry)
        dropped.set_function(lambda: capture.dropped)

    def now_serving(self, model: str) -> None:
        """Records the id of the model that is being served."""
        self._model.info({"model": model})

    def count(self, row: dict[str, object]) -> None:
        """Counts one image's outcome and label, from its row of a reply."""
        if "error" in row:
            self.images.labels("unreadable").inc()
        else:
            self.images.labels("needs_review" if row["needs_review"] else "answered").inc()
            self.labels.labels(row["label"]).inc()


class Served:
    """Holds the classifier being served, and replaces it when the champion changes.

    A request reads `classifier` once, and finishes with that model even if it is replaced
    meanwhile.
    """

    def __init__(self, classifier: Classifier, metrics: Metrics) -> None:
        self._metrics = metrics
        self._adopt(classifier)

    def follow(self, root: str) -> None:
        """Starts a background thread that switches to each new champion of the root."""
        threading.Thread(target=self._follow, args=(root,), daemon=True).start()

    def _adopt(self, classifier: Classifier) -> None:
        """Warms a classifier up with one prediction, and then starts serving it."""
        classifier.predict(np.zeros((32, 32, 3), np.uint8))
        self.classifier = classifier
        self._metrics.now_serving(classifier.id)

    def _follow(self, root: str) -> None:
        failed, failed_at, complaint = None, 0.0, ""
        while True:
            time.sleep(_POLL_SECONDS[storage.is_remote(root)])
            wanted = None
            try:
                wanted = champion.current(root).model
                is_due = wanted != failed or time.monotonic() - failed_at > _RETRY_SECONDS
                if (
                    wanted != self.classifier.id
                    and is_due
                    and (model := champion.model(root, wanted))
                ):
                    self._adopt(Classifier.from_model(model))
                    failed, complaint = None, ""
                    _log.info("Now serving model %s.", wanted)
            except Exception as error:  # noqa: BLE001 - Nothing that a root holds may stop serving.
                failed, failed_at = wanted, time.monotonic()
                self._metrics.failed_changes.inc()
                if complaint != (complaint := first_line(error)):
                    _log.error("Still serving model %s: %s", self.classifier.id, complaint)


@dataclass(frozen=True)
class Limits:
    """The limits past which a request is refused, if possible before its body is read."""

    body_bytes: int
    requests: int
    """The most requests in progress at once, counting those whose body has fully arrived.

    A request that is still arriving counts only by the memory that it fills.
    """


Endpoint = Callable[[Request], Awaitable[Response]]


class _Predictions:
    def __init__(
        self,
        name: str,
        served: Served,
        limits: Limits,
        metrics: Metrics,
        capture: Capture | None,
        has_token: bool,
    ) -> None:
        self._name, self._served, self._limits, self._metrics = name, served, limits, metrics
        self._capture, self._feedback = capture, capture and Feedback(capture)
        self._has_token, self._saving = has_token, asyncio.Lock()
        self._workers = ThreadPoolExecutor(machine.cores())
        self._under_way = self._arriving_bytes = 0
        metrics.under_way.set_function(lambda: self._under_way)

    async def respond(self, request: Request) -> Response:
        started = time.monotonic()
        try:
            response = await self._admit_and_answer(request)
            self._metrics.seconds.observe(time.monotonic() - started)
        except Refusal as refusal:
            wait = {"Retry-After": "1"} if refusal.status == 429 else None
            response = JSONResponse({"error": str(refusal)}, refusal.status, wait)
        except Exception:
            self._metrics.requests.labels(500).inc()
            raise
        self._metrics.requests.labels(response.status_code).inc()
        return response

    def _require_own_client(self, headers: Headers) -> None:
        """Refuses a request by which a web page could put images or labels into the root."""
        if access.is_cross_site(headers):
            raise Refusal(403, "A server that captures does not answer other sites' pages.")
        if not (self._has_token or access.has_loopback_host(headers)):
            raise Refusal(
                403,
                "Call this server by localhost or 127.0.0.1. To use another name, as a proxy may, "
                f"start it with {access.TOKEN_VARIABLE} set, and send that token.",
            )

    async def _admit_and_answer(self, request: Request) -> Response:
        if self._capture and "origin" in request.headers:  # A browser sends it with every POST.
            self._require_own_client(request.headers)
        self._require_size(int(request.headers.get("content-length", 0)))
        if (packing := request.headers.get("content-encoding", "identity").lower()) != "identity":
            raise Refusal(415, f"The body is compressed with {packing[:20]}. Send it as it is.")
        self._require_room()
        body, is_v2 = await self._body(request), request.url.path.endswith("/infer")
        self._require_room()
        self._under_way += 1
        try:
            if is_v2:
                length = request.headers.get(open_inference.LENGTH_HEADER)
                images, document = await asyncio.to_thread(open_inference.question, body, length)
                asked = Question(images)
            else:
                asked = await _parse_request(request.headers, body)
            classifier, run = self._served.classifier, asyncio.get_running_loop().run_in_executor
            row = partial(self._row, classifier, request.url.path.endswith(_EXPLAIN))
            rows = await asyncio.gather(*(run(self._workers, row, one) for one in asked.images))
        finally:
            self._under_way -= 1
        if is_v2:
            return open_inference.reply(self._name, classifier, document, rows)
        return JSONResponse(protocol.reply(asked, rows))

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    self._require_size(len(body))
                    if self._arriving_bytes > self._limits.requests * self._limits.body_bytes:
                        raise Refusal(429, "Too many large bodies are arriving at once. Try again.")
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    def _require_room(self) -> None:
        if self._under_way >= self._limits.requests:
            raise Refusal(429, f"{self._under_way:,} requests are under way already. Try again.")

    def _require_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(413, f"The body is over the limit of {self._limits.body_bytes:,} bytes.")

    def _row(self, classifier: Classifier, explains: bool, image: Upload) -> dict[str, object]:
        if image.problem:
            row = protocol.row(classifier, image, image.problem)
        elif explains:
            row = protocol.explained_row(classifier, image)
        else:
            output = classifier.one(classifier.runtime.answer, image.data)
            row = protocol.row(classifier, image, output)
        self._metrics.count(row)
        if self._capture and "error" not in row:
            data = from_base64(image.data) or image.data
            row["id"] = self._capture.offer(data, image.name, row, classifier.runtime.description)
        return row

    async def feedback(self, request: Request) -> Response:
        classifier = self._served.classifier
        try:
            if not self._feedback:
                raise Refusal(404, "Only `shardline serve --capture` takes true labels.")
            self._require_own_client(request.headers)
            id, labels, who = protocol.feedback(await self._body(request), classifier)
            # One at a time, or waiting feedback could occupy the threads that predictions need.
            async with self._saving:
                save = partial(self._feedback.save, id, labels, classifier.classes, who)
                reason = await asyncio.to_thread(save)
        except Refusal as refusal:
            return JSONResponse({"error": str(refusal)}, refusal.status)
        return JSONResponse(
            {"id": id, "saved": not reason} | ({"reason": reason} if reason else {})
        )


async def _parse_request(headers: Headers, body: bytes) -> Question:
    """Parses a request's body as a multipart form, as JSON, or as one raw image.

    `curl -d` labels whatever it sends as a form, so JSON is also recognised by its first byte.
    """
    kind = headers.get("content-type", "").lower()
    if kind.startswith("multipart/form-data"):
        images = await asyncio.to_thread(_files_of_form, headers["content-type"], body)
    elif kind.startswith("application/json") or body[:256].lstrip()[:1] in (b"{", b"["):
        return await asyncio.to_thread(protocol.from_json, body)
    else:
        images = [Upload(body)] if body else []
    protocol.require_count(len(images))
    return Question(images)


def _files_of_form(content_type: str, body: bytes) -> list[Upload]:
    """Returns the files of a multipart form, and any other fields that hold an image."""
    images = []

    def on_field(field: Field) -> None:
        if filenames.starts_as_image(data := field.value or b"") or from_base64(data):
            images.append(Upload(data))

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        name = (file.file_name or b"").decode(errors="replace")
        images.append(Upload(file.file_object.read(), name=name))

    headers, in_memory = (
        {"Content-Type": content_type.encode()},
        {"MAX_MEMORY_FILE_SIZE": len(body)},
    )
    try:
        parser = python_multipart.create_form_parser(headers, on_field, on_file, in_memory)
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise Refusal(400, f"The form cannot be read: {first_line(error)}") from None
    return images


def _application(
    name: str, served: Served, metrics: Metrics, predictions: _Predictions
) -> Starlette:
    """Builds the application with all routes, including those that Vertex AI's variables name."""

    async def status(_: Request) -> Response:
        return JSONResponse(
            {"status": "alive", "live": True, **protocol.status(name, served.classifier)}
        )

    async def metadata(_: Request) -> Response:
        return JSONResponse(protocol.metadata(name, served.classifier))

    async def v2_metadata(_: Request) -> Response:
        return JSONResponse(open_inference.metadata(name, served.classifier))

    async def v2_config(_: Request) -> Response:
        return JSONResponse(open_inference.config(name, served.classifier))

    def of_version(endpoint: Endpoint) -> Endpoint:
        """Answers for version 1, and for the model's id, which replies give as its version."""

        async def checked(request: Request) -> Response:
            if request.path_params["version"] not in ("1", id := served.classifier.id):
                raise HTTPException(404, f"The only version is {id}")
            return await endpoint(request)

        return checked

    async def v2_server(_: Request) -> Response:
        about = {"name": "shardline", "version": version("shardline")}
        return JSONResponse(about | {"extensions": ["binary_tensor_data", "model_configuration"]})

    async def listing(_: Request) -> Response:
        return JSONResponse({"models": [name]})

    async def counts(_: Request) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def failure(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return JSONResponse({"error": first_line(error)}, 500)
        message = f"{error.detail}. POST images to /v1/models/{name}:predict."
        return JSONResponse({"error": message}, error.status_code, error.headers)

    respond, given = predictions.respond, os.environ.get
    models = (f"/v1/models/{name}", f"/v1/models/{name}/versions/1")
    to_predict = ("/predict", *(f"{model}:predict" for model in models), given("AIP_PREDICT_ROUTE"))
    to_explain = ("/explain", *(f"{model}:explain" for model in models))
    for_feedback = ("/feedback", *(f"{model}:feedback" for model in models))
    for_health = ("/", "/health", "/healthz", *models, given("AIP_HEALTH_ROUTE"))
    routes = [
        *(Route(path, respond, methods=["POST"]) for path in (*to_predict, *to_explain) if path),
        *(Route(path, predictions.feedback, methods=["POST"]) for path in for_feedback),
        *(Route(path, status) for path in for_health if path),
        *(Route(f"{model}/metadata", metadata) for model in models),
        Route("/v1/models", listing),
        Route("/v2", v2_server),
        Route("/v2/models", listing),
        Route("/v2/health/live", status),
        Route("/v2/health/ready", status),
        Route("/metrics", counts),
    ]
    v2: dict[str, Endpoint] = {
        "": v2_metadata,
        "/config": v2_config,
        "/ready": status,
        "/infer": respond,
    }
    for path, endpoint in v2.items():
        methods, model = ["POST" if endpoint is respond else "GET"], f"/v2/models/{name}"
        routes.append(Route(model + path, endpoint, methods=methods))
        routes.append(
            Route(f"{model}/versions/{{version}}{path}", of_version(endpoint), methods=methods)
        )
    return Starlette(routes=routes, exception_handlers={HTTPException: failure, Exception: failure})


def serve(
    path: str,
    model_id: str | None,
    name: str,
    host: str,
    port: int,
    limits: Limits,
    capture_bytes: int = 0,
    token: str = "",
) -> None:
    """Serves the export or the root at `path` until a signal stops the process.

    For a root, it follows the champion unless `model_id` is given. A nonzero `capture_bytes` turns
    capturing on, and a `token` is required of every request as a bearer token.
    """
    # Vertex AI restarts a container whose port stays closed. Requests wait for the model to load.
    listener = listening.open_listener(host, port, "--host or --port")
    is_public = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if capture_bytes and is_public and not token:
        listener.close()
        raise InputError(
            f"With --capture on {host}, whoever can reach the server could add training images. "
            f"Set {access.TOKEN_VARIABLE} to a secret, which clients then send in the header "
            "`Authorization: Bearer ...`."
        )
    exported, metrics = None if model_id else loading.for_export(path), Metrics()
    first = (
        Classifier(exported)
        if exported
        else Classifier.from_model(champion.named_or_champion(path, model_id))
    )
    served, capture = Served(first, metrics), None
    if capture_bytes:
        if exported:
            raise InputError("--capture keeps the images in a root, so serve one with --root.")
        capture = Capture(path, capture_bytes)
        metrics.track_dropped_captures(capture)
    del first
    if not (exported or model_id):
        served.follow(path)
    shown = f"[{host}]" if ":" in host else host
    address = f"http://{shown}:{listener.getsockname()[1]}/v1/models/{name}:predict"
    predictions = _Predictions(name, served, limits, metrics, capture, bool(token))
    application: ASGIApp = _application(name, served, metrics, predictions)
    if token:
        application = access.requiring_token(application, token)
    greeting = f"Serving model {served.classifier.id} at {address}"
    listening.run(application, listener, greeting, capture.finish if capture else lambda: None)

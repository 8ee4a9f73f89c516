"""Starts the server, and runs it until it is told to stop."""

import logging
import socket

import uvicorn

from shardline.errors import InputError
from shardline.registry import champion
from shardline.server import app
from shardline.server.following import Served
from shardline.server.metrics import Metrics
from shardline.server.protocol import NAME
from shardline.serving import runtimes
from shardline.serving.classifier import Classifier

_log = logging.getLogger("shardline")


def serve(path: str, model_id: str | None, host: str, port: int, limits: app.Limits) -> None:
    """`path` is an export, or a root. It follows the root's champion unless given a model."""
    exported, metrics = None if model_id else runtimes.of_export(path), Metrics()
    first = (
        Classifier(exported)
        if exported
        else Classifier.from_model(champion.or_named(path, model_id))
    )
    served = Served(first, metrics)
    del first
    if not (exported or model_id):
        served.follow(path)
    listener = _listening(host, port)
    shown = f"[{host}]" if ":" in host else host
    address = f"http://{shown}:{listener.getsockname()[1]}/v1/models/{NAME}:predict"
    _log.info("Serving model %s at %s", served.classifier.id, address)
    config = uvicorn.Config(
        app.build(served, limits, metrics),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
    )
    uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --host or --port."
        ) from None
    # Connections inherit it. Without it, each reply waits for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

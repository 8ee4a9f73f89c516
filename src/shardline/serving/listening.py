"""Serves an ASGI application over HTTP, and closes idle connections."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from typing_extensions import override
from uvicorn.protocols.http.h11_impl import H11Protocol

from shardline.base.errors import InputError

_HEADER_SECONDS = 6
"""The time allowed for a request's headers, from the connection's opening or their first byte."""
_IDLE_SECONDS = 620
"""How long a connection stays open between requests. It must outlast a load balancer's, which is
600 s at Google and 60 s at AWS, or a request may meet a closing connection and get a 502."""


class _HeaderTimeoutProtocol(H11Protocol):
    """An HTTP protocol that closes a connection if a request's headers do not arrive in time.

    Uvicorn's own timer is not enough: it starts only after a reply, and the first byte stops it.
    """

    _deadline: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait_for_headers()

    @override
    def data_received(self, data: bytes) -> None:
        if self._deadline is None:
            self._wait_for_headers()
        super().data_received(data)

    @override
    def on_response_complete(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
        super().on_response_complete()

    def _wait_for_headers(self) -> None:
        self._deadline = self.loop.call_later(_HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def open_listener(host: str, port: int, options: str) -> socket.socket:
    """Returns a listening socket. `options` names the flags to suggest changing if that fails."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Try another {options}."
        ) from None
    # Connections inherit TCP_NODELAY. Without it, each reply waits for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(
    application: ASGIApp,
    listener: socket.socket,
    greeting: str,
    before_exit: Callable[[], None] = lambda: None,
    after_greeting: Callable[[], None] = lambda: None,
) -> None:
    """Serves until a signal comes, and calls `before_exit` after the last reply."""

    class Server(uvicorn.Server):
        @override
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            before_exit()  # Uvicorn raises the signal again before `run` would return.

    logging.basicConfig(format="%(message)s", force=True)  # TensorFlow may have set its own.
    log = logging.getLogger("shardline")
    log.setLevel(logging.INFO)
    log.info(greeting)
    after_greeting()
    config = uvicorn.Config(
        application,
        http=_HeaderTimeoutProtocol,
        timeout_keep_alive=_IDLE_SECONDS,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
    )
    Server(config).run([listener])

"""Tell whether a client is still there, and whether it has hung up on a reply that it never read."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

from aiohttp import web


def has_hung_up(request: web.Request) -> bool:
    """Ask the socket itself, since a busy event loop hears of it late."""
    transport = request.transport
    if transport is None or transport.is_closing():
        return True
    try:
        with transport.get_extra_info("socket").dup() as own:
            return bool(own.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"")
    except OSError as error:  # most often only that there is nothing to read
        return isinstance(error, ConnectionError)


def on_reset(request: web.Request, action: Callable[[], None] | None) -> None:
    """Set what happens if the client resets this connection, as its system does when it closes with data unread."""
    transport = request.transport
    if transport is None:
        return
    watch: Any = transport.get_protocol()
    if not isinstance(watch, _ResetWatch):
        watch = _ResetWatch(watch)
        transport.set_protocol(cast(asyncio.BaseProtocol, watch))
    watch.action = action


class _ResetWatch:
    """Stands between a connection and aiohttp's protocol, which does not tell how a connection has ended."""

    def __init__(self, protocol: asyncio.BaseProtocol) -> None:
        self.action: Callable[[], None] | None = None
        self._protocol = protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    def connection_lost(self, error: Exception | None) -> None:
        if self.action and isinstance(error, ConnectionError):
            self.action()
        self._protocol.connection_lost(error)

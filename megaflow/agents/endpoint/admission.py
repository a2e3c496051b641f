"""What an episode's API key gives access to, and how the endpoint learns that a reply has not arrived."""

import asyncio
import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from aiohttp import web

from megaflow.agents.chat import Chat
from megaflow.agents.endpoint.server import ServedModel
from megaflow.agents.model import AgentModel
from megaflow.agents.requests import ChatRequest
from megaflow.agents.task import ChatReply, EpisodeLimit


class Admission(ServedModel):
    """The policy as one episode sees it. It keeps what became of the episode's requests."""

    name = AgentModel.name

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.was_refused = False  # for one of the episode's limits
        self.bad_request: str | None = None  # why the latest request was refused, unless for a limit
        self._unread: dict[bytes, ChatReply] = {}  # replies that the client hung up on, by their requests

    def note_request(self, request: web.Request) -> None:
        _on_reset(request, None)  # the client has read the reply before this one

    async def prepare(self, asked: ChatRequest, request: web.Request) -> ChatRequest:
        await self._chat.prepare_for(asked)
        # Only a retry proves that a reply went unread, since some clients reset every connection.
        if self._unread and (unread := self._unread.pop(await _digest(request), None)):
            self.take_back(unread)
        return asked

    async def reply(self, asked: ChatRequest, body: dict[str, Any]) -> ChatReply:
        return await self._chat.ask(asked)

    def take_back(self, reply: ChatReply) -> None:
        self._chat.take_back(reply)

    async def note_delivery(self, request: web.Request, reply: ChatReply) -> None:
        self.bad_request = None
        _on_reset(request, partial(self._unread.update, {await _digest(request): reply}))

    def note_refusal(self, error: Exception, first_of_its_kind: str | None) -> None:
        if isinstance(error, EpisodeLimit):
            self.was_refused = True
        else:
            self.bad_request = str(error)
        remarks = self._chat.episode.remarks
        remarks.counts["refused_requests"] += 1
        if first_of_its_kind:
            remarks.notes.add(first_of_its_kind)


async def _digest(request: web.Request) -> bytes:
    return hashlib.sha256(await request.read()).digest()


def _on_reset(request: web.Request, action: Callable[[], None] | None) -> None:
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

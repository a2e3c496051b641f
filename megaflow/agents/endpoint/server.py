"""The HTTP app that serves models in OpenAI's and Anthropic's formats. A request's key says which model it reaches."""

import asyncio
import hashlib
import json
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Protocol, cast

from aiohttp import web

from megaflow.agents.chat import AgentModel, Chat
from megaflow.agents.endpoint import anthropic_api, openai_api
from megaflow.agents.requests import ChatRequest
from megaflow.agents.task import ChatReply, EpisodeLimit
from megaflow.config.secrets import scrubbed
from megaflow.errors import RunError, UserError

MOST_BODY_BYTES = 32 << 20
_BACKLOG = 4096
_KEEP_ALIVE_S = 0.5
_MOST_KINDS = 64  # of refusals that are told of
_PARTICULARS = re.compile(r"""\d+|(?<!\w)['"{\[].*|=.*""", re.DOTALL)  # in which refusals of one kind differ


class Api(Protocol):
    """What the modules `openai_api` and `anthropic_api` each provide."""

    KEEP_ALIVE: str

    def request_of(self, body: dict[str, Any]) -> ChatRequest: ...
    def whole_reply(self, reply: ChatReply, body: dict[str, Any]) -> dict[str, Any]: ...
    def streamed_reply(self, reply: ChatReply, body: dict[str, Any]) -> Iterable[str]: ...
    def streamed_error(self, error: dict[str, Any]) -> str: ...
    def error(self, status: int, message: str) -> dict[str, Any]: ...
    def overlong_error(self, message: str) -> dict[str, Any]: ...


class ServedModel(ABC):
    """What an API key gives access to: the policy within one episode, or a judge."""

    name: str
    generate: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]] | None = None  # SGLang's own route, if it has that

    @abstractmethod
    async def prepare(self, asked: ChatRequest, request: web.Request) -> ChatRequest:
        """Do whatever has to be waited for before `reply`, and return the request for that."""

    @abstractmethod
    async def reply(self, asked: ChatRequest, body: dict[str, Any]) -> ChatReply:
        """Sample a reply. Refuse before the first wait, since a stream's status is sent then."""

    def note_request(self, request: web.Request) -> None:  # noqa: B027
        """Take note of a request before it is read, whether or not it will be refused."""

    def take_back(self, reply: ChatReply) -> None:  # noqa: B027
        """Forget a reply that could not be sent."""

    async def note_delivery(self, request: web.Request, reply: ChatReply) -> None:  # noqa: B027
        """Take note of a reply that has been sent."""

    def note_refusal(self, error: Exception, first_of_its_kind: str | None) -> None:  # noqa: B027
        """Take note of a refused request. It comes with the endpoint's first message of that kind."""


class _HttpError(UserError):
    """A refusal with a status of its own. Any other has 400, or 503 if the run is at fault."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


type _Route = Callable[[Api, ServedModel, web.Request, web.StreamResponse], Awaitable[web.StreamResponse]]


class Endpoint:
    """Serves the models in `served`, by their keys. `log` gets the first refusal of each kind."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self.served: dict[str, ServedModel] = {}
        self._log = log
        self._first_refusals: dict[str, str] = {}  # by kind

    async def start(self, host: str) -> str:
        """Listen on a free port of this address, and return both as `HOST:PORT`."""
        app = web.Application(client_max_size=MOST_BODY_BYTES)
        # verl's reward functions send no header, so a key may begin the path. Anthropic's client adds a second /v1.
        for start in "", "/{start}":
            app.router.add_get(f"{start}/v1/models", partial(self._answer, _list_models, openai_api))
            app.router.add_post(f"{start}/v1/chat/completions", partial(self._answer, _chat, openai_api))
            app.router.add_post(f"{start}/v1/messages", partial(self._answer, _chat, anthropic_api))
            app.router.add_post(f"{start}/generate", partial(self._answer, _generate, openai_api))
        app.router.add_route("*", "/{path:.*}", partial(self._answer, _refuse_route, openai_api))
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        is_ipv6 = ":" in host
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()
        return f"{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _answer(self, route: _Route, api: Api, request: web.Request) -> web.StreamResponse:
        """Check the key, and run a route. If the client hangs up meanwhile, aiohttp cancels this, and so the call."""
        bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
        keys = bearer, request.headers.get("x-api-key", ""), *request.raw_path.split("/")[1:2]
        model = next((self.served[key] for key in keys if key in self.served), None)
        stream = web.StreamResponse(headers={"Cache-Control": "no-cache"})
        try:
            if model is None:
                raise _HttpError(
                    401, "the API key is not that of a running episode, nor the one that ends a judge's address"
                )
            model.note_request(request)
            return await route(api, model, request, stream)
        except (EpisodeLimit, UserError, RunError) as error:
            self._note_refusal(model, error)
            status = 400
            if isinstance(error, _HttpError):
                status = error.status
            elif isinstance(error, RunError):
                status = 503
            is_overlong = isinstance(error, EpisodeLimit)
            refusal = api.overlong_error(str(error)) if is_overlong else api.error(status, str(error))
            if not stream.prepared:
                return web.json_response(refusal, status=status)
            await stream.write_eof(api.streamed_error(refusal).encode())
        except ConnectionError:
            pass
        return stream

    def _note_refusal(self, model: ServedModel | None, error: Exception) -> None:
        kind = _PARTICULARS.sub("", str(error))
        if kind not in self._first_refusals and len(self._first_refusals) < _MOST_KINDS:
            self._first_refusals[kind] = scrubbed(f"the endpoint refused a request: {error}")
            self._log(self._first_refusals[kind])
        if model:
            model.note_refusal(error, self._first_refusals.get(kind))


async def _list_models(api: Api, model: ServedModel, request: web.Request, stream: web.StreamResponse) -> web.Response:
    entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "megaflow"}
    return web.json_response({"object": "list", "data": [entry]})


async def _refuse_route(api: Api, model: ServedModel, request: web.Request, stream: web.StreamResponse) -> web.Response:
    routes = "POST /v1/chat/completions, POST /v1/messages and GET /v1/models"
    if model.generate:
        routes = f"POST /generate, {routes}"
    raise _HttpError(404, f"there is no route {request.method} {request.raw_path:.80}, only {routes}")


async def _generate(api: Api, model: ServedModel, request: web.Request, stream: web.StreamResponse) -> web.Response:
    if model.generate is None:
        return await _refuse_route(api, model, request, stream)
    return web.json_response(await model.generate(await _json_object(request)))


async def _chat(api: Api, model: ServedModel, request: web.Request, stream: web.StreamResponse) -> web.StreamResponse:
    """Wait for a reply and send it. One that cannot be sent is taken back, so that it is not trained."""
    body = await _json_object(request)
    asked = await model.prepare(api.request_of(body), request)
    # It starts at once, so that a refusal comes before a stream's headers, and has a status of its own.
    asking = asyncio.Task(model.reply(asked, body), loop=asyncio.get_running_loop(), eager_start=True)
    try:
        if body.get("stream"):
            stream.content_type = "text/event-stream"
            while not asking.done():
                await stream.prepare(request)
                await stream.write(api.KEEP_ALIVE.encode())
                await asyncio.wait([asking], timeout=_KEEP_ALIVE_S)
            payload = "".join(api.streamed_reply(asking.result(), body)).encode()
        else:
            payload = json.dumps(api.whole_reply(await asking, body)).encode()
            stream.content_type = "application/json"
            stream.content_length = len(payload)
        if _has_hung_up(request):
            raise ConnectionResetError
        await stream.prepare(request)
        await stream.write_eof(payload)
    except (asyncio.CancelledError, ConnectionError):
        asking.cancel()
        if asking.done() and not asking.cancelled() and not asking.exception():
            model.take_back(asking.result())
        raise
    await model.note_delivery(request, asking.result())
    return stream


def _has_hung_up(request: web.Request) -> bool:
    """Ask the socket itself, since a busy event loop hears of it late."""
    transport = request.transport
    if transport is None or transport.is_closing():
        return True
    try:
        with transport.get_extra_info("socket").dup() as own:
            return bool(own.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"")
    except OSError as error:  # most often only that there is nothing to read
        return isinstance(error, ConnectionError)


async def _json_object(request: web.Request) -> dict[str, Any]:
    too_large = _HttpError(413, f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB")
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise too_large
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:  # a body in chunks does not say its length
        raise too_large from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise UserError("the body should be a JSON object")
    return body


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

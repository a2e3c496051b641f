"""The HTTP server. A request's key names its episode, and no other request gets past the door."""

import asyncio
import hashlib
import json
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from aiohttp import web

from megaflow.agents.chat import Chat
from megaflow.agents.endpoint import anthropic_api, openai_api
from megaflow.agents.endpoint.connections import has_hung_up, on_reset
from megaflow.agents.model import AgentModel
from megaflow.agents.requests import ChatRequest
from megaflow.agents.task import ChatReply, EpisodeLimit
from megaflow.config.secrets import scrubbed
from megaflow.errors import UserError

MOST_BODY_BYTES = 32 << 20
_BACKLOG = 4096
_KEEP_ALIVE_S = 0.5
_MOST_KINDS = 64  # of refusals that are told of
_PARTICULARS = re.compile(r"""\d+|(?<!\w)['"{\[].*|=.*""", re.DOTALL)  # in which refusals of one kind differ


class Api(Protocol):
    """One of the two dialects of the endpoint."""

    KEEP_ALIVE: str

    def request_of(self, body: dict[str, Any]) -> ChatRequest: ...
    def whole_reply(self, reply: ChatReply, body: dict[str, Any]) -> dict[str, Any]: ...
    def streamed_reply(self, reply: ChatReply, body: dict[str, Any]) -> Iterable[str]: ...
    def streamed_error(self, error: dict[str, Any]) -> str: ...
    def error(self, status: int, message: str) -> dict[str, Any]: ...
    def overlong_error(self, message: str) -> dict[str, Any]: ...


@dataclass
class Admission:
    """The episode that an API key belongs to, and what became of its requests."""

    chat: Chat
    was_refused: bool = False  # for one of the episode's limits
    bad_request: str | None = None  # why the latest request was refused, unless for a limit
    unread: dict[bytes, ChatReply] = field(default_factory=dict)  # replies that it hung up on, by their requests


class Endpoint:
    def __init__(self) -> None:
        self.admitted: dict[str, Admission] = {}
        self._first_refusals: dict[str, str] = {}  # by kind

    async def start(self, host: str) -> str:
        """Listen on a free port of this address, and return the base URL."""
        app = web.Application(client_max_size=MOST_BODY_BYTES)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/chat/completions", partial(self._answer, openai_api))
        for path in "/v1/messages", "/v1/v1/messages":  # Anthropic's client adds /v1 to the base URL itself
            app.router.add_post(path, partial(self._answer, anthropic_api))
        app.router.add_route("*", "/{path:.*}", self._refuse_route)
        self.server = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        return f"http://{await listen(self.server, host)}/v1"

    def _admission(self, request: web.Request) -> Admission | None:
        bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
        return self.admitted.get(bearer) or self.admitted.get(request.headers.get("x-api-key", ""))

    async def _list_models(self, request: web.Request) -> web.Response:
        if self._admission(request) is None:
            return self._refuse_key(openai_api)
        model = {"id": AgentModel.name, "object": "model", "created": 0, "owned_by": "megaflow"}
        return web.json_response({"object": "list", "data": [model]})

    async def _refuse_route(self, request: web.Request) -> web.Response:
        admission = self._admission(request)
        if admission is None:
            return self._refuse_key(openai_api)
        routes = "POST /v1/chat/completions, POST /v1/messages and GET /v1/models"
        admission.bad_request = f"there is no route {request.method} {request.raw_path:.80}, only {routes}"
        self._count(admission, admission.bad_request)
        return web.json_response(openai_api.error(404, admission.bad_request), status=404)

    def _refuse_key(self, api: Api) -> web.Response:
        message = "the API key is not that of a running episode"
        self._count(None, message)
        return web.json_response(api.error(401, message), status=401)

    async def _answer(self, api: Api, request: web.Request) -> web.StreamResponse:
        """Answer a call of the model. If the client hangs up meanwhile, aiohttp cancels this, and so the call."""
        on_reset(request, None)  # it has read the reply before this one
        admission = self._admission(request)
        if admission is None:
            return self._refuse_key(api)
        chat = admission.chat
        response = web.StreamResponse(headers={"Cache-Control": "no-cache"})
        try:
            body = await json_object(request)
            asked = api.request_of(body)
            await chat.prepare_for(asked)
            digest = hashlib.sha256(await request.read()).digest()
            if digest in admission.unread:  # only a retry proves it, since some clients reset every connection
                chat.take_back(admission.unread.pop(digest))
            # It starts at once, so that a refusal comes before a stream's headers, and has a status of its own.
            asking = asyncio.Task(chat.ask(asked), loop=asyncio.get_running_loop(), eager_start=True)
            await _deliver(api, request, body, response, asking, chat)
        except (web.HTTPRequestEntityTooLarge, EpisodeLimit, UserError) as error:
            status, refusal = self._refusal(api, admission, error)
            if not response.prepared:
                return web.json_response(refusal, status=status)
            await response.write_eof(api.streamed_error(refusal).encode())
        except ConnectionError:
            pass
        else:
            admission.bad_request = None
            on_reset(request, partial(admission.unread.update, {digest: asking.result()}))
        return response

    def _refusal(self, api: Api, admission: Admission, error: Exception) -> tuple[int, dict[str, Any]]:
        """Take note of a refusal, and return its status and its body."""
        status, message = 400, str(error)
        if isinstance(error, web.HTTPRequestEntityTooLarge):
            status, message = 413, f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB"
        self._count(admission, message)
        if isinstance(error, EpisodeLimit):
            admission.was_refused = True
            return status, api.overlong_error(message)
        admission.bad_request = message
        return status, api.error(status, message)

    def _count(self, admission: Admission | None, message: str) -> None:
        """Count a refusal. The first of each kind goes to the log, and through its episode to the console."""
        kind = _PARTICULARS.sub("", message)
        if kind not in self._first_refusals and len(self._first_refusals) < _MOST_KINDS:
            self._first_refusals[kind] = scrubbed(f"the endpoint refused a request: {message}")
            print(self._first_refusals[kind], flush=True)
        if admission:
            remarks = admission.chat.episode.remarks
            remarks.counts["refused_requests"] += 1
            if kind in self._first_refusals:
                remarks.notes.add(self._first_refusals[kind])


async def _deliver(
    api: Api,
    request: web.Request,
    body: dict[str, Any],
    response: web.StreamResponse,
    asking: asyncio.Task[ChatReply],
    chat: Chat,
) -> None:
    """Wait for a reply and send it. One that cannot be sent is taken back, so that it is not trained."""
    try:
        if body.get("stream"):
            response.content_type = "text/event-stream"
            while not asking.done():
                await response.prepare(request)
                await response.write(api.KEEP_ALIVE.encode())
                await asyncio.wait([asking], timeout=_KEEP_ALIVE_S)
            payload = "".join(api.streamed_reply(asking.result(), body)).encode()
        else:
            payload = json.dumps(api.whole_reply(await asking, body)).encode()
            response.content_type = "application/json"
            response.content_length = len(payload)
        if has_hung_up(request):
            raise ConnectionResetError
        await response.prepare(request)
        await response.write_eof(payload)
    except (asyncio.CancelledError, ConnectionError):
        asking.cancel()
        if asking.done() and not asking.cancelled() and not asking.exception():
            chat.take_back(asking.result())
        raise


async def listen(runner: web.AppRunner, host: str) -> str:
    """Serve on a free port of this address, and return both as `HOST:PORT`."""
    await runner.setup()
    is_ipv6 = ":" in host
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    return f"{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"


async def json_object(request: web.Request) -> dict[str, Any]:
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, request.content_length or 0)
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError) as error:
        raise UserError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise UserError("the body should be a JSON object")
    return body

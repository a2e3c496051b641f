"""The HTTP server. A request's key names its episode, and no other request gets past the door."""

import json
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from aiohttp import web

from megaflow.agents.chat import Chat, ChatRequest
from megaflow.agents.endpoint import anthropic_api, openai_api
from megaflow.agents.model import AgentModel
from megaflow.agents.task import ChatReply, EpisodeLimit
from megaflow.errors import UserError

MOST_BODY_BYTES = 32 << 20
_BACKLOG = 4096


class Api(Protocol):
    """One of the two dialects of the endpoint."""

    def request_of(self, body: dict[str, Any]) -> ChatRequest: ...
    def whole_reply(self, reply: ChatReply, body: dict[str, Any]) -> dict[str, Any]: ...
    def streamed_reply(self, reply: ChatReply, body: dict[str, Any]) -> Iterable[str]: ...
    def error(self, status: int, message: str) -> dict[str, Any]: ...
    def overlong_error(self, message: str) -> dict[str, Any]: ...


@dataclass
class Admission:
    """What a key is good for."""

    chat: Chat
    was_refused: bool = False  # for one of the episode's limits


class Endpoint:
    def __init__(self) -> None:
        self.admitted: dict[str, Admission] = {}

    async def start(self, host: str) -> str:
        """Listen on a free port of this address, and return the base URL."""
        app = web.Application(client_max_size=MOST_BODY_BYTES)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/chat/completions", partial(self._answer, openai_api))
        for path in "/v1/messages", "/v1/v1/messages":  # Anthropic's client adds /v1 to the base URL itself
            app.router.add_post(path, partial(self._answer, anthropic_api))
        return f"http://{await listen(web.AppRunner(app, access_log=None), host)}/v1"

    def _admission(self, request: web.Request) -> Admission | None:
        bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
        return self.admitted.get(bearer) or self.admitted.get(request.headers.get("x-api-key", ""))

    async def _list_models(self, request: web.Request) -> web.Response:
        if self._admission(request) is None:
            return _unknown_key(openai_api)
        model = {"id": AgentModel.name, "object": "model", "created": 0, "owned_by": "megaflow"}
        return web.json_response({"object": "list", "data": [model]})

    async def _answer(self, api: Api, request: web.Request) -> web.Response:
        admission = self._admission(request)
        if admission is None:
            return _unknown_key(api)
        try:
            body = await json_object(request)
            reply = await admission.chat.ask(api.request_of(body))
        except web.HTTPRequestEntityTooLarge:
            return _refusal(api, 413, f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB")
        except EpisodeLimit as limit:
            admission.was_refused = True
            return web.json_response(api.overlong_error(str(limit)), status=400)
        except UserError as error:
            return _refusal(api, 400, str(error))
        if body.get("stream"):
            return web.Response(text="".join(api.streamed_reply(reply, body)), content_type="text/event-stream")
        return web.json_response(api.whole_reply(reply, body))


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


def _unknown_key(api: Api) -> web.Response:
    return _refusal(api, 401, "the API key is not that of a running episode")


def _refusal(api: Api, status: int, message: str) -> web.Response:
    return web.json_response(api.error(status, message), status=status)

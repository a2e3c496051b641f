"""`/v1/chat/completions`. Settings such as the temperature are passed over: the run's own keep samples on policy."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from megaflow.agents.chat import ChatRequest
from megaflow.agents.task import ChatReply
from megaflow.errors import UserError

# What cannot be passed over without breaking a harness's promise, with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "continue_final_message": (False,),
    **dict.fromkeys(("regex", "ebnf", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}
_NO_VARIABLES = frozenset({"chat_template", "add_generation_prompt", "continue_final_message", "tools"})


def request_of(body: dict[str, Any]) -> ChatRequest:
    for name, harmless in _REFUSED.items():
        if body.get(name) is not None and body[name] not in harmless:
            raise UserError(f"{name}={body[name]!r:.60} is not supported: each call gets one free sample")
    length = body.get("max_completion_tokens") or body.get("max_tokens")
    request = ChatRequest.of(body.get("messages"), body.get("tools"), body.get("stop"), length)
    variables = body.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict) or not _NO_VARIABLES.isdisjoint(variables):
        raise UserError(f"chat_template_kwargs should hold a template's variables, not {variables!r:.60}")
    return request._replace(may_call_tools=body.get("tool_choice") != "none", template_variables=variables)


def whole_reply(reply: ChatReply, body: dict[str, Any]) -> dict[str, Any]:
    choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason, "logprobs": None}
    return _heading("chat.completion", body) | {"choices": [choice], "usage": _usage(reply)}


def streamed_reply(reply: ChatReply, body: dict[str, Any]) -> Iterator[str]:
    """Yield a finished reply as server-sent events."""
    heading = _heading("chat.completion.chunk", body)
    deltas = [{name: value for name, value in reply.message.items() if name != "tool_calls"}]
    deltas += [{"tool_calls": [call.in_openai_form() | {"index": i}]} for i, call in enumerate(reply.tool_calls)]
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish_reason}]})
    options = body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(reply)})
    for chunk in chunks:
        yield f"data: {json.dumps(heading | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def error(status: int, message: str) -> dict[str, Any]:
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def overlong_error(message: str) -> dict[str, Any]:
    return {"error": error(400, message)["error"] | {"param": "messages", "code": "context_length_exceeded"}}


def _heading(kind: str, body: dict[str, Any]) -> dict[str, Any]:
    identity = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": str(body.get("model", ""))}


def _usage(reply: ChatReply) -> dict[str, int]:
    total = reply.prompt_tokens + reply.completion_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens, "total_tokens": total}

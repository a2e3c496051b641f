"""`/v1/messages`. Settings such as the temperature are passed over: the run's own keep samples on policy."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from megaflow.agents.chat import ChatRequest
from megaflow.agents.task import ChatReply
from megaflow.errors import UserError
from megaflow.models.chat.conversation import REASONING

_ERROR_TYPES = {401: "authentication_error", 413: "request_too_large"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def request_of(body: dict[str, Any]) -> ChatRequest:
    try:
        choice = (body.get("tool_choice") or {}).get("type", "auto")
        has_format = body.get("output_format") or (body.get("output_config") or {}).get("format")
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        messages = system + [part for message in body["messages"] for part in _in_openai_form(message)]
        tools = [_function(tool) for tool in body.get("tools") or ()]
    except (AttributeError, KeyError, TypeError) as fault:
        raise UserError(f"the body is not a request of the Messages API ({type(fault).__name__}: {fault})") from None
    if choice not in ("auto", "none") or has_format:
        raise UserError("a forced tool or format is not supported: each call gets one free sample of the policy")
    request = ChatRequest.of(messages, tools, body.get("stop_sequences"), body.get("max_tokens"))
    if request.messages[-1]["role"] == "assistant":
        raise UserError("the last message is the assistant's, and filling in the start of a reply is not supported")
    return request._replace(may_call_tools=choice != "none")


def whole_reply(reply: ChatReply, body: dict[str, Any]) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if REASONING in reply.message:
        blocks.append({"type": "thinking", "thinking": reply.message[REASONING], "signature": ""})
    if reply.message["content"] or not reply.tool_calls:
        blocks.append({"type": "text", "text": reply.message["content"]})
    blocks += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.tool_calls]
    is_at_stop_string = reply.stop is not None and not reply.tool_calls
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": str(body.get("model", "")),
        "content": blocks,
        "stop_reason": "stop_sequence" if is_at_stop_string else _STOP_REASONS[reply.finish_reason],
        "stop_sequence": reply.stop if is_at_stop_string else None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def streamed_reply(reply: ChatReply, body: dict[str, Any]) -> Iterator[str]:
    """Yield a finished reply as server-sent events."""
    whole = whole_reply(reply, body)
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    usage = whole["usage"] | {"output_tokens": 0}
    yield _event("message_start", message=whole | dict.fromkeys(ending) | {"content": [], "usage": usage})
    for index, block in enumerate(whole["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty = block | {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield _event("content_block_start", index=index, content_block=empty)
        yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage={"output_tokens": reply.completion_tokens})
    yield _event("message_stop")


def error(status: int, message: str) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


def overlong_error(message: str) -> dict[str, Any]:
    return error(400, f"prompt is too long: {message}")


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _in_openai_form(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a message's tool results as messages of their own, and then the rest of it."""
    if isinstance(message["content"], str):
        yield {"role": message["role"], "content": message["content"]}
        return
    parts = []
    calls = []
    has_results = False
    for block in message["content"]:
        if block["type"] == "tool_result":
            has_results = True
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": block.get("content") or ""}
        elif block["type"] == "tool_use":
            calls.append({"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}})
        else:
            parts.append(block)
    if parts or calls or not has_results:
        yield {"role": message["role"], "content": parts, "tool_calls": calls}

"""`/v1/messages`. Settings such as the temperature are passed over: the run's own keep samples on policy."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from megaflow.agents.requests import (
    SAMPLING_SETTINGS,
    ChatRequest,
    Thinking,
    checked_effort,
    checked_fields,
    flag,
    listed,
    template_variables,
    thinking_switch,
)
from megaflow.agents.task import ChatReply
from megaflow.errors import UserError
from megaflow.models.chat.conversation import REASONING

KEEP_ALIVE = 'event: ping\ndata: {"type": "ping"}\n\n'

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_USED = {
    *("system", "messages", "tools", "tool_choice", "stop_sequences", "max_tokens", "stream"),
    *("thinking", "output_config", "chat_template_kwargs"),
}
# These cannot change what is sampled or shown.
_LABELS = {
    *("model", "metadata", "service_tier", "speed", "inference_geo", "cache_control", "betas"),
    *("user_profile_id", "workspace_id"),
}
_KEEPING_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_NEUTRAL: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],), "context_management": ({}, {"edits": []}, _KEEPING_ALL)}
_TOOL_FIELDS = {"name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming"}
_NEUTRAL_IN_TOOL: dict[str, tuple[Any, ...]] = {"type": ("custom",), "defer_loading": (False,), "input_examples": ([],)}
_BLOCK_FIELDS = {
    "text": {"text", "citations", "parsed_output"},
    "thinking": {"thinking", "signature"},
    "tool_use": {"id", "name", "input", "caller", "partial_json"},
    "tool_result": {"tool_use_id", "content", "is_error"},
}


def request_of(body: dict[str, Any]) -> ChatRequest:
    fields = checked_fields(body, "", _USED | _LABELS | SAMPLING_SETTINGS, _NEUTRAL)
    flag(fields, "stream")
    choice = checked_fields(
        fields.get("tool_choice"), "tool_choice", {"disable_parallel_tool_use"}, {"type": ("auto", "none")}
    )
    effort = checked_fields(fields.get("output_config"), "output_config", {"effort"}).get("effort")
    is_thinking, budget = thinking_switch(fields.get("thinking"))
    try:
        system = "\n".join(filter(None, _texts(fields.get("system"))))
        messages = [{"role": "system", "content": system}] if system.strip() else []
        messages += [part for message in listed(fields["messages"], "messages") for part in _in_openai_form(message)]
        tools = [_function(tool) for tool in listed(fields.get("tools"), "tools")]
    except (KeyError, TypeError) as fault:
        raise UserError(f"the body is not a request of the Messages API ({type(fault).__name__}: {fault})") from None
    if choice.get("type") == "none":
        tools = []
    request = ChatRequest.of(messages, tools, fields.get("stop_sequences"), fields.get("max_tokens"))
    if request.messages[-1]["role"] == "assistant":
        raise UserError("the last message is the assistant's, and filling in the start of a reply is not supported")
    return request._replace(
        takes_one_call=flag(choice, "disable_parallel_tool_use"),
        template_variables=template_variables(fields),
        thinking=Thinking(is_thinking, checked_effort(effort), budget),
    )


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


def streamed_error(error: dict[str, Any]) -> str:
    return _event("error", error=error["error"])


def error(status: int, message: str) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


def overlong_error(message: str) -> dict[str, Any]:
    return error(400, f"prompt is too long: {message}")


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"


def _function(tool: Any) -> dict[str, Any]:
    fields = checked_fields(tool, "tools[]", _TOOL_FIELDS, _NEUTRAL_IN_TOOL)
    function = {
        "name": fields["name"],
        "description": fields.get("description", ""),
        "parameters": fields["input_schema"],
    }
    if fields.get("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}


def _block(block: Any) -> dict[str, Any]:
    kind = block["type"]
    if kind not in _BLOCK_FIELDS:
        raise UserError(f"a block of the type {kind!r:.40} is not supported: the model reads text alone")
    return checked_fields(block, kind, {"type", "cache_control", "index", *_BLOCK_FIELDS[kind]})


def _texts(content: Any) -> list[str]:
    """Return the texts of a system prompt or of a tool's result."""
    return [content] if isinstance(content, str) else [_block(block)["text"] for block in listed(content, "content")]


def _in_openai_form(message: Any) -> Iterator[dict[str, Any]]:
    """Yield a message's parts in their order, with each of its tool results as a message of its own."""
    fields = checked_fields(message, "messages[]", {"role", "content", "cache_control"})
    role = fields["role"]
    if isinstance(fields["content"], str):
        yield {"role": role, "content": fields["content"]}
        return
    parts: list[dict[str, Any]] = []
    calls = []
    has_results = False
    for block in map(_block, listed(fields["content"], "content")):
        if block["type"] == "tool_result":
            if parts:
                yield {"role": role, "content": parts}
            parts = []
            has_results = True
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": _result_text(block)}
        elif block["type"] == "tool_use":
            calls.append({"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}})
        else:
            parts.append(block)
    if parts or calls or not has_results:
        yield {"role": role, "content": parts, "tool_calls": calls}


def _result_text(block: dict[str, Any]) -> str:
    """No template has a place for `is_error`, so the text says it, as the built-in tool loop's does."""
    text = " ".join(filter(None, _texts(block.get("content"))))
    if flag(block, "is_error") and not text.startswith("Error"):
        return f"Error: {text}"
    return text

"""`/v1/chat/completions`. Settings such as the temperature are passed over: the run's own keep samples on policy."""

import json
import time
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

KEEP_ALIVE = ": keep-alive\n\n"

_USED = {
    *("messages", "tools", "parallel_tool_calls", "stop", "max_tokens", "max_completion_tokens"),
    *("stream", "stream_options", "chat_template_kwargs", "reasoning_effort", "reasoning", "thinking"),
}
# These cannot change what is sampled or shown.
_LABELS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_salt", "session_id", "stream_reasoning"),
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", "none"),
    "n": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none",),
    **dict.fromkeys(("functions", "stop_token_ids"), ([],)),
    **dict.fromkeys(("top_logprobs", "min_tokens"), (0,)),
    **dict.fromkeys(("logprobs", "echo", "continue_final_message", "ignore_eos", "no_stop_trim"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "separate_reasoning", "skip_special_tokens"), (True,)),
}
_STREAM_OPTIONS = {"include_usage", "include_obfuscation", "continuous_usage_stats"}


def request_of(body: dict[str, Any]) -> ChatRequest:
    fields = checked_fields(body, "", _USED | _LABELS | SAMPLING_SETTINGS, _NEUTRAL)
    flag(fields, "stream")
    checked_fields(fields.get("stream_options"), "stream_options", _STREAM_OPTIONS)
    tools = [_tool(tool) for tool in listed(fields.get("tools"), "tools")]
    if fields.get("tool_choice") == "none":
        tools = []
    length = fields.get("max_completion_tokens", fields.get("max_tokens"))
    request = ChatRequest.of(fields.get("messages"), tools, fields.get("stop"), length)
    if request.messages[-1].get("prefix") or request.messages[-1].get("partial"):
        raise UserError("filling in the start of a reply is not supported")
    return request._replace(
        takes_one_call=not flag(fields, "parallel_tool_calls", default=True),
        template_variables=template_variables(fields),
        thinking=_thinking(fields),
    )


def _tool(tool: Any) -> Any:
    fields = checked_fields(tool, "tools[]", {"function", "cache_control"}, {"type": ("function",)})
    function = fields.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool should have a function with a name, not {tool!r:.60}")
    return {name: value for name, value in fields.items() if name != "cache_control"}


def _thinking(fields: dict[str, Any]) -> Thinking:
    is_on, budget = thinking_switch(fields.get("thinking"))
    reasoning = checked_fields(fields.get("reasoning"), "reasoning", {"effort", "enabled"})
    if "enabled" in reasoning:
        is_on = flag(reasoning, "enabled")
    return Thinking(is_on, checked_effort(reasoning.get("effort", fields.get("reasoning_effort"))), budget)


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


def streamed_error(error: dict[str, Any]) -> str:
    return f"data: {json.dumps(error)}\n\n"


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

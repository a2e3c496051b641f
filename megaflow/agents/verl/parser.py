"""verl's `ToolParser`, on the reader that every other agent's turns go through."""

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel

from megaflow.agents.recorder import ModelCall
from megaflow.agents.task import ChatReply, ToolCall
from megaflow.agents.tools.verl import as_plain_schema
from megaflow.agents.verl.server import current_episode
from megaflow.models.chat import probes
from megaflow.sampling.messages import Response


class FunctionCall(BaseModel):
    name: str
    arguments: str  # in JSON
    tool_call_id: str | None = None

    @classmethod
    def of(cls, call: ToolCall) -> "FunctionCall":
        return cls(name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False), tool_call_id=call.id)


class ToolParser:
    """Unless a loop has registered a parser of its own under a name, it gets this, which reads the template's calls."""

    registered: ClassVar[dict[str, type["ToolParser"]]] = {}

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @classmethod
    def register(cls, name: str) -> Callable[[type["ToolParser"]], type["ToolParser"]]:
        def add(parser: type[ToolParser]) -> type[ToolParser]:
            cls.registered[name] = parser
            return parser

        return add

    @classmethod
    def get_tool_parser(cls, name: str | None, tokenizer: Any) -> "ToolParser":
        return cls.registered.get(name or "", ToolParser)(tokenizer)

    @property
    def stop_token_ids(self) -> list[int]:
        """Return none: sampling already stops at each token with which the template ends a turn."""
        return []

    async def extract_tool_calls(
        self, responses_ids: Sequence[int], tools: Any = None
    ) -> tuple[str, list[FunctionCall]]:
        """Return a turn's text and calls. As in verl, a call that cannot be read is none; here it is counted."""
        if not len(responses_ids):
            return "", []
        reply = await read_turn(responses_ids, tools)
        return reply.message["content"], list(map(FunctionCall.of, reply.tool_calls))


async def read_turn(ids: Sequence[int], tools: Any) -> ChatReply:
    """Read a turn of the current episode, and count its calls."""
    current = current_episode()
    schemas = [as_plain_schema(tool) for tool in tools or ()] or _shown_tools()
    await current.reader.prepare_for(schemas)
    call = _call_that_sampled(np.array(ids, np.int32))
    reply = current.reader.read(call, current.model.episode.seed, (), schemas)
    if call.number not in current.counted:
        current.counted.add(call.number)
        current.model.episode.remarks.counts.update(reply.counts)
    return reply


def latest_tool_calls() -> list[ToolCall]:
    current = current_episode()
    if not current.calls:
        return []
    return current.reader.read(current.calls[-1].call, current.model.episode.seed, (), _shown_tools()).tool_calls


def _shown_tools() -> list[dict[str, Any]]:
    """Where a loop names no tools, any will do for a format that marks its calls."""
    return current_episode().tools or [probes.TOOL]


def _call_that_sampled(ids: np.ndarray) -> ModelCall:
    """Return the call with this reply. If the loop has changed the reply, it stands in the latest call's place."""
    calls = [each.call for each in current_episode().calls]
    for call in reversed(calls):
        if np.array_equal(call.response.tokens, ids):
            return call
    prompt, number = (calls[-1].prompt, calls[-1].number) if calls else (ids[:0], -1)
    return ModelCall(
        number, np.concatenate([prompt, ids]), Response(ids, np.zeros(len(ids)), False, 0, 0), None, 0, None
    )

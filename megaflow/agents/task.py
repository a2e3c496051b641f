"""What an agent is given, and what it gets back from the model. See `docs/agents.md`."""

import json
from dataclasses import dataclass, field
from typing import Any


class EpisodeLimit(Exception):
    """A call of the model that the episode has no room for. An agent that lets it pass ends, and counts as cut off."""


@dataclass
class AgentTask:
    """One row of the data, as an episode gets it. Each episode has a copy of its own."""

    messages: list[dict[str, Any]]
    ground_truth: Any
    extra_info: Any
    data_source: str
    row: dict[str, Any]  # every column
    seed: int  # the same for the episodes of one group, so that they can face the same world
    tools: list[dict[str, Any]] = field(default_factory=list)  # the schemas of the row's tools, or else the config's


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def in_openai_form(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class UnreadableCall:
    """An attempt at a call that cannot be read. Its text stays in the turn's message, and the model should be told."""

    id: str
    text: str  # as the model wrote it
    fault: str  # what is wrong with it, in words for the model


@dataclass(frozen=True)
class ChatReply:
    """One turn of the model's."""

    number: int  # in the order in which the episode's calls began
    text: str  # without the reasoning, the calls and any stop string
    reasoning: str
    calls: list[ToolCall | UnreadableCall]  # in the order in which they were written
    message: dict[str, Any]  # in OpenAI's form, to be appended to the conversation
    finish_reason: str  # stop, length or tool_calls
    stop: str | None  # the stop string at which it ended
    prompt_tokens: int
    completion_tokens: int
    written: str = ""  # the whole turn, with its reasoning and any stop string

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if isinstance(call, ToolCall)]

    @property
    def unreadable_calls(self) -> list[UnreadableCall]:
        return [call for call in self.calls if isinstance(call, UnreadableCall)]

    @property
    def counts(self) -> dict[str, int]:
        """Return what the turn adds to its episode's metrics."""
        counts = {"tool_calls": len(self.calls), "bad_calls": len(self.unreadable_calls)}
        return {name: count for name, count in counts.items() if count}

"""What the renderer takes, and what it gives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# A message has a `role` and a text `content`. It may have `reasoning_content`, a `weight` of 0, and `tool_calls` in
# OpenAI's form, whose arguments are a dict. Any other field goes to the template as it is.
type Message = Mapping[str, Any]

REASONING = "reasoning_content"
REASONING_TAG = re.compile(r"[<\[]/?[\w:]{0,16}(?:think|thought|reason)\w{0,16}[>\]]", re.IGNORECASE)


class JsonText(str):
    """A tool's reply that was a list or an object, as JSON. A template that encodes replies gets the value instead."""


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]  # the row's own arguments of the template
    notes: set[str]  # the renderer adds what the user should hear about

    def holding(self, messages: Sequence[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.options, self.notes)


class ChatExchange(NamedTuple):
    """Text that the model is given, and the turn that it is to write after it."""

    given: str
    trained: str = ""
    end: str = ""  # the stop token with which `trained` ends


class Dialogue(NamedTuple):
    """A sequence whose given and trained parts never share a token, as in sampling."""

    exchanges: list[ChatExchange]


class Passage(NamedTuple):
    """A sequence that is tokenised whole. A token that reaches into the response is trained."""

    prompt: str
    response: str
    is_templated: bool


type Text = Dialogue | Passage


class Tokens(NamedTuple):
    ids: np.ndarray
    is_trained: np.ndarray


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a tool's name, description and parameters, with or without OpenAI's wrapper around them."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, and far quicker than the loop
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])

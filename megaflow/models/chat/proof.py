"""The pieces that a conversation is made of, and the search for each of them in the rendered text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from megaflow.models.chat.conversation import REASONING, REASONING_TAG, Conversation, Message, function_of
from megaflow.models.chat.probes import mark


class PieceKind(Enum):
    TEXT = "the text"
    ANSWER = "the answer"  # an assistant's text, which may begin with reasoning
    BESIDE_CALLS = "the text beside the tool calls"
    REASONING = "the reasoning"
    CALL = "a tool call"
    TOOL = "the definition"


class TextPiece(NamedTuple):
    kind: PieceKind
    owner: int | str  # a message's index, or a tool's name
    fragments: list[str]  # they have to appear in this order

    def __str__(self) -> str:
        owner = f"message {self.owner + 1}" if isinstance(self.owner, int) else f"the tool {self.owner!r:.60}"
        return f"{self.kind.value} of {owner}"


def pieces_of(conversation: Conversation) -> list[TextPiece]:
    pieces = [piece for tool in conversation.tools for piece in _tool_pieces(tool)]
    for index, message in enumerate(conversation.messages):
        pieces += message_pieces(message, index)
    return pieces


def message_pieces(message: Message, index: int) -> list[TextPiece]:
    pieces = []
    if REASONING in message:
        pieces.append(TextPiece(PieceKind.REASONING, index, [message[REASONING].strip()]))
    if message["role"] == "assistant":  # templates set their own white space around the tags of reasoning
        fragments = [fragment.strip() for fragment in REASONING_TAG.split(message["content"])]
        pieces.append(
            TextPiece(PieceKind.BESIDE_CALLS if "tool_calls" in message else PieceKind.ANSWER, index, fragments)
        )
    else:
        pieces.append(TextPiece(PieceKind.TEXT, index, [message["content"].strip()]))
    for call in message.get("tool_calls", ()):
        words = [call["function"]["name"], *_words(call["function"]["arguments"])]
        pieces += [TextPiece(PieceKind.CALL, index, [word]) for word in words]
    return pieces


def first_lost(pieces: Iterable[TextPiece], text: str) -> TextPiece | None:
    """Return the first piece that is not in the text.

    Each is looked for after the one before it first, so the time grows with the text's length and no faster.
    """
    position = 0
    for piece in pieces:
        end = _end_of(piece.fragments, text, position)
        if end is None and _end_of(piece.fragments, text, 0) is None:
            return piece
        position = end or position
    return None


def shape_of(conversation: Conversation) -> int:
    """Return a hash of all that `marked` keeps of a conversation: which pieces it has, but not their words."""
    return hash((*map(message_shape, conversation.messages), len(conversation.tools), repr(conversation.options)))


def message_shape(message: Message) -> tuple[str | bool, ...]:
    calls = [bool(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["role"], *message, bool(message["content"].strip()), *calls


def marked(conversation: Conversation) -> Conversation:
    """Return a conversation of the same shape, with a mark of its own for each piece.

    A short piece such as "ok" may be in the text by chance. A mark is there only if the template wrote it.
    """
    tools = [
        _renamed(tool, mark(f"tool{index}")) if "name" in function_of(tool) else tool
        for index, tool in enumerate(conversation.tools)
    ]
    messages = [_marked_message(message, index) for index, message in enumerate(conversation.messages)]
    return Conversation(messages, tools, conversation.options, set())


def _marked_message(message: Message, index: int) -> Message:
    fields = dict(message)
    for name in "content", REASONING:
        if fields.get(name, "").strip():
            fields[name] = mark(f"{index}{name[0]}")
    calls = []
    for number, call in enumerate(message.get("tool_calls", ())):
        arguments = {mark(f"{index}k{number}"): mark(f"{index}a{number}")} if call["function"]["arguments"] else {}
        calls.append(call | {"function": {"name": mark(f"{index}f{number}"), "arguments": arguments}})
    return fields | {"tool_calls": calls} if calls else fields


def _renamed(tool: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    function = {**function_of(tool), "name": name}
    return function if function_of(tool) is tool else {**tool, "function": function}


def _tool_pieces(tool: Mapping[str, Any]) -> list[TextPiece]:
    function = function_of(tool)
    name = str(function.get("name") or tool.get("type", ""))
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    words = [name, str(function.get("description") or ""), *(properties if isinstance(properties, dict) else ())]
    return [TextPiece(PieceKind.TOOL, name, [str(word).strip()]) for word in words]


def _words(value: Any) -> Iterator[str]:
    """Yield the names, texts and whole numbers in a call's arguments. The spelling of other values varies."""
    if isinstance(value, dict):
        yield from _words([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif type(value) in (str, int):
        yield str(value).strip()


def _end_of(fragments: list[str], text: str, position: int) -> int | None:
    for fragment in fragments:
        for spelling in _spellings(fragment):
            start = text.find(spelling, position)
            if start >= 0:
                position = start + len(spelling)
                break
        else:
            return None
    return position


def _spellings(fragment: str) -> Iterator[str]:
    """Yield the text itself, and then as it would be inside a JSON string."""
    yield fragment
    yield json.dumps(fragment, ensure_ascii=False)[1:-1]
    yield json.dumps(fragment)[1:-1]

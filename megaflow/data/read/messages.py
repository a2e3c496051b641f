"""Read messages and tools, in OpenAI's or ShareGPT's spelling, into the one form that the renderer takes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from megaflow.data.read.cells import decoded, if_decodable
from megaflow.data.read.formats import MOST_MESSAGES
from megaflow.errors import UserError
from megaflow.models.chat.conversation import REASONING, REASONING_TAG, JsonText, Message

MEDIA = frozenset({"image", "images", "video", "videos", "audio", "audios"})
NO_MEDIA = "megaflow trains on text alone, and would leave those out"

_ROLE_MEANT = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant")
_WEIGHT_FIELDS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training")
_REASONING_FIELDS = (REASONING, "reasoning", "thinking")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_TEXT_PART_FIELDS = {"type", "text", "cache_control", "annotations"}
_PLAIN_ROLES = ("user", "assistant", "system")
_OPENS_MESSAGES = re.compile(
    r"""\s*(?:\[\s*\{\s*["'](?:(?:role|from|content|value)["']|.*?["'](?:content|value)["']\s*:)"""
    r"""|\{\s*["']from["']:\s*["']gpt)""",
    re.DOTALL,
)
_NAMES_A_ROLE = re.compile(
    r"""["'](?:role|from)["']\s*:\s*["'](?:system|developer|user|human|assistant|gpt)["']""", re.IGNORECASE
)
_TRUTH_VALUES = dict.fromkeys(["true", "1", "1.0"], True) | dict.fromkeys(["false", "0", "0.0"], False)


class TextBlocks(str):
    """A message's text that came in several blocks. What belongs between them depends on the chat template."""

    blocks: list[str]

    @classmethod
    def of(cls, blocks: list[str]) -> "TextBlocks":
        text = cls(" ".join(blocks))
        text.blocks = blocks
        return text


def as_boolean(value: Any) -> bool | None:
    """Return what a cell such as `TRUE`, 0 or 1.0 says, or None if it says neither."""
    return _TRUTH_VALUES.get(str(value).strip().lower())


def text_or_messages(column: str, value: Any) -> str | list[Message]:
    """Return a prompt's or a response's column. Messages that were saved as JSON text are messages."""
    if isinstance(value, str):
        if not (_OPENS_MESSAGES.match(value) and _NAMES_A_ROLE.search(value)) or _goes_on_after_json(value):
            return value
        value = decoded(value, f"column {column!r} looks like messages, but")
    if type(value) in (int, float):  # a spreadsheet's answer may have become a number
        if is_missing(value):
            raise UserError(f"column {column!r} is NaN, which is how pandas writes a missing value")
        return str(value)
    return read_messages(column, [value] if isinstance(value, dict) else value)


def read_messages(column: str, value: Any, keeps_blocks: bool = False, known: Sequence[Message] = ()) -> list[Message]:
    """Read a list of messages. Their text parts are run together, or with `keeps_blocks` become `TextBlocks`.

    `known` are its first messages, if those have been read before.
    """
    if not (isinstance(value, list) and value):
        raise UserError(f"column {column!r} should be text or a list of messages, not {value!r:.80}")
    if len(value) > MOST_MESSAGES:
        raise UserError(f"column {column!r} has {len(value):,} messages, over the limit of {MOST_MESSAGES:,}")
    messages = list(known)
    for number, item in enumerate(value[len(known) :], len(known) + 1):
        try:
            messages.append(_message(item, keeps_blocks))
        except UserError as error:
            raise UserError(f"column {column!r} should be a list of messages, but message {number} {error}") from None
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = value or []
    if isinstance(tools, dict):
        tools = [tools]
    if isinstance(tools, list):
        tools = [if_decodable(tool, "a tool in column 'tools'") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"column 'tools' should be a list of tools' definitions, not {value!r:.80}")
    return tools


def is_missing(value: Any) -> bool:
    """Say whether a value stands for an empty cell, which pandas writes as NaN."""
    return value is None or value != value


def _goes_on_after_json(text: str) -> bool:
    try:
        _, end = json.JSONDecoder().raw_decode(text.strip())
    except (ValueError, RecursionError):
        return False
    return end < len(text.strip())


def _message(item: Any, keeps_blocks: bool) -> Message:
    if not isinstance(item, dict):
        raise UserError(f"is {item!r:.60}")
    if len(item) == 2 and item.get("role") in _PLAIN_ROLES and isinstance(item.get("content"), str):
        return item
    fields = {name: value for name, value in item.items() if not is_missing(value)}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str):
        raise UserError(f"has no role: {item!r:.60}")
    role = role.strip().lower()
    content = fields.pop("content" if "content" in fields else "value", None)
    if any(fields.pop(name, None) for name in MEDIA):
        raise UserError(f"has an image, a video or audio; {NO_MEDIA}")
    calls = _calls(fields.pop("tool_calls", None)) + _calls(fields.pop("function_call", None))
    if role in ("function_call", "tool_call"):  # ShareGPT keeps a call as the text of a turn of its own
        role = "assistant"
        calls += _calls(content)
        content = None
    role = _ROLE_MEANT.get(role, role)
    reasonings = [fields.pop(name) for name in _REASONING_FIELDS if isinstance(fields.get(name), str)]
    if REASONING in fields:
        raise UserError(f"has a {REASONING} that is not text: {fields[REASONING]!r:.60}")
    if content is None and not calls and not reasonings:
        raise UserError(f"has no content: {item!r:.60}")
    message = {"role": role, "content": _text(content, role, reasonings, keeps_blocks)}
    reasoning = "\n".join(dict.fromkeys(filter(str.strip, reasonings)))
    if reasoning and not REASONING_TAG.match(message["content"].lstrip()):
        message[REASONING] = reasoning
    elif reasoning.strip() not in message["content"]:
        raise UserError("has one reasoning in a field and another in its content; keep one")
    extras = {"tool_calls": calls} if calls else {}
    return message | extras | _weight(fields, role) | fields


def _text(content: Any, role: str, reasonings: list[str], keeps_blocks: bool) -> str:
    """Return a message's text. Any reasoning among its parts is added to `reasonings`."""
    if content is None or isinstance(content, str):
        return content or ""
    is_from_tool = role not in _PLAIN_ROLES
    if isinstance(content, list) and (not is_from_tool or (content and all(map(_is_part, content)))):
        blocks = [text for part in content if (text := _part_text(part, reasonings)) is not None]
        return TextBlocks.of(blocks) if keeps_blocks and len(blocks) > 1 else "".join(blocks)
    if is_from_tool and isinstance(content, dict | list):
        return JsonText(json.dumps(content, ensure_ascii=False, default=str))
    if isinstance(content, int | float):
        return json.dumps(content)
    raise UserError(f"has a content that is not text: {content!r:.60}")


def _is_part(part: Any) -> bool:
    """Say whether this is a part of a message, rather than a record that a tool returned."""
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        return False
    if kind in _TEXT_PARTS:
        return "text" in part and part.keys() <= _TEXT_PART_FIELDS
    return any(medium in kind for medium in MEDIA) and not part.keys().isdisjoint((kind, "source", "data"))


def _part_text(part: Any, reasonings: list[str]) -> str | None:
    if not isinstance(part, dict):
        raise UserError(f"has a content that is not text: {part!r:.60}")
    kind = part.get("type")
    text = part.get("text") if part.get("text") is not None else part.get(str(kind))
    if kind not in (*_TEXT_PARTS, *_REASONING_FIELDS):
        raise UserError(f"has a part of the type {kind!r:.40}; {NO_MEDIA}")
    if not isinstance(text, str):
        raise UserError(f"has a part with no text: {part!r:.60}")
    if kind in _TEXT_PARTS:
        return text
    reasonings.append(text)
    return None


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = if_decodable(value, "has a tool call that") or []
    return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(call: Any) -> dict[str, Any]:
    call = if_decodable(call, "has a tool call that")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"has a tool call with no name: {call!r:.60}")
    written = function.get("arguments") or function.get("parameters") or function.get("args")
    arguments = if_decodable(written, "has a tool call whose text of arguments") or {}
    if not isinstance(arguments, dict):
        raise UserError(f"has a tool call whose arguments are not an object: {written!r:.60}")
    if not written and any(function[name] for name in function.keys() - {"name", "id", "type", "index"}):
        raise UserError(f"has a tool call with no 'arguments', but other fields: {function!r:.60}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}} | identity


def _weight(fields: dict[str, Any], role: str) -> dict[str, int]:
    """Take a message's weight out of its fields, under any of its names. Only an assistant's turn can be trained."""
    weights = {name: fields.pop(name) for name in _WEIGHT_FIELDS if name in fields}
    if role != "assistant":
        return {}
    for name, weight in weights.items():
        if as_boolean(weight) is None:
            raise UserError(f"has a {name} of {weight!r:.20}; a turn is trained or not, so it should be 0 or 1")
    return {} if all(map(as_boolean, weights.values())) else {"weight": 0}

"""Made-up messages, whose marks show where a template puts each part of a conversation."""

from typing import Any

from megaflow.models.chat.conversation import Message


def mark(name: str) -> str:
    """Return a word that no template holds, and that none would escape."""
    return f"zq{name}qz"


ANSWER = mark("answer")
ARGUMENT = mark("argument")
NEXT = mark("next")
FUNCTION = mark("function")
CALL_ID = "a1b2c3d4e"  # Mistral's templates take nine characters only

ASKING: Message = {"role": "user", "content": mark("question")}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
ASKING_AGAIN: Message = {"role": "user", "content": NEXT}
TOOL_REPLY: Message = {"role": "tool", "content": NEXT, "name": FUNCTION, "tool_call_id": CALL_ID}
TOOL: dict[str, Any] = {
    "name": FUNCTION,
    "description": "It is made up.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
}


def calling(times: int = 1, content: str = "", arguments: dict[str, Any] | None = None) -> Message:
    function = {"name": FUNCTION, "arguments": arguments or {"key": ARGUMENT}}
    call = {"type": "function", "id": CALL_ID, "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call] * times}

"""Find what a template writes between one of the assistant's turns and the opening of its next."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Message
from megaflow.models.chat.proof import first_lost, message_pieces
from megaflow.models.chat.template import TemplateRefusal


class Joint(NamedTuple):
    end: str  # the token with which the template ends the turn
    following: str


def joint_after_last_turn(
    write: Callable[[Sequence[Message]], str], stops: re.Pattern[str], messages: Sequence[Message]
) -> Joint | None:
    """Return the joint after the assistant's last turn, or None if no stop token ends that turn in a history.

    The later messages are rendered in their context. The assistant's own words are replaced by a mark, so nothing
    that a model has written can be taken for the turn's end, or can make the template refuse.
    """
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    pieces = [piece for index in range(last + 1, len(messages)) for piece in message_pieces(messages[index], index)]
    for most_calls in None, 1:  # some templates take only one call a turn
        with suppress(TemplateRefusal):
            text = write([_marked(message, most_calls) for message in messages])
            _, found, rest = text.rpartition(probes.ANSWER)
            stop = stops.search(rest)
            if found and stop and not first_lost(pieces, rest[stop.end() :]):
                return Joint(stop[0], rest[stop.end() :])
    return None


def _marked(message: Message, most_calls: int | None) -> Message:
    if message["role"] != "assistant":
        return message
    if "tool_calls" not in message:
        return probes.ANSWERING
    calls = [
        call | {"function": {"name": call["function"]["name"], "arguments": {"key": probes.ANSWER}}}
        for call in message["tool_calls"][:most_calls]
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}

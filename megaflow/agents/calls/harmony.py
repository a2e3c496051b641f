"""gpt-oss's format, in which a turn is a series of messages, each on a channel.

The model and its template spell a call's header in different ways, so each call gets one short header here.
"""

import re
from contextlib import suppress

from megaflow.agents.calls.values import json_at

HARMONY_TAG = "<|channel|>"

_ANALYSIS = f"{HARMONY_TAG}analysis"
_MESSAGE = "<|message|>"
_BETWEEN_MESSAGES = re.compile(r"<\|(?:end|call)\|>(?:<\|start\|>assistant)?|\Z")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def has_analysis(text: str) -> bool:
    return _ANALYSIS in text


def split_channels(turn: str) -> tuple[str, str]:
    """Return a turn's reasoning, and the rest. There a call is `<|channel|>NAME<|message|>ARGUMENTS`."""
    reasoning = []
    rest = []
    start = 0
    while start < len(turn):
        end = _end_of_message(turn, start)
        header, has_header, body = turn[start : end.start()].partition(_MESSAGE)
        recipient = _RECIPIENT.search(header)
        if recipient and (has_header or HARMONY_TAG in header):
            rest.append(HARMONY_TAG + recipient[1] + _MESSAGE + body)
        elif not has_header:
            rest.append("" if HARMONY_TAG in header else header)
        elif has_analysis(header):
            reasoning.append(body)
        else:
            rest.append(body.replace(HARMONY_TAG, ""))
        start = end.end()
    return "\n".join(reasoning).strip(), "\n".join(filter(None, rest))


def _end_of_message(turn: str, start: int) -> re.Match[str]:
    """Find the tag after the message that starts here. One within a call's arguments is text."""
    end = _BETWEEN_MESSAGES.search(turn, start)
    assert end
    header, has_header, _ = turn[start : end.start()].partition(_MESSAGE)
    if has_header and _RECIPIENT.search(header):
        with suppress(ValueError, RecursionError):
            _, after_arguments = json_at(turn, start + len(header) + len(_MESSAGE))
            return _BETWEEN_MESSAGES.search(turn, after_arguments) or end
    return end

"""gpt-oss's format, in which a turn is a series of messages, each on a channel.

SGLang's parser reads only one of the two spellings of a call, and not the one that the model's own template writes.
"""

import re

HARMONY_TAG = "<|channel|>"

_ANALYSIS = f"{HARMONY_TAG}analysis"
_MESSAGE = "<|message|>"
_BETWEEN_MESSAGES = re.compile(r"<\|end\|>(?:<\|start\|>assistant)?")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_CALL = re.compile(rf"to=(?:functions\.)?([\w.-]+){re.escape(_MESSAGE)}(.*)", re.DOTALL)


def has_analysis(text: str) -> bool:
    return _ANALYSIS in text


def split_channels(turn: str) -> tuple[str, str]:
    """Return a turn's reasoning, and the rest. There a call keeps a short header, by which `split_call` finds it."""
    reasoning = []
    rest = []
    for message in _BETWEEN_MESSAGES.split(turn):
        header, has_header, body = message.partition(_MESSAGE)
        recipient = _RECIPIENT.search(header)
        if not has_header:
            rest.append("" if HARMONY_TAG in header else header)
        elif recipient:
            rest.append(recipient[0] + _MESSAGE + body)
        elif has_analysis(header):
            reasoning.append(body)
        else:
            rest.append(body)
    return "\n".join(reasoning).strip(), "\n".join(filter(None, rest))


def split_call(answer: str) -> tuple[str, list[tuple[str, str]]]:
    """Return the text before a call, and the call's name and arguments. A call always ends its turn."""
    call = _CALL.search(answer)
    return (answer[: call.start()].strip(), [(call[1], call[2])]) if call else (answer, [])

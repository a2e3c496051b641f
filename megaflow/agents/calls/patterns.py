"""Patterns for the fixed text that a template writes around a call's name, keys and values."""

import re
from collections.abc import Sequence

from megaflow.models.chat import probes
from megaflow.models.chat.conversation import common_length

KEY = probes.mark("key")
SPACE = r"\s*+"

_TAG = r"<[^<>]+>|\[/?[A-Z_]{3,}\]"
_PIECE = re.compile(rf"{_TAG}|\w+|\S")
_VARYING = re.compile(rf"{KEY}|{probes.CALL_ID}|{probes.FUNCTION}")

type Pieces = Sequence[str]


def pieces_of(text: str) -> list[str]:
    """Split text into tags, words and signs. White space is left out, since a model may write more or less of it."""
    return _PIECE.findall(text)


def is_tag(piece: str) -> bool:
    return bool(re.fullmatch(_TAG, piece))


def pattern_of(pieces: Pieces) -> str:
    """Return a pattern for these pieces. A call's number or id, or a name that is repeated, may be any."""
    patterns = []
    for piece in pieces:
        if piece.isdigit():
            patterns.append(r"\d++")
        else:
            patterns.append(_VARYING.sub(lambda _: r"[\w.-]++", re.escape(piece)))
    return SPACE.join(patterns)


def shared_start(first: Pieces, second: Pieces) -> Pieces:
    return first[: common_length([pattern_of([piece]) for piece in first], [pattern_of([piece]) for piece in second])]


def shared_end(first: Pieces, second: Pieces) -> Pieces:
    return shared_start(first[::-1], second[::-1])[::-1]


def between(text: str, before: str, after: str) -> str:
    start = text.index(before) + len(before)
    return text[start : text.index(after, start)]

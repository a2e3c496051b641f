"""Read Megatron's notation for a pipeline, such as `Et*7|(t*8|)*6t*6L`."""

import re
from functools import cache

_MOST_CHARACTERS = 4096  # with the repeats written out
_REPEATS = (re.compile(r"\(([^()]+)\)\*(\d{1,4})"), re.compile(r"([^)])\*(\d{1,4})"))


@cache
def layers_by_chunk(text: str) -> tuple[int, ...] | None:
    """Return the layers of each virtual stage, in the model's order, or None if the text is no such layout.

    A layer for multi-token prediction, `m`, is passed over, since none is trained.
    """
    text = re.sub(r"[,\s]", "", text)
    for repeat in _REPEATS:
        while len(text) <= _MOST_CHARACTERS and (found := repeat.search(text)):
            text = text[: found.start()] + found[1] * int(found[2]) + text[found.end() :]
    if len(text) > _MOST_CHARACTERS or not re.fullmatch(r"E[tm|]*L", text):
        return None
    return tuple(chunk.count("t") for chunk in text.split("|"))

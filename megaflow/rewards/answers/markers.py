"""Find the final answer that a response marks. Each search takes time in proportion to the response's length."""

import re
from typing import NamedTuple

_TAG_NAME = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
_REASONING_TAG = re.compile(
    rf"<{_TAG_NAME}>|\[THINK\]|<\|begin_of_thought\|>|(?P<closing></{_TAG_NAME}>|\[/THINK\]|<\|end_of_thought\|>)",
    re.IGNORECASE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"[^$\n]*+(?=\$)")  # as in `$\boxed 7$`
_COLON = r"[ \t*]*+[:\N{FULLWIDTH COLON}]"
_ANSWER_LABEL = re.compile(rf"(?:Answer|ANSWER|[Ff]inal answer|^answer){_COLON}", re.MULTILINE)
_LABEL_IN_PROSE = re.compile(f"answer{_COLON}", re.IGNORECASE)  # as in "Let me check the answer: it holds."
_FORMULA = re.compile(r"(?<!\\)\$++([^$]++)\$++")
# What makes a box or a formula only a part of the answer, if it stands before it or after it.
_QUALIFIER_BEFORE = re.compile(
    r"(?:[-+/^\d]|\\(?:sqrt|times|cdot|pm)|\b(?:not|or|than|minus|negative))$", re.IGNORECASE
)
_QUALIFIER_AFTER = re.compile(r"[-+/^\d]|\\(?:sqrt|times|cdot|pi)|,? ?(?:or|maybe)\b", re.IGNORECASE)
_QUALIFIER_LENGTH = 16
_DELIMITER = re.compile(r"\\[()\[\]]|[$*]")
# The answer may follow the end of bold type, a line break, or the opening of displayed mathematics.
_ANSWER_LINE = re.compile(r"(?:[\s*]|\$\$|\\\[)*+(.*)")


class _Marked(NamedTuple):
    answer: str | None
    start: int
    end: int


def outside_reasoning(response: str) -> str:
    """Return a response without its reasoning blocks."""
    return split_reasoning(response)[1]


def split_reasoning(response: str) -> tuple[str, str]:
    """Return the text of a response's reasoning blocks, and the rest.

    A block that is never closed runs to the end. One that is never opened runs from the start, since the prompt may
    have opened it.
    """
    if "<" not in response and "[" not in response:
        return "", response
    lowered = response.lower()
    if "think" not in lowered and "thought" not in lowered and "reasoning" not in lowered:  # quicker than the pattern
        return "", response
    reasoning: list[str] = []
    parts: list[str] = []
    start = 0
    is_reasoning = False
    for tag in _REASONING_TAG.finditer(response):
        is_closing = tag["closing"] is not None
        if is_closing and not is_reasoning:
            reasoning += parts
            parts.clear()
        (reasoning if is_closing or is_reasoning else parts).append(response[start : tag.start()])
        is_reasoning = not is_closing
        start = tag.end()
    (reasoning if is_reasoning else parts).append(response[start:])
    return "\n".join(reasoning), "\n".join(parts)


def split_leading_reasoning(response: str) -> tuple[str, str]:
    """Return the text of the reasoning block with which a response begins, and the rest, whose tags are mere text."""
    opening = _REASONING_TAG.match(response, len(response) - len(response.lstrip()))
    if not opening or opening["closing"]:
        return "", response
    closing = next((tag for tag in _REASONING_TAG.finditer(response) if tag["closing"]), None)
    if closing is None:
        return response[opening.end() :], ""
    return response[opening.end() : closing.start()], response[closing.end() :]


def is_reasoning_tag(text: str) -> bool:
    return bool(_REASONING_TAG.fullmatch(text))


def opened_reasoning(prompt: str) -> str:
    """Return the opening tag with which a prompt ends, or no text if it leaves no reasoning open."""
    prompt = prompt.rstrip()
    tags = _REASONING_TAG.finditer(prompt)
    return next((tag[0] for tag in tags if tag.end() == len(prompt) and not tag["closing"]), "")


def last_box(text: str) -> str | None:
    """Return what the last box holds. If that box is empty or cut off, an earlier one does not take its place."""
    box = _last_box(text)
    return box.answer if box else None


def answer_line_or_box(text: str) -> str | None:
    """Return the answer on the last `Answer:` line, or the last box if there is no such line."""
    marked = _last_answer_line(text) or _last_box(text)
    return marked.answer if marked else None


def last_marked(text: str) -> str | None:
    """Return the last box or the answer on the last `Answer:` line, whichever comes later."""
    box = _last_box(text)
    line = _last_answer_line(text)
    if box and (not line or box.end > line.end or box.start < line.start < box.end):
        return box.answer
    return line.answer if line else None


def _last_box(text: str) -> _Marked | None:
    box = _last_match(_BOX, text)
    if not box:
        return None
    if not text.startswith("{", box.end()):
        bare = _BOX_WITHOUT_BRACES.match(text, box.end())
        answer = bare[0].strip() if bare else ""
        return _Marked(answer or None, box.start(), box.end() + len(answer))
    depth = 0
    for token in _BRACE_OR_ESCAPE.finditer(text, box.end()):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            answer = text[box.end() + 1 : token.start()].strip()
            return _Marked(answer or None, box.start(), token.end())
    return _Marked(None, box.start(), len(text))


def _last_answer_line(text: str) -> _Marked | None:
    """Return the last `Answer:` line, unless it is only prose about an answer that a box gives."""
    box = _last_match(_BOX, text)
    label = _last_match(_ANSWER_LABEL, text) or (None if box else _last_match(_LABEL_IN_PROSE, text))
    if not label:
        return None
    line = _ANSWER_LINE.match(text, label.end())
    assert line
    is_heading = "\n" in text[label.end() : line.start(1)] or line[1].rstrip(" *").endswith(":")
    if is_heading and box and box.start() > line.end():
        return None
    return _Marked(_stated(line[1].strip()) or None, label.start(), line.end())


def _stated(line: str) -> str | None:
    """Return the lone box or formula in a line of prose, or else the whole line. Several are a list."""
    boxes = len(_BOX.findall(line))
    formulas = list(_FORMULA.finditer(line))
    if boxes == 1:
        lone = _last_box(line)
    elif not boxes and len(formulas) == 1 and line[: formulas[0].start()].endswith("is "):
        lone = _Marked(formulas[0][1], *formulas[0].span())
    else:
        return line
    assert lone
    before = _DELIMITER.sub("", line[: lone.start]).strip()
    after = _DELIMITER.sub("", line[lone.end :]).strip()
    is_qualified = _QUALIFIER_BEFORE.search(before[-_QUALIFIER_LENGTH:]) or _QUALIFIER_AFTER.match(after)
    return line if is_qualified else lone.answer


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    last = None
    for match in pattern.finditer(text):
        last = match
    return last

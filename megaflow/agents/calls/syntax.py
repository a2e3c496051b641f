"""Find each call in a turn, good or broken, by the text that the template writes around its calls."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from megaflow.agents.calls.bodies import (
    ANY_NAME,
    SPACE,
    Body,
    Pieces,
    Samples,
    is_tag,
    pattern_of,
    pieces_of,
    shared_end,
    shared_start,
)
from megaflow.agents.calls.values import Schema, checked_arguments
from megaflow.models.chat import probes

_LLAMAS_TAG = "<|python_tag|>"  # Llama's models open some calls with it, though their template does not
_MORE_JSON = re.compile(rf"""{SPACE}[,:\]}}"]""")
_JSON_KEY = re.compile(r'"\s*:\s*\[?\s*$')
_SPACE = re.compile(SPACE)
_LONGEST_CALL_END = 100


class WrittenCall(NamedTuple):
    text: str
    name: str = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012
    fault: str | None = None  # why it cannot be read


class ParsedTurn(NamedTuple):
    text: str  # all but the calls that could be read
    calls: list[WrittenCall]


class CallSyntax:
    """A turn's calls are `list_start call_start BODY call_end separator call_start BODY call_end list_end`.

    Any of those may be empty. If a tag opens the calls, whatever follows that *marker* is a call, be it a broken one.
    Without a marker, only what names one of the tools is a call, so that an answer in JSON stays an answer.
    """

    def __init__(self, body: Body, samples: Samples) -> None:
        self._body = body
        self._head = re.compile(body.head(ANY_NAME))
        start, end = self._probe_span(samples.call, 0)
        before = _from_marker(pieces_of(samples.call[:start]), pieces_of(samples.answer))
        after: Pieces = pieces_of(samples.call[end:])
        call_start, call_end = before, after
        separator: Pieces = []
        if samples.two_calls:
            _, first_end = self._probe_span(samples.two_calls, 0)
            second_start, second_end = self._probe_span(samples.two_calls, first_end)
            joint = pieces_of(samples.two_calls[first_end:second_start])
            call_start = shared_end(before, joint)
            joint = joint[: len(joint) - len(call_start)]
            call_end = shared_start(after, joint)
            separator = joint[len(call_end) :]
            after = max(
                after, pieces_of(samples.two_calls[second_end:]), key=len
            )  # DeepSeek's closes only a list of two
        list_start = before[: len(before) - len(call_start)]

        self._opening = pattern_of(before)
        self._start = re.compile(f"{SPACE}(?:{pattern_of(list_start)})?{SPACE}{pattern_of(call_start)}{SPACE}")
        self._call_end = _after_space(call_end)
        self._list_end = _after_space(after[len(call_end) :])
        self._separator = _after_space(separator) if list_start else _after_space([])
        self._has_call_end = bool(call_end)
        markers = [marker for marker in map(_marker_of, (list_start, call_start)) if marker]
        self._marker = re.compile("|".join(markers)) if markers else None
        self._may_follow_text = probes.ANSWER in samples.beside_text

    def parse(self, text: str, schemas: Mapping[str, Schema]) -> ParsedTurn:
        marker = self._marker
        if not marker and _LLAMAS_TAG in text.partition("{")[0]:
            words, _, text = text.partition(_LLAMAS_TAG)
            parsed = self._parse(text, schemas, re.compile(rf"\A|{self._head.pattern}"), is_marked=True)
            return parsed._replace(text=(words + parsed.text).strip())
        if marker:
            return self._parse(text, schemas, marker, is_marked=True)
        known = "|".join(map(re.escape, schemas))
        start = re.compile(
            rf"{self._opening}{SPACE}{self._body.head(known)}" if self._opening else self._body.head(known)
        )
        if not schemas or not (self._may_follow_text or start.match(text.lstrip())):
            return ParsedTurn(text, [])
        return self._parse(text, schemas, start, is_marked=False)

    def _parse(self, text: str, schemas: Mapping[str, Schema], start: re.Pattern[str], is_marked: bool) -> ParsedTurn:
        calls: list[WrittenCall] = []
        parts: list[str | int] = []  # the turn's own words, and the places of its calls
        position = 0
        next_start = _next_start(text, 0, start, is_marked)
        while True:
            words = text[position:next_start]
            if calls and self._body.is_cut_short_by(words):
                calls[-1] = WrittenCall(calls[-1].text + words, fault="an argument holds the tags that end a call")
            elif self._is_call_without_marker(words):
                parts.append(len(calls))
                calls.append(WrittenCall(words, fault="its opening tag is missing"))
            elif not calls or words.strip() not in (";", ","):
                parts.append(words)
            if next_start is None:
                break
            call, position = self._call_at(text, next_start, schemas, start, is_marked)
            parts.append(len(calls))
            calls.append(call)
            separator = self._separator.match(text, position)
            if separator:
                position = separator.end()
            list_end = self._list_end.match(text, position)
            if list_end:
                position = list_end.end()
            if separator and not list_end and text[position:].strip():
                next_start = position
            else:
                next_start = _next_start(text, position, start, is_marked)
                next_start = None if next_start == 0 else next_start  # nothing but a marker was there
        if not any(call.fault is None for call in calls):
            return ParsedTurn(text, calls)
        kept = [part if isinstance(part, str) else calls[part].text * bool(calls[part].fault) for part in parts]
        return ParsedTurn("\n".join(part.strip() for part in kept if part.strip()), calls)

    def _call_at(
        self, text: str, start: int, schemas: Mapping[str, Schema], starts: re.Pattern[str], is_marked: bool
    ) -> tuple[WrittenCall, int]:
        """Return the call that starts here, and its end."""
        opening = self._start.match(text, start)
        try:
            if not opening:
                raise ValueError("it does not open as a call does")
            name, arguments, end = self._body.read(text, opening.end(), schemas)
            end = self._after_call_end(text, end, starts)
            name.encode()
            return WrittenCall(text[start:end], name, checked_arguments(arguments)), end
        except ValueError as error:
            fault = str(error)
        except RecursionError:
            fault = "its arguments are nested too deeply"
        body = max(opening.end() if opening else 0, start + 1)  # or the call itself would be found as the next
        end = self._end_of_broken_call(text, body, starts, is_marked)
        return WrittenCall(text[start:end], fault=fault), end

    def _after_call_end(self, text: str, end: int, starts: re.Pattern[str]) -> int:
        """Return the end of a call whose body ends here. Anything else before that could be more of its arguments."""
        if closing := self._call_end.match(text, end):
            return closing.end()
        following = _SPACE.match(text, end)
        assert following
        if following.end() == len(text) or starts.match(text, following.end()):
            return end
        if self._separator.match(text, end) or self._list_end.match(text, end):
            return end
        is_before_call = text[following.end()] == "," and self._head.match(text[following.end() + 1 :].lstrip())
        if self._has_call_end or (_MORE_JSON.match(text, end) and not is_before_call):
            raise ValueError("it goes on after its arguments")
        return end

    def _end_of_broken_call(self, text: str, body: int, starts: re.Pattern[str], is_marked: bool) -> int:
        """Return where the next call starts, so that a broken call takes no good one with it."""
        end = len(text)
        search_from = body
        while (found := _next_start(text, search_from, starts, is_marked)) is not None and found < len(text):
            opening = self._start.match(text, found)
            has_head = opening and self._head.match(text, opening.end())
            closings = self._call_end.finditer(text, max(body, found - _LONGEST_CALL_END), found)
            is_after_call = any(not text[closing.end() : found].strip() for closing in closings)
            if has_head or is_after_call or text[found - 1] == "\n":  # or else the marker is a part of a value
                end = found
                break
            search_from = found + 1
        for separator in self._separator.finditer(text, body, end):
            opening = self._start.match(text, separator.end())
            if opening and self._head.match(text, opening.end()):
                return separator.start()
        return max((closing.end() for closing in self._call_end.finditer(text, body, end)), default=end)

    def _is_call_without_marker(self, words: str) -> bool:
        closing = self._marker and self._call_end.search(words)
        return bool(closing and is_tag(pieces_of(closing[0])[-1]) and self._head.search(words[: closing.start()]))

    def _probe_span(self, text: str, position: int) -> tuple[int, int]:
        """Return the start and the end of the body of the next made-up call."""
        head = re.compile(self._body.head(probes.FUNCTION))
        while found := head.search(text, position):
            with suppress(ValueError):
                return found.start(), self._body.read(text, found.start(), {}).end
            position = found.start() + 1
        raise ValueError("the template writes a call in another way")


def _next_start(text: str, position: int, start: re.Pattern[str], is_marked: bool) -> int | None:
    while found := start.search(text, position):
        before = text[max(found.start() - 40, 0) : found.start()]
        if is_marked or not _JSON_KEY.search(before):  # or else it is a value within an answer in JSON
            return found.start()
        position = found.start() + 1
    return None


def _from_marker(opening: Pieces, answer: Pieces) -> Pieces:
    """Return the opening of a turn's calls without what opens any turn, such as an empty block of reasoning."""
    opening = opening[len(shared_start(opening, answer)) :]
    for place in reversed(range(len(opening))):
        if is_tag(opening[place]) and "think" in opening[place].lower():
            return opening[place + 1 :]
    return opening


def _marker_of(opening: Pieces) -> str | None:
    for place, piece in enumerate(opening):
        if is_tag(piece):
            return pattern_of(opening[: place + 1])
    return pattern_of(opening) if "<" in opening else None


def _after_space(pieces: Pieces) -> re.Pattern[str]:
    """Return a pattern for these pieces, which finds nothing if there are none."""
    return re.compile(rf"\s{{0,64}}+{pattern_of(pieces)}" if pieces else "(?!)")

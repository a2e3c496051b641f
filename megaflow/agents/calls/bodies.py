"""The four ways in which templates write one call's name and arguments.

Each is made from the template's `Samples`, and raises ValueError if the template writes calls in another way.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from megaflow.agents.calls.values import (
    Schema,
    json_at,
    literal,
    python_expression,
    typed_json,
    typed_text,
    unique_fields,
    whole_json,
)
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import common_length

KEY = probes.mark("key")
SPACE = r"\s*+"

_TAG = r"<[^<>]+>|\[/?[A-Z_]{3,}\]"
_PIECE = re.compile(rf"{_TAG}|\w+|\S")
_VARYING = re.compile(rf"{KEY}|{probes.CALL_ID}|{probes.FUNCTION}")

type Pieces = Sequence[str]
ANY_NAME = r"[^\s<>\"'(){}\[\]]{1,200}?"
FIRST_KEY, SECOND_KEY = probes.mark("first"), probes.mark("second")
FIRST_VALUE, SECOND_VALUE = probes.mark("one"), probes.mark("two")
NUMBER = 739184620

_DEEPEST_MARKUP = 16  # or a turn that repeats an unfinished call would take time with the square of its length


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


class Samples(NamedTuple):
    """Turns as the template writes them. A turn that it refuses is empty."""

    answer: str  # with no call
    call: str  # with two arguments, both strings
    two_calls: str
    with_number: str  # as the first argument
    with_null: str
    beside_text: str


class BodyRead(NamedTuple):
    name: str
    arguments: Any
    end: int


class Body(Protocol):
    def head(self, name: str) -> str:
        """Return a pattern for the start of a call, given one for its name."""

    def read(self, text: str, start: int, schemas: Mapping[str, Schema]) -> BodyRead:
        """Read the call that starts here, or raise a ValueError that tells the model what is wrong with it."""

    def is_cut_short_by(self, following: str) -> bool:
        """Say whether the text after a call shows that the call's seeming end was a part of one of its values."""
        return False


class JsonObject(Body):
    """`{"name": "tide", "arguments": {"port": "Oslo"}}`"""

    def __init__(self, samples: Samples) -> None:
        text = samples.call
        for brace in re.finditer(r"\{", text[: text.index(probes.FUNCTION)]):
            fields, _ = json_at(text, brace.start())
            names = [key for key, value in fields.items() if value == probes.FUNCTION]
            arguments = [key for key, value in fields.items() if FIRST_KEY in str(value)]
            if names and arguments:
                self._name_key = names[0]
                self._arguments_keys = {arguments[0], "arguments", "parameters"}
                self._other_keys = {*fields, "id", "type"} - self._arguments_keys
                return
        raise ValueError("the call is not one JSON object")

    def head(self, name: str) -> str:
        named = rf"""["']{re.escape(self._name_key)}["']{SPACE}:{SPACE}["'](?:{name})["']"""
        arguments = rf"""["']?(?:{"|".join(map(re.escape, self._arguments_keys))})\b"""
        name_first = rf"[^{{}}]{{0,200}}?{named}[^{{}}]{{0,200}}?{arguments}"
        name_last = rf"{SPACE}{arguments}(?:(?!\{{{SPACE}{arguments})(?s:.))*?{named}"
        return rf"\{{(?:{name_first}|{name_last})"

    def read(self, text: str, start: int, schemas: Mapping[str, Schema]) -> BodyRead:
        fields, end = json_at(text, start)
        name = fields.get(self._name_key) if isinstance(fields, dict) else None
        if type(name) is not str or not name:
            raise ValueError(f"it should be a JSON object with the tool's name under {self._name_key!r}")
        others = [key for key in fields if key not in self._other_keys]
        if len(others) > 1 or not self._arguments_keys.issuperset(others):
            raise ValueError("it has fields besides the tool's name and one object of arguments")
        arguments = fields[others[0]] if others else None
        return BodyRead(name, _json_arguments(arguments, schemas.get(name, Schema())), end)


class JsonArguments(Body):
    """`tide[ARGS]{"port": "Oslo"}`"""

    def __init__(self, samples: Samples) -> None:
        before_key = between(samples.call, probes.FUNCTION, FIRST_KEY)
        self._after_name = SPACE + pattern_of(pieces_of(before_key[: before_key.rindex("{")])) + SPACE
        self._start = re.compile(rf"({ANY_NAME}){self._after_name}(?=\{{)")

    def head(self, name: str) -> str:
        return rf"(?:{name}){self._after_name}\{{"

    def read(self, text: str, start: int, schemas: Mapping[str, Schema]) -> BodyRead:
        head = self._start.match(text, start)
        if not head:
            raise ValueError("it should have the tool's name, and then a JSON object of arguments")
        arguments, end = json_at(text, head.end())
        return BodyRead(head[1], _json_arguments(arguments, schemas.get(head[1], Schema())), end)


def _json_arguments(arguments: Any, schema: Schema) -> Any:
    if isinstance(arguments, str) and arguments.strip():  # a model may copy OpenAI's form, in which they are text
        arguments = whole_json(arguments)
    return {} if arguments in (None, "") else typed_json(arguments, schema)


class PythonCall(Body):
    """`tide(port="Oslo")`"""

    _START = re.compile(rf"({ANY_NAME}){SPACE}(?=\()")
    _STRING_OR_BRACKET = re.compile(r"""("{3}|'{3}|["'])(?:\\.|(?!\1).)*+\1|[()]""", re.DOTALL)

    def __init__(self, samples: Samples) -> None:
        pass

    def head(self, name: str) -> str:
        return rf"(?:{name})\({SPACE}(?:\w+{SPACE}=|\))"

    def read(self, text: str, start: int, schemas: Mapping[str, Schema]) -> BodyRead:
        head = self._START.match(text, start)
        if not head:
            raise ValueError("it should have the tool's name, and then the arguments in brackets")
        end = self._closing_bracket(text, head.end())
        source = "f" + text[head.end() : end]
        call = python_expression(source)
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError("each argument should have its name")
        schema = schemas.get(head[1], Schema())
        written = [(str(each.arg), ast.get_source_segment(source, each.value) or "") for each in call.keywords]
        return BodyRead(
            head[1], unique_fields([(key, literal(value, schema.field(key))) for key, value in written]), end
        )

    def _closing_bracket(self, text: str, start: int) -> int:
        depth = 0
        for found in self._STRING_OR_BRACKET.finditer(text, start):
            depth += {"(": 1, ")": -1}.get(found[0], 0)
            if depth == 0:
                return found.end()
            if depth > _DEEPEST_MARKUP:
                break
        raise ValueError("its bracket is not closed")


class TaggedArguments(Body):
    """`tide<arg_key>port</arg_key><arg_value>Oslo</arg_value>`, where a string has no quotes and no escapes."""

    _ANY_KEY = r"[^\n<>\"=/][^\n<>\"=]{0,200}?"

    def __init__(self, samples: Samples) -> None:
        def fixed(text: str) -> list[str]:
            return pieces_of(text.replace(FIRST_KEY, KEY).replace(SECOND_KEY, KEY))

        text = samples.call
        after_name = fixed(between(text, probes.FUNCTION, FIRST_KEY))
        after_first = between(text, FIRST_VALUE, SECOND_KEY)
        after_last = fixed(text.partition(SECOND_VALUE)[2])
        before_key = shared_end(after_name, fixed(after_first))
        joint = fixed(after_first)[: len(fixed(after_first)) - len(before_key)]
        value_end = shared_start(joint, after_last)
        call_end = after_last[len(value_end) :][:1]
        before_value = between(text, FIRST_KEY, FIRST_VALUE)
        if not (value_end and call_end and before_value.strip()):
            raise ValueError("nothing marks the ends of an argument")

        # The white space that the template puts around a value is no part of it. Any other is.
        self._padding_before = before_value[len(before_value.rstrip()) :]
        self._padding_after = after_first[: len(after_first) - len(after_first.lstrip())]
        self._is_pythons_spelling = "None" in samples.with_null
        self._word_for_string: str | None = None
        key_end = self._learn_key_end(fixed(before_value), samples.with_number)
        key = rf"{pattern_of(before_key)}{SPACE}(?P<key>{self._ANY_KEY}){SPACE}{key_end}"
        self._key = re.compile(rf"{SPACE}(?:{pattern_of(joint[len(value_end) :])})?{SPACE}{key}")
        self._call_end = re.compile(SPACE + pattern_of(call_end))
        self._next = rf"{SPACE}(?:{pattern_of(before_key) or self._ANY_KEY + key_end}|{pattern_of(call_end)})"
        self._after_name = SPACE + pattern_of(after_name[: len(after_name) - len(before_key)])
        self._start = re.compile(rf"({ANY_NAME}){self._after_name}(?={self._next})")
        self._markup = re.compile(rf"(?P<end>{pattern_of(value_end)})|{key if before_key else '(?!)'}")
        self._value_end = re.compile(pattern_of(value_end) + self._call_end.pattern)
        opening = text[: text.index(probes.FUNCTION)]
        call_start = pattern_of(pieces_of(opening[max(opening.rfind("<"), 0) :])) if "<" in opening else "(?!)"
        self._boundary = re.compile(rf"(?P<end>{pattern_of(call_end)})|{call_start}")

    def _learn_key_end(self, of_string: list[str], with_number: str) -> str:
        """Return a pattern for what stands between a key and its value. Some templates name the value's type there."""
        of_number = pieces_of(between(with_number, FIRST_KEY, str(NUMBER))) if with_number else of_string
        if len(of_number) != len(of_string):
            raise ValueError("a string is marked otherwise than a number")
        patterns = []
        for piece, other in zip(of_string, of_number, strict=True):
            if piece == other or KEY in piece:
                patterns.append(pattern_of([piece]))
            else:
                self._word_for_string = piece
                patterns.append(r"\w++")
        return SPACE.join(patterns)

    def head(self, name: str) -> str:
        return rf"(?:{name}){self._after_name}{self._next}"

    def read(self, text: str, start: int, schemas: Mapping[str, Schema]) -> BodyRead:
        head = self._start.match(text, start)
        if not head:
            raise ValueError("it should have the tool's name, and then each argument between its tags")
        schema = schemas.get(head[1], Schema())
        arguments = []
        end = head.end()
        while not self._call_end.match(text, end):
            key = self._key.match(text, end)
            if not key:
                raise ValueError("each argument should stand between its tags")
            value, end = self._value_at(text, key.end())
            arguments.append(
                (key["key"], self._typed(value, schema.field(key["key"]), text[key.end("key") : key.end()]))
            )
        return BodyRead(head[1], unique_fields(arguments), end)

    def is_cut_short_by(self, following: str) -> bool:
        first = self._markup.search(following)
        return bool(first and first["end"] and self._value_end.search(following))

    def _typed(self, value: str, schema: Schema, key_end: str) -> Any:
        if self._word_for_string is None:
            return typed_text(value, schema, self._is_pythons_spelling)
        if self._word_for_string in pieces_of(key_end):
            return value
        return literal(value, schema)

    def _value_at(self, text: str, start: int) -> tuple[str, int]:
        """Return a value and the end of its closing tag. Tags within it are text if they cannot be its end."""
        depth = 0
        for tag in self._markup.finditer(text, start):
            if not tag["end"]:
                depth += 1
            elif depth:
                depth -= 1
            elif self._key.match(text, tag.end()) or self._call_end.match(text, tag.end()):
                value = text[start : tag.start()]
                if self._spans_calls(value):
                    break
                return value.removeprefix(self._padding_before).removesuffix(self._padding_after), tag.end()
            if depth > _DEEPEST_MARKUP:
                break
        raise ValueError("an argument is not closed, or holds the tags of a call")

    def _spans_calls(self, value: str) -> bool:
        """Say whether a value runs from one call into the next, as that of an argument that is not closed would."""
        are_ends = [bool(found["end"]) for found in self._boundary.finditer(value)]
        return are_ends[:1] == [True] and not all(are_ends)

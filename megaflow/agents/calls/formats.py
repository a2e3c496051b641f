"""Learn from a chat template how it writes calls, and prove on hard values that they are read back exactly.

SGLang's parsers guess types, trim strings and drop broken calls, so they serve only to give a format its name.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from megaflow.agents.calls import bodies
from megaflow.agents.calls.syntax import CallSyntax, ParsedTurn, WrittenCall
from megaflow.agents.calls.values import Schema, json_at
from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Conversation, Message
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import TEMPLATE_KEY
from megaflow.rewards.answers.markers import opened_reasoning, split_leading_reasoning

type Tools = Sequence[Mapping[str, Any]]

_KEY = "rollout.multi_turn.format"
_HARMONY = "gpt-oss"
_UNNAMED = "custom"
_VERLS_NAMES = {"kimi": "kimi_k2", "minimax": "minimax-m2", "deepseek_v4": "deepseekv4"}
_TRIED_FIRST = ("hermes", "qwen3_coder", "glm", "llama3", "mistral")  # others may happen to read the same call
_BODIES = (bodies.JsonObject, bodies.JsonArguments, bodies.PythonCall, bodies.TaggedArguments)
_PLAIN = {bodies.FIRST_KEY: bodies.FIRST_VALUE, bodies.SECOND_KEY: bodies.SECOND_VALUE}
_HARD_VALUES: list[tuple[Any, Any]] = [
    *(("string", text) for text in ("3.10", "true", "null", "", '"a"', " a\n\n b ", "a\\nb\\", '{"a":1}', "<b>&é")),
    ("integer", -7),
    ("number", 0.25),
    ("boolean", False),
    (["integer", "null"], None),
    ("array", ["1", 2]),
    ("object", {"a": {"b": [None, "c"]}}),
]

HARMONY_TAG = "<|channel|>"
ANALYSIS_TAG = f"{HARMONY_TAG}analysis"
_MESSAGE = "<|message|>"
_BETWEEN_MESSAGES = re.compile(r"<\|(?:end|call)\|>(?:<\|start\|>assistant)?|\Z")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class CallFormat:
    """How a template writes calls. It is learned by having the template write made-up calls, and parsing those."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.plain = self._written(_calling(_PLAIN))
        self._syntax = self._exact_syntax()

    @cached_property
    def name(self) -> str:
        """Return SGLang's name for the format. That takes an import of some seconds."""
        if HARMONY_TAG in self._renderer.template_source:
            return _HARMONY
        return next(filter(self.is_read_by, [*_TRIED_FIRST, *_parser_class().ToolCallParserEnum]), _UNNAMED)

    def parse(self, answer: str, tools: Tools) -> ParsedTurn:
        """Find the calls in a turn, whose reasoning `split_turn` has taken off."""
        return self._syntax.parse(answer, Schema.by_tool(tools))

    def _exact_syntax(self) -> CallSyntax:
        """Return the syntax that changes no value, and refuses the fewest. A template may write some ambiguously."""
        hard = [(kind, value, self._attempt(_calling(_with_first(value)))) for kind, value in _HARD_VALUES]
        refusals: dict[CallSyntax, int] = {}
        cause = f"no parser reads a call as the chat template writes it, {self.plain!r:.200}"
        for syntax in filter(self._reads_plain_turns, self._syntaxes()):
            outcomes = [(value, syntax.parse(text, _schemas(kind)).calls) for kind, value, text in hard if text]
            changes = [change for value, calls in outcomes if (change := self._change(value, calls))]
            if changes:
                cause = f"no parser reads the chat template's calls exactly: {changes[0]}"
            else:
                refusals[syntax] = sum(bool(calls[0].fault) for _, calls in outcomes)
        if not refusals:
            raise UserError(f"{cause}; name another template with {TEMPLATE_KEY}")
        return min(refusals, key=refusals.__getitem__)

    def is_read_by(self, name: str) -> bool:
        """Say whether the parser of SGLang's with this name reads a plain call."""
        from sglang.srt.entrypoints.openai.protocol import Tool

        try:
            _, items = _parser_class()([Tool(**tool) for tool in _tools("string")], name).parse_non_stream(self.plain)
            return _is_call([WrittenCall("", item.name, json.loads(item.parameters)) for item in items], _PLAIN)
        except Exception:  # a parser fails on another's format in any way
            return False

    def _syntaxes(self) -> Iterator[CallSyntax]:
        samples = bodies.Samples(
            answer=self._attempt(probes.ANSWERING),
            call=self.plain,
            two_calls=self._two_calls,
            with_number=self._attempt(_calling(_with_first(bodies.NUMBER))),
            with_null=self._attempt(_calling(_with_first(None))),
            beside_text=self._attempt({**_calling(_PLAIN), "content": probes.ANSWER}),
        )
        for body in _BODIES:
            with suppress(ValueError):
                yield CallSyntax(body(samples), samples)

    @cached_property
    def _two_calls(self) -> str:
        text = self._attempt(_calling(_PLAIN, times=2))
        return text if text.count(bodies.FIRST_VALUE) == 2 else ""

    def _reads_plain_turns(self, syntax: CallSyntax) -> bool:
        texts = self._attempt(probes.ANSWERING), self.plain, self._two_calls
        none, one, two = (syntax.parse(text, _schemas("string")).calls for text in texts)
        if self._two_calls and not (_is_call(two[:1], _PLAIN) and _is_call(two[1:], _PLAIN)):
            return False
        return _is_call(one, _PLAIN) and not none

    def _change(self, value: Any, calls: list[WrittenCall]) -> str | None:
        """Say what became of a value, unless it came back as it was or its call was refused."""
        if _is_call(calls, _with_first(value)) or (calls and all(call.fault for call in calls)):
            return None
        if not calls:
            return f"a call with the argument {value!r} is lost"
        got = calls[0].arguments.get(bodies.FIRST_KEY)
        is_other_string = isinstance(value, str) and isinstance(got, str) and got != value
        as_read, as_given = (self._attempt(_calling(_with_first(each))) for each in (got, value))
        if is_other_string and as_read == as_given:  # the template itself trims strings, and never wrote the rest
            return None
        return f"the argument {value!r} comes back as {got!r}"

    def _attempt(self, message: Message) -> str:
        try:
            return self._written(message)
        except UserError:
            return ""

    def _written(self, message: Message) -> str:
        (dialogue,) = self._renderer.turns(Conversation([probes.ASKING, message], _tools("string"), {}, set()))
        turn = dialogue.exchanges[0]
        written = turn.trained.removesuffix(turn.end)
        return split_turn(self._renderer, turn.given, written)[1] or written


def find_call_format(renderer: Renderer, chosen: str | None) -> CallFormat:
    """Return the format of a template's calls. Refuse one that cannot be read exactly, or is not the `chosen` one."""
    if not renderer.dialect.shows_tools:
        raise UserError(f"the chat template does not show tools to the model; name one that does with {TEMPLATE_KEY}")
    call_format = CallFormat(renderer)
    name = _VERLS_NAMES.get(chosen or "", chosen)
    if name and name != call_format.name and not call_format.is_read_by(name):
        # A template that differs from its family's parser by a space may still go by that parser's name.
        is_known = name in _parser_class().ToolCallParserEnum
        if not (is_known and call_format.name == _UNNAMED):
            raise UserError(
                f"{_KEY}={chosen} cannot read a call as the chat template writes it, {call_format.plain!r:.200}; "
                f"set it to {call_format.name}, or leave it unset"
            )
    return call_format


def split_turn(renderer: Renderer, prompts_end: str, written: str) -> tuple[str, str]:
    """Return a turn's reasoning, and the rest. A call that is only drafted in the reasoning so never runs."""
    if HARMONY_TAG in renderer.template_source:
        return split_channels(written)
    reasoning, answer = split_leading_reasoning(opened_reasoning(prompts_end) + written)
    return reasoning.strip(), answer if answer == written else answer.lstrip()


def _with_first(value: Any) -> dict[str, Any]:
    return _PLAIN | {bodies.FIRST_KEY: value}


def _calling(arguments: dict[str, Any], times: int = 1) -> Message:
    return probes.calling(times, arguments=arguments)


def _tools(first_type: Any) -> Tools:
    types = {bodies.FIRST_KEY: first_type, bodies.SECOND_KEY: "string"}
    properties = {key: {"type": kind, "description": "A key."} for key, kind in types.items()}
    return [
        {"type": "function", "function": probes.TOOL | {"parameters": {"type": "object", "properties": properties}}}
    ]


def _schemas(first_type: Any) -> dict[str, Schema]:
    return Schema.by_tool(_tools(first_type))


def _is_call(calls: list[WrittenCall], arguments: dict[str, Any]) -> bool:
    """Say whether this is one made-up call with these arguments. They are compared as JSON, in which 0 is not false."""
    found = [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in calls]
    return found == [(probes.FUNCTION, json.dumps(arguments, sort_keys=True))]


def _parser_class() -> Any:
    logging.getLogger("sglang.srt.function_call").setLevel(logging.CRITICAL)  # most of them are expected to fail
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    return FunctionCallParser


def split_channels(turn: str) -> tuple[str, str]:
    """Return the reasoning and the rest of a turn in gpt-oss's format, which is a series of messages on channels.

    The model and its template spell a call's header in different ways, so in the rest each call is written as
    `<|channel|>NAME<|message|>ARGUMENTS`.
    """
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
        elif ANALYSIS_TAG in header:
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

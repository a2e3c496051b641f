"""Find the calls in a turn with one of SGLang's parsers, and find the parser that reads what a template writes."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megaflow.agents.harmony import HARMONY_TAG, split_call, split_channels
from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Conversation, function_of
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import TEMPLATE_KEY

_KEY = "rollout.multi_turn.format"
_HARMONY = "gpt-oss"
_VERLS_NAMES = {"kimi": "kimi_k2", "minimax": "minimax-m2", "deepseek_v4": "deepseekv4"}
_TRIED_FIRST = ("hermes", "qwen3_coder", "glm", "llama3", "mistral")  # others may happen to read the same call


class ParsedTurn(NamedTuple):
    text: str
    calls: list[tuple[str, dict[str, Any]]]  # each one's name and arguments
    is_unreadable: bool  # it tries to make a call, and fails


class CallFormat(NamedTuple):
    name: str

    def parse(self, answer: str, tools: Sequence[Mapping[str, Any]]) -> ParsedTurn:
        try:
            text, written, has_call = self._find(answer, tools)
            calls = [(name, _arguments(arguments)) for name, arguments in written]
        except Exception:  # the text is a model's, and parsers fail on it in any way
            return ParsedTurn(answer, [], True)
        if calls and all(name for name, _ in calls):
            return ParsedTurn(text, calls, False)
        return ParsedTurn(answer, [], has_call)

    def _find(self, answer: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[tuple[str, str]], bool]:
        if self.name == _HARMONY:
            text, calls = split_call(answer)
            return text, calls, bool(calls)
        from sglang.srt.entrypoints.openai.protocol import Tool

        parser = _parser_class()([Tool(type="function", function=dict(function_of(tool))) for tool in tools], self.name)
        text, items = parser.parse_non_stream(answer)
        return text, [(item.name, item.parameters) for item in items], parser.has_tool_call(answer)


def find_call_format(renderer: Renderer, chosen: str | None) -> CallFormat:
    """Return the format that reads back a made-up call as the template writes it, or refuse the pair."""
    if not renderer.dialect.shows_tools:
        raise UserError(f"the chat template does not show tools to the model; name one that does with {TEMPLATE_KEY}")
    tools = [{"type": "function", "function": probes.TOOL}]
    (dialogue,) = renderer.turns(Conversation([probes.ASKING, probes.calling()], tools, {}, set()))
    turn = dialogue.exchanges[0]
    written = turn.trained.removesuffix(turn.end)
    is_harmony = HARMONY_TAG in written
    answer = split_channels(written)[1] if is_harmony else written
    known = [_HARMONY] if is_harmony else [*_TRIED_FIRST, *_parser_class().ToolCallParserEnum]
    wanted = [(probes.FUNCTION, {"key": probes.ARGUMENT})]
    name = _VERLS_NAMES.get(chosen or "", chosen or "")
    if name in known and CallFormat(name).parse(answer, tools).calls == wanted:
        return CallFormat(name)
    fitting = next((each for each in map(CallFormat, known) if each.parse(answer, tools).calls == wanted), None)
    if fitting is None:
        raise UserError(f"no parser of SGLang's reads a call as the chat template writes it: {written!r:.200}")
    if chosen:
        raise UserError(
            f"{_KEY}={chosen} cannot read a call as the chat template writes it, {written!r:.200}; "
            f"set it to {fitting.name}, or leave it unset"
        )
    return fitting


def _arguments(text: str) -> dict[str, Any]:
    arguments = json.loads(text or "{}")
    if isinstance(arguments, str):  # a model may copy OpenAI's form, in which they are text
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    json.dumps(arguments, ensure_ascii=False).encode()  # half of a character could not go into a later prompt
    return arguments


def _parser_class() -> Any:
    os.environ["SGLANG_FORWARD_UNKNOWN_TOOLS"] = "1"  # or such a call would vanish, and the model never hear of it
    logging.getLogger("sglang.srt.function_call").setLevel(logging.CRITICAL)  # bad calls are counted instead
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    return FunctionCallParser

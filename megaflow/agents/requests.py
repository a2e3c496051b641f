"""Check a request to the model, and turn it into what SGLang's own server would give the chat template.

Each field of a request is used, or cannot matter. Any other is refused, so none is dropped unseen.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from megaflow.agents.calls.formats import HARMONY_TAG
from megaflow.data.read.messages import TextBlocks, read_messages, read_tools
from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import REASONING_TAG, Conversation, Message, common_length
from megaflow.models.chat.renderer import Renderer
from megaflow.rewards.answers.markers import opened_reasoning

_MOST_STOP_STRINGS = 32
_LONGEST_STOP_STRING = 1000
_EFFORT = "reasoning_effort"
_SWITCHES = ("enable_thinking", "thinking")
_BUDGET = "thinking_budget"

# The run's own settings keep samples on policy, and stock clients send these unasked.
SAMPLING_SETTINGS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"}
)
_NO_VARIABLES = frozenset({"chat_template", "add_generation_prompt", "continue_final_message", "tools", "messages"})


class Thinking(NamedTuple):
    """What a request asks of the model's reasoning."""

    is_on: bool | None = None
    effort: str | float | None = None
    budget: int | None = None  # a target for a template that takes one, and no limit


class ChatRequest(NamedTuple):
    """A call of the model, checked, and in the renderer's form."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    stop: list[str]
    max_tokens: int | None
    takes_one_call: bool = False
    template_variables: Mapping[str, Any] = {}
    thinking: Thinking = Thinking()

    @classmethod
    def of(
        cls, messages: Any, tools: Any = None, stop: Any = None, max_tokens: Any = None, known: Sequence[Message] = ()
    ) -> "ChatRequest":
        """Check a call's arguments. `known` are its first messages, if an earlier request has read those."""
        stops, max_tokens = checked_limits(stop, max_tokens)
        read = read_messages("messages", messages, keeps_blocks=True, known=known)
        return cls(read, read_tools(tools), stops, max_tokens)

    @property
    def has_blocks(self) -> bool:
        return any(isinstance(message["content"], TextBlocks) for message in self.messages)

    def for_template(self, renderer: Renderer) -> "ChatRequest":
        """Return the request with plain texts and all of its variables, or refuse what the template cannot do."""
        messages = [_with_blocks_joined(message, renderer) for message in self.messages]
        variables = _variables(self.template_variables, self.thinking, renderer)
        return self._replace(messages=messages, template_variables=variables, thinking=Thinking())


def unchanged_messages(earlier: list[Any], later: list[Any]) -> int:
    """Return how many messages both lists begin with."""
    try:
        return common_length(earlier, later)
    except (ValueError, RuntimeError):  # an array or a tensor inside one has no truth value
        return 0


def checked_limits(stop: Any, max_tokens: Any) -> tuple[list[str], int | None]:
    """Return a request's stop strings and its limit on tokens."""
    stops = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise UserError(f"stop should be a text or a list of texts, none of them empty, not {stop!r:.60}")
    if len(stops) > _MOST_STOP_STRINGS or any(len(text) > _LONGEST_STOP_STRING for text in stops):
        raise UserError(f"stop takes up to {_MOST_STOP_STRINGS} texts of up to {_LONGEST_STOP_STRING} characters")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise UserError(f"max_tokens should be a whole number, at least 1, not {max_tokens!r:.40}")
    return list(stops), max_tokens


@cache
def template_gets_blocks(source: str) -> bool:
    """Say whether SGLang's server hands this template a message's blocks. The first call imports it, for seconds."""
    from sglang.srt.parser.jinja_template_utils import detect_jinja_template_content_format

    return bool(detect_jinja_template_content_format(source) == "openai")


def _with_blocks_joined(message: Message, renderer: Renderer) -> Message:
    content = message["content"]
    if not isinstance(content, TextBlocks):
        return message
    text = None
    if message["role"] != "tool" and template_gets_blocks(renderer.template_source):
        text = renderer.dialect.joined(message["role"], content.blocks)
    return {**message, "content": " ".join(content.blocks) if text is None else text}


def _variables(given: Mapping[str, Any], thinking: Thinking, renderer: Renderer) -> dict[str, Any]:
    source = renderer.template_source
    for name in given:
        if name not in _SWITCHES and not re.search(rf"\b{re.escape(name)}\b", source):
            raise UserError(f"chat_template_kwargs.{name:.40} is not read by the model's chat template")
    is_on = thinking.is_on
    if is_on is None and thinking.effort is not None:
        is_on = thinking.effort != "none"
    is_on = next((bool(given[name]) for name in _SWITCHES if name in given), is_on)
    if is_on is None:
        return dict(given)

    reads = renderer.dialect.reads
    variables: dict[str, Any] = {name: is_on for name in _SWITCHES if reads(name, True, False)}
    if not variables and not is_on and _always_reasons(renderer):
        raise UserError("thinking cannot be turned off: the model's chat template has no switch for it")
    if thinking.effort is not None and reads(_EFFORT, "none", "low", "high"):
        variables[_EFFORT] = thinking.effort
    if not variables and is_on and thinking.effort is not None:
        raise UserError(f"{_EFFORT} is not supported: the model's chat template reads neither it nor enable_thinking")
    if not variables and is_on and not (REASONING_TAG.search(source) or HARMONY_TAG in source):
        raise UserError("thinking cannot be turned on: the model's chat template has no reasoning")
    if thinking.budget is not None and _BUDGET in source:
        variables[_BUDGET] = thinking.budget
    return variables | dict(given)


def _always_reasons(renderer: Renderer) -> bool:
    asking: Sequence[Message] = [probes.ASKING]
    prompt = renderer.prompt(Conversation(asking, [], {}, set())).prompt
    return HARMONY_TAG in renderer.template_source or bool(opened_reasoning(prompt))


def checked_fields(
    value: Any, place: str, known: Collection[str], neutral: Mapping[str, tuple[Any, ...]] | None = None
) -> dict[str, Any]:
    """Return an object's fields that are not null. Each is `known`, or has one of its `neutral` values.

    `place` names the object, and is empty for the body itself.
    """
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UserError(f"{place} should be an object, not {value!r:.60}")
    fields = {name: item for name, item in value.items() if item is not None}
    neutral = neutral or {}
    for name, item in fields.items():
        path = f"{place}.{name:.60}".removeprefix(".")
        if name in neutral and item not in neutral[name]:
            allowed = " or ".join(map(repr, neutral[name]))
            raise UserError(f"{path}={item!r:.60} is not supported; leave it out, or set it to {allowed}")
        if name not in neutral and name not in known:
            raise UserError(f"the field {path} is not supported; leave it out")
    return fields


def listed(value: Any, place: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise UserError(f"{place} should be a list, not {value!r:.60}")
    return value or []


def flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    value = fields.get(name, default)
    if not isinstance(value, bool):
        raise UserError(f"{name} should be true or false, not {value!r:.40}")
    return value


def template_variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict) or not _NO_VARIABLES.isdisjoint(variables):
        raise UserError(f"chat_template_kwargs should hold a template's variables, not {variables!r:.60}")
    return variables


def checked_effort(effort: Any) -> str | float | None:
    is_word = isinstance(effort, str) and effort.isidentifier() and len(effort) < 20
    if effort is None or is_word or type(effort) in (int, float):
        return effort
    raise UserError(f"the reasoning effort should be a word such as low or high, not {effort!r:.40}")


def thinking_switch(value: Any) -> tuple[bool | None, int | None]:
    """Return whether Anthropic's `thinking` turns reasoning on, and its budget."""
    fields = checked_fields(value, "thinking", {"type", "budget_tokens"}, {"display": ("summarized",)})
    if value is None:
        return None, None
    budget = fields.get("budget_tokens")
    if fields.get("type") not in ("enabled", "adaptive", "disabled") or type(budget or 0) is not int:
        raise UserError(f"thinking should have the type enabled, adaptive or disabled, not {value!r:.60}")
    return fields["type"] != "disabled", budget

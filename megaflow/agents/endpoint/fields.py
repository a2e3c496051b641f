"""Check that each field of a request is used, or cannot matter. Any other is refused, so none is dropped unseen."""

from collections.abc import Collection, Mapping
from typing import Any

from megaflow.errors import UserError

# The run's own settings keep samples on policy, and stock clients send these unasked.
SAMPLING_SETTINGS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"}
)
_NO_VARIABLES = frozenset({"chat_template", "add_generation_prompt", "continue_final_message", "tools", "messages"})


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

"""Find the columns that megaflow reads under the names that people give them, such as `Label` or `Data source`."""

import re
from functools import lru_cache
from typing import Any

from megaflow.config.schema.data import DataConfig

# A header such as `extra_info.level` names a field of one of these.
STRUCTS = frozenset({"reward_model", "extra_info", "metadata", "chat_template_kwargs"})
KNOWN_COLUMNS = STRUCTS | {
    *("prompt", "question", "instruction", "input", "context", "messages", "conversations", "conversation", "text"),
    *("completion", "response", "responses", "answer", "output", "chosen", "rejected", "label", "kto_tag"),
    *("system", "history", "tools", "enable_thinking", "data_source"),
}
_OPTIONAL = frozenset({"system", "history", "tools", "input", "context"})  # they would change the prompt
_BETWEEN_WORDS = re.compile(r"[\s_-]+")


def plain_name(name: str) -> str:
    return _BETWEEN_WORDS.sub("_", name.strip().lower())


def named_columns(config: DataConfig) -> tuple[str | None, ...]:
    return (
        *(config.prompt_key, config.response_key, config.messages_key, config.ground_truth_key),
        *(config.reward_model_key, config.reward_fn_key, config.data_source_key),
    )


def with_known_names(columns: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """Return a row with the names that megaflow or the config has for its columns. The row itself stays as it is."""
    named = named_columns(config)
    renamed, nested = _spellings(tuple(columns), named)
    if not renamed and not nested:
        return columns
    known = {renamed.get(name, name): value for name, value in columns.items() if name not in nested}
    for name, path in nested.items():
        if columns[name] is not None:
            _put(known, path, columns[name])
        elif name in named:
            known[name] = None
    return known


@lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...], named: tuple[str | None, ...]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return the new name of each column that gets one, and the path of each that is a struct's field."""
    wanted = {plain_name(name): name for name in (*KNOWN_COLUMNS, *named) if name}
    taken = set(names)
    renamed = {}
    nested = {}
    for name in (name for name in names if isinstance(name, str)):
        head, _, field = name.partition(".")
        spelling = wanted.get(plain_name(name), name)
        if field and plain_name(head) in STRUCTS:
            # A field's name is the user's own, unless the whole header is respelled.
            is_as_written = head in STRUCTS and plain_name(field) != "ground_truth"
            nested[name] = [plain_name(head), *(field if is_as_written else plain_name(field)).split(".")]
        elif spelling not in taken and name not in named:
            renamed[name] = spelling
            taken.add(spelling)
    if _OPTIONAL.issuperset(renamed.values()):  # beside `prompt`, a column `System` is the user's own
        renamed = {name: spelling for name, spelling in renamed.items() if spelling in named}
    return renamed, nested


def _put(struct: dict[str, Any], path: list[str], value: Any) -> None:
    """Set a field in copies of the structs on its path."""
    for name in path[:-1]:
        inner = struct.get(name)
        struct[name] = dict(inner) if isinstance(inner, dict) else {}
        struct = struct[name]
    struct[path[-1]] = value

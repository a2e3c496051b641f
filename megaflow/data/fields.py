"""Find the values that megaflow reads in a row, under the names that the config gives them."""

from fnmatch import fnmatchcase
from typing import Any

from megaflow.config.schema.data import DataConfig
from megaflow.data.files import Row
from megaflow.errors import UserError

_ABSENT = object()


def prompt_of(row: Row, config: DataConfig) -> str | list[dict[str, Any]]:
    prompt = _required(row, config.prompt_key, "name the prompt's column with data.prompt_key")
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}] if config.text_as_chat else prompt
    if isinstance(prompt, list) and prompt and all(messages := [as_message(item) for item in prompt]):
        return messages
    raise UserError(
        f"{row.origin}: column {config.prompt_key!r} should be text or a list of messages with a role and a text "
        f"content, not {prompt!r:.80}"
    )


def source_of(row: Row, config: DataConfig) -> str:
    name = config.data_source_key or config.reward_fn_key
    if name == DataConfig.reward_fn_key:
        source = row.columns.get(name)
    else:
        source = _required(row, name, "name the data source's column with data.reward_fn_key")
    return "unknown" if source is None else str(source).strip() or "unknown"


def truth_of(row: Row, config: DataConfig) -> Any:
    if config.ground_truth_key:
        return _required(row, config.ground_truth_key, "name the ground truth's column with data.ground_truth_key")
    name = config.reward_model_key
    if name == DataConfig.reward_model_key:
        holder = row.columns.get(name)
    else:
        holder = _required(row, name, "name the column that holds 'ground_truth' with data.reward_model_key")
    if holder is None:
        return None
    if not isinstance(holder, dict):
        raise UserError(
            f"{row.origin}: column {name!r} should hold a 'ground_truth', not {holder!r:.40}; "
            "name a column that is itself the truth with data.ground_truth_key"
        )
    return holder.get("ground_truth")


def extra_info_of(row: Row) -> Any:
    return row.columns.get("extra_info") or {}


def response_column(config: DataConfig) -> str:
    return config.response_key or "responses"


def responses_of(row: Row, config: DataConfig) -> list[str]:
    """Return a list of texts, one text, or the text in each column that a pattern such as `*.solution` matches."""
    name = response_column(config)
    matched = _matches(row.columns, name.split(".")) if "*" in name else []
    responses = matched or _required(row, name, "name the responses' column with data.response_key")
    if isinstance(responses, str):
        return [responses]
    if not (isinstance(responses, list) and set(map(type, responses)) == {str}):
        raise UserError(f"{row.origin}: column {name!r} should be text or a list of texts, not {responses!r:.80}")
    return responses


def _required(row: Row, name: str, remedy: str) -> Any:
    """Return a column's value.

    A name that is not a column's may be a path into a struct, such as `extra_info.question`.
    """
    if name in row.columns:
        return row.columns[name]
    value: Any = row.columns
    for part in name.split("."):
        value = value.get(part, _ABSENT) if isinstance(value, dict) else _ABSENT
    if value is _ABSENT:
        raise UserError(
            f"{row.origin}: there is no column {name!r}, only {', '.join(map(repr, row.columns))}; {remedy}"
        )
    return value


def _matches(value: Any, pattern: list[str]) -> list[Any]:
    if not pattern:
        return [value]
    fields = value.items() if isinstance(value, dict) else ()
    return [found for name, field in fields if fnmatchcase(name, pattern[0]) for found in _matches(field, pattern[1:])]


def as_message(item: Any) -> dict[str, Any]:
    """Return a message's fields, or none if it is no message. Parquet gives it every field of any other, as null."""
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return {}
    message = {name: value for name, value in item.items() if value is not None}
    if (role := item["role"].strip().lower()) in ("system", "user", "assistant", "tool"):
        message["role"] = role  # templates know no "Assistant", and its turn would go untrained
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    return message | {"content": content} if isinstance(content, str) else {}

"""Find an example's texts among a row's columns, by verl's and TRL's conventions."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megaflow.config.schema.data import DataConfig
from megaflow.data.dialogue import Message, Renderer, Text, common_length
from megaflow.data.fields import as_message
from megaflow.errors import UserError

type Columns = Mapping[str, Any]


class Draft(NamedTuple):
    """An example that is still text."""

    texts: list[Text]
    is_pair: bool = False  # then the chosen text comes first
    label: bool | None = None


type Reader = Callable[[Columns, Renderer, DataConfig], Iterator[Draft]]


def conversations(row: Columns, renderer: Renderer, config: DataConfig) -> Iterator[Draft]:
    if config.response_key is None and row.get(config.messages_key) is not None:
        messages = _messages(config.messages_key, row[config.messages_key])
    else:
        prompt = _prompt(row, config)
        (name, response) = _response(row, config)
        as_chat = config.text_as_chat
        if as_chat is None:
            as_chat = name != "completion" and renderer.has_template
        if isinstance(prompt, str) and isinstance(response, str) and not as_chat:
            yield Draft([renderer.plain(prompt, response)])
        else:
            yield Draft([renderer.reply(_turns(prompt, "user"), _turns(response, "assistant"), **_template(row))])
        return
    if not (texts := renderer.assistant_turns(messages, **_template(row))):
        raise UserError(f"column {config.messages_key!r} has no assistant turn after its first message")
    yield Draft(texts)


def pairs(row: Columns, renderer: Renderer, config: DataConfig) -> Iterator[Draft]:
    """Read a pair, which has a prompt column, or the prompt at the start of both `chosen` and `rejected`."""
    chosen, rejected = (_content(name, _column(row, [name])[1]) for name in ("chosen", "rejected"))
    if type(chosen) is not type(rejected):
        raise UserError("columns 'chosen' and 'rejected' should both be text, or both be lists of messages")
    starts_with_prompt = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
    if starts_with_prompt or (row.get(config.prompt_key) is None and config.prompt_key == DataConfig.prompt_key):
        shared = min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        if shared < 1:
            raise UserError(
                f"'chosen' and 'rejected' start with no common prompt, and no {config.prompt_key!r} applies"
            )
        prompt = chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    else:
        prompt = _prompt(row, config)
    yield Draft([_answer(prompt, reply, row, renderer, config) for reply in (chosen, rejected)], is_pair=True)


def labelled(row: Columns, renderer: Renderer, config: DataConfig) -> Iterator[Draft]:
    """Read a response with a `label`. A pair counts as two of them."""
    if row.get("label") is None and row.get("chosen") is not None:
        for text, label in zip(next(pairs(row, renderer, config)).texts, (True, False), strict=True):
            yield Draft([text], label=label)
        return
    label = _column(row, ["label"])[1]
    if str(label).strip().lower() not in _LABELS:
        raise UserError(f"column 'label' should be true or false, not {label!r:.40}")
    text = _answer(_prompt(row, config), _response(row, config)[1], row, renderer, config)
    yield Draft([text], label=_LABELS[str(label).strip().lower()])


_LABELS = dict.fromkeys(["true", "1", "1.0"], True) | dict.fromkeys(["false", "0", "0.0"], False)


def _answer(prompt: Any, reply: Any, row: Columns, renderer: Renderer, config: DataConfig) -> Text:
    if isinstance(prompt, str) and isinstance(reply, str) and not config.text_as_chat:
        return renderer.plain(prompt, reply)
    return renderer.reply(_turns(prompt, "user"), _turns(reply, "assistant"), **_template(row))


def _prompt(row: Columns, config: DataConfig) -> Any:
    names = [config.prompt_key, *(["question"] if config.prompt_key == DataConfig.prompt_key else [])]
    name, value = _column(row, names, "data.prompt_key", config.prompt_dict_keys)
    return _content(name, value)


def _response(row: Columns, config: DataConfig) -> tuple[str, Any]:
    names = [config.response_key] if config.response_key else ["completion", "response", "answer"]
    name, value = _column(row, names, "data.response_key", config.response_dict_keys)
    return name, _content(name, value)


def _column(row: Columns, names: list[str], key: str = "", inside: Sequence[str] | None = None) -> tuple[str, Any]:
    name = next((name for name in names if row.get(name) is not None), None)
    if name is None:
        present = ", ".join(repr(name) for name, value in row.items() if value is not None)
        fix = f"; name the column with {key}" if key else ""
        raise UserError(f"there is no value in a column {' or '.join(map(repr, names))}, only in {present}{fix}")
    value = row[name]
    for field in inside or ():
        if not isinstance(value, dict) or field not in value:
            raise UserError(f"column {name!r} has no field {field!r}")
        value = value[field]
    return name, value


def _content(name: str, value: Any) -> str | list[Message]:
    """Return a value as text. A spreadsheet's answer may have become a number."""
    return str(value) if type(value) in (str, int, float) else _messages(name, value)


def _messages(name: str, value: Any) -> list[Message]:
    if not (isinstance(value, list) and value and all(messages := [as_message(item) for item in value])):
        raise UserError(f"column {name!r} should hold messages with a role and a text content, not {value!r:.80}")
    return list(messages)


def _turns(content: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _template(row: Columns) -> dict[str, Any]:
    """Return the row's own arguments of the chat template."""
    arguments = {name: row[name] for name in ("tools", "enable_thinking") if row.get(name) is not None}
    if isinstance(arguments.get("tools"), str):  # Parquet has no type for a JSON schema, so data sets keep it as text
        try:
            arguments["tools"] = json.loads(arguments["tools"] or "null")
        except ValueError as error:
            raise UserError(f"column 'tools' is not valid JSON: {error}") from None
    return arguments

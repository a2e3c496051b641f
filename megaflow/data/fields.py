"""Find the values that megaflow reads in a row, under the names that the config gives them."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from megaflow.config.schema.data import DataConfig
from megaflow.data.files import Row
from megaflow.data.read.cells import decoded
from megaflow.data.read.columns import INSTRUCTION, TRUTH_COLUMNS, Columns, Content, value_at, with_known_names
from megaflow.data.read.messages import is_missing
from megaflow.errors import UserError

_ABSENT = object()


def prompt_of(row: Row, config: DataConfig) -> Content:
    """Return the prompt of a row that is sampled from, as text or as messages."""
    with named(row):
        return read_prompt(Columns(row.columns, config))


def read_prompt(row: Columns) -> Content:
    row.check_text_only()
    column, prompt = row.prompt([INSTRUCTION, *row.conversation_columns])
    is_found = column != row.config.prompt_key
    if isinstance(prompt, str):
        if not prompt.strip():
            raise UserError(f"column {column!r} should be text or a list of messages, but it is empty")
        is_chat = is_found if row.config.text_as_chat is None else row.config.text_as_chat
        if not is_chat:
            row.check_plain()
            return prompt
    elif prompt[-1]["role"] == "assistant" and not row.config.apply_chat_template_kwargs.get("continue_final_message"):
        if is_found:
            raise UserError(
                f"there is no column 'prompt', and column {column!r} ends with the assistant's answer; remove that "
                "answer, or name the prompt's column with data.prompt_key"
            )
        row.notes.add("the prompt ends with the assistant's turn, and the model writes another after it")
    return row.as_messages(prompt)


def read_reward_columns(row: Columns) -> None:
    """Mark the columns that a reward gets as read."""
    config = row.config
    truth = config.ground_truth_key or config.reward_model_key
    if plain := _plain_truth_column(row.values, config):
        truth = plain
        row.notes.add(f"the column {plain!r} is the ground truth, since there is no {config.reward_model_key!r}")
    for name in config.data_source_key or config.reward_fn_key, truth, _extra_info_column(row.values):
        row.get(name)


@contextmanager
def named(row: Row) -> Iterator[None]:
    """Put the row's file and line before the message of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.origin}: {error}") from None


def source_of(row: Row, config: DataConfig) -> str:
    row = _known(row, config)
    name = config.data_source_key or config.reward_fn_key
    if name == DataConfig.reward_fn_key:
        source = row.columns.get(name)
    else:
        source = _required(row, name, "name the data source's column with data.reward_fn_key")
    return "unknown" if is_missing(source) else str(source).strip() or "unknown"


def text_in_column(row: Row, name: str, config: DataConfig) -> str | None:
    """Return a column's value as text, or None. `data_source` means the row's source, whichever column has that."""
    if name == DataConfig.reward_fn_key:
        return source_of(row, config)
    value = Columns(row.columns, config).get(name)
    return None if value is None else str(value).strip()


def truth_of(row: Row, config: DataConfig) -> Any:
    """Return the row's ground truth, or None. NaN is how pandas writes that there is none."""
    truth = _truth_as_written(_known(row, config), config)
    if isinstance(truth, list) and any(isinstance(each, float) and is_missing(each) for each in truth):
        return [each for each in truth if not is_missing(each)] or None
    return None if is_missing(truth) else truth


def _truth_as_written(row: Row, config: DataConfig) -> Any:
    if config.ground_truth_key:
        return _required(row, config.ground_truth_key, "name the ground truth's column with data.ground_truth_key")
    if plain := _plain_truth_column(row.columns, config):
        return row.columns[plain]
    name = config.reward_model_key
    if name == DataConfig.reward_model_key:
        holder = row.columns.get(name)
    else:
        holder = _required(row, name, "name the column that holds 'ground_truth' with data.reward_model_key")
    if isinstance(holder, str) and holder.lstrip().startswith("{"):
        holder = decoded(holder, f"{row.origin}: column {name!r}")
    if is_missing(holder):
        return None
    if not isinstance(holder, dict):
        raise UserError(
            f"{row.origin}: column {name!r} should hold a 'ground_truth', not {holder!r:.40}; "
            "name a column that is itself the truth with data.ground_truth_key"
        )
    return holder.get("ground_truth")


def extra_info_of(row: Row, config: DataConfig) -> Any:
    row = _known(row, config)
    name = _extra_info_column(row.columns)
    value = row.columns.get(name)
    if name == "metadata" and isinstance(value, str):
        value = decoded(value, f"{row.origin}: column {name!r}")
    if isinstance(value, dict):
        return value
    return {} if is_missing(value) else value or {}


def response_column(config: DataConfig) -> str:
    return config.response_key or "responses"


def responses_of(row: Row, config: DataConfig) -> list[str]:
    """Return a list of texts, one text, or the text in each column that a pattern such as `*.solution` matches."""
    row = _known(row, config)
    name = response_column(config)
    matched = _matches(row.columns, name.split(".")) if "*" in name else []
    responses = matched or _required(row, name, "name the responses' column with data.response_key")
    if isinstance(responses, str):
        return [responses]
    if not (isinstance(responses, list) and set(map(type, responses)) == {str}):
        raise UserError(f"{row.origin}: column {name!r} should be text or a list of texts, not {responses!r:.80}")
    return responses


def _known(row: Row, config: DataConfig) -> Row:
    return Row(row.origin, with_known_names(row.columns, config))


def _plain_truth_column(columns: dict[str, Any], config: DataConfig) -> str | None:
    """Return the column that is itself the ground truth, if no key names one and the row lacks verl's struct."""
    is_named = config.ground_truth_key or config.reward_model_key != DataConfig.reward_model_key
    if is_named or not is_missing(columns.get(config.reward_model_key)):
        return None
    present = [name for name in TRUTH_COLUMNS if name in columns]
    return min(present, key=lambda name: is_missing(columns[name]), default=None)  # a table may fill either in a row


def _extra_info_column(columns: dict[str, Any]) -> str:
    """Return verl's name for the column, or slime's if the row has only that."""
    metadata = columns.get("metadata")
    is_object = isinstance(metadata, dict) or (isinstance(metadata, str) and metadata[:2] in ('{"', "{'"))
    return "metadata" if is_object and columns.get("extra_info") is None else "extra_info"


def _required(row: Row, name: str, remedy: str) -> Any:
    """Return the value of a column that has to exist. `remedy` ends the error message."""
    value = value_at(row.columns, name, _ABSENT)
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

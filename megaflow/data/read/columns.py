"""Find the prompt and the conversation in a row's columns, and report the columns that nothing reads."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from megaflow.config.schema.data import DataConfig
from megaflow.data.read.cells import if_decodable
from megaflow.data.read.messages import (
    MEDIA,
    NO_MEDIA,
    as_boolean,
    is_missing,
    read_messages,
    read_tools,
    text_or_messages,
)
from megaflow.errors import UserError
from megaflow.models.chat.conversation import Conversation, Message

# A header such as `extra_info.level` names a field of one of these.
STRUCTS = frozenset({"reward_model", "extra_info", "metadata", "chat_template_kwargs"})
TRUTH_COLUMNS = "label", "ground_truth"  # the first is slime's name
KNOWN_COLUMNS = STRUCTS | {
    *("prompt", "question", "instruction", "input", "context", "messages", "conversations", "conversation", "text"),
    *("completion", "response", "responses", "answer", "output", "chosen", "rejected", "kto_tag"),
    *TRUTH_COLUMNS,
    *("system", "history", "tools", "enable_thinking", "data_source"),
}
_OPTIONAL = frozenset({"system", "history", "tools", "input", "context"})  # they would change the prompt
_BETWEEN_WORDS = re.compile(r"[\s_-]+")
type Content = str | list[Message]

INSTRUCTION = "instruction"  # Alpaca's prompt, which its `input` completes
_CHAT_COLUMNS = frozenset({"system", "history", "tools", "enable_thinking", "chat_template_kwargs"})

_MOST_SHOWN = 20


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


class Columns:
    """One row's columns under megaflow's names. It records which were read, and any notes for the user."""

    def __init__(self, values: dict[str, Any], config: DataConfig) -> None:
        self.values = with_known_names(values, config)
        self.config = config
        self.read: set[str] = set()
        self.notes: set[str] = set()

    def has(self, name: str) -> bool:
        return value_at(self.values, name) is not None

    def get(self, name: str) -> Any:
        """Return a column's value, or None, and record that it was read."""
        self.read.add(name if name in self.values else name.partition(".")[0])
        return value_at(self.values, name)

    def first(self, names: Sequence[str], key: str = "", inside: Sequence[str] | None = None) -> tuple[str, Content]:
        """Return the first of these columns that has a value. `key` is the config's key that names another."""
        name = next(filter(self.has, names), None)
        if name is None:
            remedy = f"; name the column with {key}" if key else ""
            if names[0] in self.values:
                raise UserError(f"column {names[0]!r} should be text or a list of messages, but it is empty")
            raise UserError(f"there is no column {names[0]!r}, only {', '.join(map(repr, self.values))}{remedy}")
        value = self.get(name)
        for step in inside or ():
            if not isinstance(value, dict) or step not in value:
                raise UserError(f"column {name!r} has no field {step!r}")
            value = value[step]
        content = text_or_messages(name, value)
        is_prompt = name == self.config.prompt_key or name in self.conversation_columns
        if isinstance(value, str) and not isinstance(content, str) and not is_prompt:
            self.notes.add(f"the JSON text in column {name!r} is read as messages")
        return name, content

    @property
    def conversation_columns(self) -> list[str]:
        is_default = self.config.messages_key == DataConfig.messages_key
        return ["messages", "conversations", "conversation"] if is_default else [self.config.messages_key]

    def prompt(self, others: Sequence[str], inside: Sequence[str] | None = None) -> tuple[str, Content]:
        """Return the prompt and its column. Unless the config names that column, it may be one of the `others`."""
        named = self.config.prompt_key
        names = [named, *others] if named == DataConfig.prompt_key else [named]
        name, prompt = self.first(names, "data.prompt_key", inside)
        if name == INSTRUCTION and isinstance(prompt, str):
            additions = [self.get(extra) for extra in ("input", "context") if extra != self.config.response_key]
            prompt = "\n".join(filter(None, [prompt, *map(_addition, additions)]))
        return name, prompt

    def as_messages(self, content: Content) -> list[Message]:
        """Return a prompt or a conversation as messages, after those of the columns `system` and `history`."""
        messages = as_turns(content, "user")
        if _CHAT_COLUMNS.isdisjoint(self.values):
            return messages
        system = _addition(self.get("system"))
        if messages[0]["role"] != "system":
            opening = [{"role": "system", "content": system}] if system else []
            return [*opening, *self._history(), *messages]
        if system.strip() not in messages[0]["content"]:
            raise UserError("the messages start with a system message, and column 'system' holds another; keep one")
        return [messages[0], *self._history(), *messages[1:]]

    def check_plain(self) -> None:
        """Refuse to take a prompt as plain text if that would leave out part of it, unless the config says to."""
        if _CHAT_COLUMNS.isdisjoint(self.values) or self.config.text_as_chat is not None:
            return
        for name, value in ("system", _addition(self.get("system"))), ("history", self._structured("history")):
            if value:
                raise UserError(
                    f"the prompt is plain text, which has no place for the column {name!r}; set data.text_as_chat=true "
                    "to put both through the chat template, or false to leave that column out"
                )

    def check_text_only(self) -> None:
        if not MEDIA.isdisjoint(self.values):
            for name in sorted(MEDIA & self.values.keys()):
                if self.get(name) not in (None, "", "[]", [], {}):
                    raise UserError(f"column {name!r} holds images, video or audio; {NO_MEDIA}")

    def conversation(self, messages: list[Message]) -> Conversation:
        """Return messages with the row's tools, and its own arguments of the chat template."""
        if _CHAT_COLUMNS.isdisjoint(self.values):
            return Conversation(messages, (), {}, self.notes)
        options = self._structured("chat_template_kwargs") or {}
        if not isinstance(options, dict) or not options.keys().isdisjoint(("chat_template", "add_generation_prompt")):
            raise UserError(f"column 'chat_template_kwargs' should hold a template's variables, not {options!r:.60}")
        thinks = self.get("enable_thinking")
        if not is_missing(thinks) and thinks != "":
            if as_boolean(thinks) is None:
                raise UserError(f"column 'enable_thinking' should be true or false, not {thinks!r:.40}")
            options = options | {"enable_thinking": as_boolean(thinks)}
        return Conversation(messages, self.tools(), options, self.notes)

    def tools(self) -> list[dict[str, Any]]:
        return read_tools(self._structured("tools"))

    def _structured(self, name: str) -> Any:
        """Return a column of lists or objects. One that holds mere words means something else, and is left unread."""
        value = self.values.get(name)
        words = value if isinstance(value, list) else [value]
        if value and all(isinstance(word, str) and word.strip()[:1] not in ("", "[", "{") for word in words):
            return None
        return None if is_missing(self.get(name)) else if_decodable(value, f"column {name!r}")

    def _history(self) -> list[Message]:
        """Return Alpaca's earlier exchanges, which are pairs of texts. As context, they are not trained."""
        history = self._structured("history")
        if not history:
            return []
        if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
            history = [{"role": role, "content": text} for role, text in turns]
        return read_messages("history", history)


def value_at(columns: dict[str, Any], name: str, default: Any = None) -> Any:
    """Return a column's value. A name that is no column's may be a path into a struct, like `extra_info.question`."""
    if name in columns:
        return columns[name]
    value: Any = columns
    for part in name.split("."):
        if not isinstance(value, dict) or part not in value:
            return default
        value = value[part]
    return value


def as_turns(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _addition(value: Any) -> str:
    """Return the text of a column that may be empty, which pandas writes as NaN."""
    if is_missing(value):
        return ""
    if type(value) not in (str, int, float):
        raise UserError(f"the columns 'system', 'input' and 'context' should be text, not {value!r:.60}")
    return str(value) if str(value).strip() else ""


@dataclass
class Findings:
    """What loading has noticed: the columns that nothing reads, and each note with its count and first row."""

    templated: int = 0  # rows
    plain: int = 0
    unread_columns: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    first_rows: dict[str, str] = field(default_factory=dict)

    def add(self, origin: str, row: Columns, is_templated: bool) -> None:
        self.templated += is_templated
        self.plain += not is_templated
        self.unread_columns.update(name for name in row.values.keys() - row.read if row.values[name] is not None)
        for note in row.notes:
            self.counts[note] += 1
            self.first_rows.setdefault(note, origin)

    def merge(self, later: "Findings") -> None:
        self.templated += later.templated
        self.plain += later.plain
        self.unread_columns |= later.unread_columns
        self.counts += later.counts
        self.first_rows = later.first_rows | self.first_rows

    def lines(self, key: str) -> Iterator[str]:
        if self.unread_columns:
            names = [f"{name!r:.40}" for name in sorted(self.unread_columns)]
            more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
            yield f"{key}: nothing reads the column(s) {', '.join(names[:_MOST_SHOWN])}{more}"
        if self.templated and self.plain:
            yield f"{key}: {self.templated:,} row(s) go through the chat template, and {self.plain:,} are plain text"
        for note, count in sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))[:_MOST_SHOWN]:
            yield f"{key}: {note} ({count:,} row(s), first {self.first_rows[note]})"

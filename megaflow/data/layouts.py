"""Render an example from a row, in the layouts of OpenAI, ShareGPT, Alpaca, TRL and verl."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megaflow.config.schema.data import DataConfig
from megaflow.data.read.columns import INSTRUCTION, Columns, Content, as_turns
from megaflow.data.read.messages import as_boolean
from megaflow.errors import UserError
from megaflow.models.chat.conversation import Message, Text, common_length
from megaflow.models.chat.renderer import SHORTENED_NOTE, Renderer
from megaflow.models.chat.template import OTHER_TEMPLATE, TEMPLATE_KEY

_RESPONSE_COLUMNS = ("completion", "response", "answer", "output")
_SIDES = ("chosen", "rejected")


class Draft(NamedTuple):
    """An example that is still text."""

    texts: Sequence[Text]
    is_pair: bool = False  # then the chosen text comes first
    label: bool | None = None


class RowReader:
    """Renders a row as the kind of data that a flow asks for: `conversations`, `pairs` or `labelled`."""

    def __init__(self, renderer: Renderer, config: DataConfig, is_for_classifier: bool) -> None:
        self._renderer = renderer
        self._config = config
        self._is_for_classifier = is_for_classifier

    def conversations(self, row: Columns) -> Iterator[Draft]:
        messages = self._messages(row)
        if messages and not _is_answered_in_another_column(row, messages):
            whole = row.as_messages(messages)
            own_turns = len(messages) - (messages[0]["role"] == "system")
            yield Draft(self._turns(row, whole, first=len(whole) - own_turns))  # a `history` is only context
        elif not messages and self._is_bare_text(row):
            text = row.first(["text"])[1]
            if not isinstance(text, str):
                raise UserError("column 'text' holds messages; name it with data.messages_key")
            yield Draft([self._renderer.plain("", text)])
        else:
            prompt = messages or self._prompt(row)[1]
            column, response = self._response(row)
            is_chat = column != "completion" and self._renderer.has_template
            yield Draft(self._answered(row, prompt, response, is_chat))

    def pairs(self, row: Columns) -> Iterator[Draft]:
        """Read a pair, which has a prompt column, or the prompt at the start of both `chosen` and `rejected`."""
        sides = [row.first([name])[1] for name in _SIDES]
        if type(sides[0]) is not type(sides[1]):
            raise UserError("columns 'chosen' and 'rejected' should both be text, or both be lists of messages")
        is_chat = False
        if _start_with_prompt(*sides) or not self._has_prompt(row):
            prompt = self._common_prompt(row, *sides)
            sides = [side[len(prompt) :] for side in sides]
        else:
            column, prompt = self._prompt(row)
            is_chat = self._is_alpaca(column)
        texts = [self._one_sequence(row, prompt, side, is_chat) for side in sides]
        if texts[0] == texts[1]:
            if sides[0] != sides[1] and SHORTENED_NOTE in row.notes:
                raise UserError(f"the chat template cuts all in which the pair's sides differ; {OTHER_TEMPLATE}")
            row.notes.add("the two sides of a pair are the same, so it teaches nothing")
        yield Draft(texts, is_pair=True)

    def labelled(self, row: Columns) -> Iterator[Draft]:
        """Read a response with a label. A pair counts as two of them."""
        name = "kto_tag" if row.has("kto_tag") else "label"
        if not row.has(name) and row.has("chosen"):
            for text, verdict in zip(next(self.pairs(row)).texts, (True, False), strict=True):
                yield Draft([text], label=verdict)
            return
        label = as_boolean(row.get(name))
        if label is None:
            raise UserError(f"column {name!r} should be true or false, not {row.get(name)!r:.40}")
        has_two_parts = self._has_response(row) and any(map(row.has, [self._config.prompt_key, "question"]))
        messages = None if has_two_parts else self._messages(row)
        if messages and not _is_answered_in_another_column(row, messages):
            if len(messages) < 2 or messages[-1]["role"] != "assistant":
                raise UserError("the conversation should end with the assistant's turn that the label is for")
            text = self._one_sequence(row, messages[:-1], messages[-1:], is_chat=True)
        else:
            column, prompt = self._prompt(row)
            text = self._one_sequence(row, prompt, self._response(row)[1], self._is_alpaca(column))
        yield Draft([text], label=label)

    def _messages(self, row: Columns) -> list[Message] | None:
        """Return the conversation's column, unless the config names a column for the response."""
        if self._config.response_key or not any(map(row.has, row.conversation_columns)):
            return None
        column, messages = row.first(row.conversation_columns)
        if isinstance(messages, str):
            raise UserError(f"column {column!r} should hold messages with a role and a content, not {messages!r:.80}")
        return messages

    def _is_bare_text(self, row: Columns) -> bool:
        return row.has("text") and not self._has_prompt(row) and not self._has_response(row)

    def _is_alpaca(self, column: str) -> bool:
        return column == INSTRUCTION != self._config.prompt_key and self._renderer.has_template

    def _has_prompt(self, row: Columns) -> bool:
        is_named = self._config.prompt_key != DataConfig.prompt_key
        return is_named or any(map(row.has, [self._config.prompt_key, *_other_prompt_columns(row)]))

    def _has_response(self, row: Columns) -> bool:
        return bool(self._config.response_key) or any(map(row.has, _RESPONSE_COLUMNS))

    def _prompt(self, row: Columns) -> tuple[str, Content]:
        column, prompt = row.prompt(_other_prompt_columns(row), self._config.prompt_dict_keys)
        if column != self._config.prompt_key and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise UserError(f"column {column!r} is taken for the prompt, but it ends with the assistant's answer")
        return column, prompt

    def _response(self, row: Columns) -> tuple[str, Content]:
        named = self._config.response_key
        return row.first([named] if named else _RESPONSE_COLUMNS, "data.response_key", self._config.response_dict_keys)

    def _common_prompt(self, row: Columns, chosen: Content, rejected: Content) -> Content:
        """Return what both sides start with, if nothing else in the row claims to be the prompt."""
        prompt = chosen[: min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)]
        others = [name for name, value in row.values.items() if isinstance(value, str) and name not in _SIDES]
        if others and not _start_with_prompt(chosen, rejected):
            raise UserError(
                f"there is no column 'prompt', and the prompt may be in the unread column {others[0]!r}; name the "
                "prompt's column with data.prompt_key, or remove the other texts if both sides start with the prompt"
            )
        if not prompt or not chosen or not rejected:
            raise UserError("'chosen' and 'rejected' start with no common prompt, and there is no column for one")
        if any(isinstance(side, list) and side[len(prompt)]["role"] != "assistant" for side in (chosen, rejected)):
            raise UserError(f"'chosen' and 'rejected' have different prompts, from message {len(prompt) + 1} on")
        named = self._config.prompt_key
        if isinstance(prompt, list) and row.has(named):
            said = "\n".join(message["content"] for message in prompt)
            stated = as_turns(self._prompt(row)[1], "user")
            if not all(message["content"].strip() in said for message in stated):
                raise UserError(f"'chosen' and 'rejected' start with a prompt, and column {named!r} holds another")
        return prompt

    def _one_sequence(self, row: Columns, prompt: Content, response: Content, is_chat: bool) -> Text:
        text, *others = self._answered(row, prompt, response, is_chat)
        if others:
            raise UserError(
                "the chat template rewrites the response's earlier turns, so the response is not one sequence with one "
                f"probability; move those turns to the prompt, or set {TEMPLATE_KEY}"
            )
        return text

    def _answered(self, row: Columns, prompt: Content, response: Content, is_chat: bool) -> Sequence[Text]:
        """Render a prompt and its response. `is_chat` decides for two texts, unless the config does."""
        if self._config.text_as_chat is not None:
            is_chat = self._config.text_as_chat
        if isinstance(prompt, str) and isinstance(response, str) and not is_chat:
            row.check_plain()
            if not response:
                row.notes.add("a response is empty, so only the end token is trained")
            return [self._renderer.plain(prompt, response)]
        context = row.as_messages(prompt)
        return self._turns(row, context + as_turns(response, "assistant"), len(context))

    def _turns(self, row: Columns, messages: list[Message], first: int) -> Sequence[Text]:
        if self._is_for_classifier:
            return [self._renderer.transcript(row.conversation(messages), max(first, 1))]
        return self._renderer.turns(row.conversation(messages), first)


def _is_answered_in_another_column(row: Columns, messages: list[Message]) -> bool:
    """Say whether messages are only a prompt. Beside the assistant's own turns, an `answer` is a ground truth."""
    has_turns = any(message["role"] == "assistant" for message in messages)
    names = [name for name in _RESPONSE_COLUMNS if name != "answer" or not has_turns]
    return messages[-1]["role"] != "assistant" and any(map(row.has, names))


def _start_with_prompt(chosen: Content, rejected: Content) -> bool:
    """Say whether a pair's sides are whole conversations, which may open with the assistant's greeting."""
    if isinstance(chosen, str):
        return False
    shared = chosen[: common_length(chosen, rejected)]
    return chosen[0]["role"] != "assistant" or any(message["role"] == "user" for message in shared)


def _other_prompt_columns(row: Columns) -> list[str]:
    return ["question", INSTRUCTION, *row.conversation_columns]

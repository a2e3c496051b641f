"""Find an assistant's turn in a template's text: its own text, the token that ends it, and what follows it.

A turn ends on a token at which sampling stops, whether or not the model's own files name that token.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import REASONING, REASONING_TAG, Message
from megaflow.models.chat.encoder import Encoder, any_of
from megaflow.models.chat.proof import first_lost, message_pieces
from megaflow.models.chat.template import OTHER_TEMPLATE, ChatTemplate, Dialect, TemplateRefusal

type Write = Callable[[Sequence[Message], bool], str]  # the messages, and whether to open the assistant's turn

_LAST = probes.mark("last")


def written_turn(write: Write, closing_tag: str | None, messages: Sequence[Message], prompt: str) -> str:
    """Return the text of the last message, as it follows `prompt`. The caller checks that it is whole.

    Most templates simply extend the prompt. Some write the earlier messages differently once a reply follows them, so
    the reply is found after the last of those. Some cut the reply's reasoning, so it is put back in its place.
    """
    *history, message = messages
    pieces = message_pieces(message, len(history))
    whole = write(messages, False)
    turn = whole.removeprefix(prompt) if whole.startswith(prompt) else None
    if turn is not None and not first_lost(pieces, turn):
        return turn

    def after_history(*reply: Message) -> str:
        return write([*history[:-1], {**history[-1], "content": _LAST}, *reply], not reply).partition(_LAST)[2]

    opening = after_history()
    following = after_history(message)
    if turn is None and following and following.startswith(opening):
        turn = following.removeprefix(opening)
        if not first_lost(pieces, turn):
            return turn
    rebuilt = _rebuilt(after_history, opening, closing_tag, message, len(history))
    if rebuilt is not None:
        return rebuilt
    if turn is None:
        raise UserError(
            f"the chat template writes message {len(messages)} so that it cannot follow the prompt for generating it; "
            f"{OTHER_TEMPLATE}"
        )
    return turn


def _rebuilt(
    after_history: Callable[..., str], opening: str, closing_tag: str | None, message: Message, index: int
) -> str | None:
    """Return the message's own words in the frame that the template puts around a mark, if they fit there."""
    header, found, _ = after_history(probes.ANSWERING).partition(probes.ANSWER)
    lead = header.removeprefix(opening) if header.startswith(opening) else ""
    has_reasoning = REASONING in message or REASONING_TAG.search(message["content"])
    tag = _last_tag(opening)
    if has_reasoning and tag and tag[1] == "/":
        raise UserError(
            f"message {index + 1} has reasoning, but the prompt for it closes the reasoning at once; "
            "remove the reasoning, or turn it on with the template's own argument, such as enable_thinking"
        )
    if not found or (has_reasoning and REASONING_TAG.search(lead)):
        return None
    thought = ""
    answer = message["content"]
    if tag and tag[1] != "/" and not lead:
        thought, answer = _inside_reasoning(message, tag, opening, header)
    elif REASONING in message and closing_tag:
        thought = f"{closing_tag.replace('/', '')}\n{message[REASONING].strip()}\n{closing_tag}\n\n"
    bare = {name: value for name, value in message.items() if name != REASONING}
    frame = after_history(bare | {"content": probes.ANSWER if answer else ""})
    if not frame.startswith(header):
        return None
    return lead + thought + frame.removeprefix(header).replace(probes.ANSWER, answer, 1)


def _inside_reasoning(message: Message, tag: str, opening: str, header: str) -> tuple[str, str]:
    """Split a message, for a prompt that has opened its reasoning, into the rest of that reasoning and the answer."""
    closing_tag = f"{tag[0]}/{tag[1:]}"
    content = message["content"]
    if REASONING not in message and (closing_tag in content or content.lstrip().startswith(tag)):
        content = content.lstrip().removeprefix(tag)
        content = content.lstrip() if opening[-1].isspace() else content
        answer = content.partition(closing_tag)[2].lstrip()
        return content[: len(content) - len(answer)], answer
    if _last_tag(header) == closing_tag:  # the template shows how it closes reasoning
        closing = header[header.rindex(closing_tag) :]
    else:
        closing = f"\n{closing_tag}\n\n" if opening.endswith("\n") else closing_tag
    return message.get(REASONING, "").strip() + closing, content


def _last_tag(text: str) -> str | None:
    """Return the tag of reasoning with which a text ends, if it ends with one."""
    tags: list[str] = REASONING_TAG.findall(text)
    return tags[-1] if tags and text.rstrip().endswith(tags[-1]) else None


class Endings:
    """A template closes a turn with a token, or leaves it to the next role's tag. If it does neither, EOS is added."""

    def __init__(self, template: ChatTemplate, dialect: Dialect, encoder: Encoder, declared: Iterable[int]) -> None:
        self._added = any_of(encoder.added_tokens)
        declared = set(declared)
        self._tokens = {text for text, token in encoder.added_tokens.items() if token in declared}
        self._after_text = ""  # what has to be added to a turn that the template leaves open
        self._after_calls = ""
        closing = template.attempt([probes.ASKING, probes.ANSWERING]).partition(probes.ANSWER)[2]
        if self._added.search(closing):
            self._learn_closing(closing, template.attempt([probes.ASKING]).partition(probes.ASKING["content"])[2])
            self._learn_closing_of_calls(dialect)
        else:
            self._learn_next_tags(template, dialect, closing, encoder.tokenizer.eos_token or "")
        self.ids = tuple(sorted(encoder.added_tokens[text] for text in self._tokens))
        self.stops = any_of(self._tokens)

    def cut(self, written: str, message: Message, index: int) -> tuple[str, str, str]:
        """Split what the template wrote for a turn into the trained text, its last token, and what follows that."""
        fragments = (fragment for piece in message_pieces(message, index) for fragment in piece.fragments)
        in_own_words = sum(len(self.stops.findall(fragment)) for fragment in fragments)
        for text in written, written + (self._after_calls if "tool_calls" in message else self._after_text):
            for stop in list(self.stops.finditer(text))[in_own_words:]:
                return text[: stop.end()], stop[0], text[stop.end() :]
        raise UserError(
            f"the chat template does not end message {index + 1} on a token at which sampling stops; {OTHER_TEMPLATE}"
        )

    def _learn_closing(self, closing: str, users_closing: str) -> None:
        """Learn the token that closes the user's turns too, or else the last of the first few after the answer."""
        tokens = self._added.findall(closing)
        run = re.search(f"(?:({self._added.pattern}))+", closing)
        if run and self._tokens.isdisjoint(tokens):
            shared = [token for token in self._added.findall(users_closing)[:1] if token in tokens]
            self._tokens.add(shared[0] if shared else run[1])

    def _learn_closing_of_calls(self, dialect: Dialect) -> None:
        """Learn a token that ends only turns with calls. One that follows each of two calls does not end the turn."""
        texts = (dialect.attempt_with_calls([probes.ASKING, probes.calling(times)]) for times in (2, 1))
        tokens = self._added.findall(next(filter(None, texts), "").partition(probes.ARGUMENT)[2])
        if tokens and self._tokens.isdisjoint(tokens) and tokens.count(tokens[-1]) == 1:
            self._tokens.add(tokens[-1])

    def _learn_next_tags(self, template: ChatTemplate, dialect: Dialect, closing: str, eos: str) -> None:
        asked_again = template.attempt([probes.ASKING, probes.ANSWERING, probes.ASKING_AGAIN])
        self._after_text = self._up_to_tag(asked_again.partition(probes.ANSWER)[2].removeprefix(closing)) or eos
        called = [probes.ASKING, probes.calling()]
        closing = dialect.attempt_with_calls(called).partition(probes.ARGUMENT)[2]
        replied = dialect.attempt_with_calls([*called, probes.TOOL_REPLY]).partition(probes.ARGUMENT)[2]
        self._after_calls = self._up_to_tag(replied.removeprefix(closing)) or self._after_text
        self._tokens.update(self._added.findall(self._after_text + self._after_calls))

    def _up_to_tag(self, following: str) -> str:
        tag = self._added.search(following.partition(probes.NEXT)[0])
        return following[: tag.end()] if tag else ""


class Joint(NamedTuple):
    end: str  # the token with which the template ends the turn
    following: str


def joint_after_last_turn(
    write: Callable[[Sequence[Message]], str], stops: re.Pattern[str], messages: Sequence[Message]
) -> Joint | None:
    """Return the joint after the assistant's last turn, or None if no stop token ends that turn in a history.

    The later messages are rendered in their context. The assistant's own words are replaced by a mark, so nothing
    that a model has written can be taken for the turn's end, or can make the template refuse.
    """
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    pieces = [piece for index in range(last + 1, len(messages)) for piece in message_pieces(messages[index], index)]
    for most_calls in None, 1:  # some templates take only one call a turn
        with suppress(TemplateRefusal):
            text = write([_marked(message, most_calls) for message in messages])
            _, found, rest = text.rpartition(probes.ANSWER)
            stop = stops.search(rest)
            if found and stop and not first_lost(pieces, rest[stop.end() :]):
                return Joint(stop[0], rest[stop.end() :])
    return None


def _marked(message: Message, most_calls: int | None) -> Message:
    if message["role"] != "assistant":
        return message
    if "tool_calls" not in message:
        return probes.ANSWERING
    calls = [
        call | {"function": {"name": call["function"]["name"], "arguments": {"key": probes.ANSWER}}}
        for call in message["tool_calls"][:most_calls]
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}

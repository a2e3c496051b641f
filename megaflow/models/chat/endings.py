"""Where a turn ends: on a token at which sampling stops, whether or not the model's own files name that token."""

import re
from collections.abc import Iterable

from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import Message
from megaflow.models.chat.dialect import Dialect
from megaflow.models.chat.encoder import Encoder, any_of
from megaflow.models.chat.proof import message_pieces
from megaflow.models.chat.template import OTHER_TEMPLATE, ChatTemplate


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

"""A conversation or a plain text as token ids, with the tokens that the model is to produce marked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from megaflow.data.templating import leading_bos
from megaflow.errors import UserError

type Message = Mapping[str, Any]


class Text(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the characters to train on
    is_templated: bool


class Tokens(NamedTuple):
    ids: np.ndarray
    is_trained: np.ndarray


class Renderer:
    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._arguments = template_arguments
        self._bos = leading_bos(tokenizer)

    @property
    def has_template(self) -> bool:
        return bool(self._arguments.get("chat_template") or self.tokenizer.chat_template)

    def plain(self, prompt: str, response: str) -> Text:
        """Render the prompt and the response as they are, and then the end token."""
        end = self.tokenizer.eos_token or ""
        text = prompt + response.removesuffix(end) + end
        return Text(text, [(len(prompt), len(text))], is_templated=False)

    def reply(self, prompt: Sequence[Message], reply: Sequence[Message], **arguments: Any) -> Text:
        """Render a reply, which is all that follows the prompt and the template's opening of a turn."""
        before = self._render(prompt, True, arguments)
        text = self._render([*prompt, *reply], False, arguments)
        return Text(text, [(common_length(before, text), len(text))], is_templated=True)

    def assistant_turns(self, messages: Sequence[Message], **arguments: Any) -> list[Text]:
        """Render one text, unless the template rewrites earlier turns, as Qwen3's does by dropping their reasoning.

        Then each turn is in a text of its own, with the context that the model would have when it writes that turn.
        """
        texts: list[Text] = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant":
                turn = self.reply(messages[:index], [message], **arguments)
                if texts and turn.text.startswith(texts[-1].text):
                    turn = turn._replace(spans=texts.pop().spans + turn.spans)
                texts.append(turn)
        return texts

    def tokenize(self, texts: Sequence[Text]) -> Iterator[Tokens]:
        """Return the texts' ids and masks.

        Each text is tokenised whole. A token that reaches into a span is trained.
        """
        encoded = self.tokenizer(
            [text.text for text in texts], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        for text, ids, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            if not text.is_templated and ids[: len(self._bos)] != self._bos:  # a template writes its own
                ids = self._bos + ids
                offsets = [(0, 0), *offsets]
            starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
            is_trained = np.zeros(len(ids), dtype=bool)
            for start, end in text.spans:
                is_trained |= (ends > start) & (starts < end)
            is_trained[:1] = False  # nothing comes before it to predict it from
            yield Tokens(np.array(ids, dtype=np.int32), is_trained)

    def _render(self, messages: Sequence[Message], opens_turn: bool, arguments: Mapping[str, Any]) -> str:
        if not self.has_template:
            raise UserError("the model has no chat template, so prompts and responses must be plain text")
        options = {**self._arguments, **arguments, "add_generation_prompt": opens_turn, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template refuses this conversation: {error}") from None


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, and far quicker than the loop
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])


def shared_start(sequences: Sequence[np.ndarray], at_most: int) -> int:
    """Return how many tokens all of them begin with."""
    starts = np.stack([sequence[:at_most] for sequence in sequences])
    return int((starts == starts[0]).all(0).cumprod().sum())


def for_classifier(ids: np.ndarray, pad_token: int | None) -> Tokens:
    """Mark the last token that is not padding, which a classifier reads even where padding is also the end token.

    The engine gives each marked token the output of the position before it, so a marked filler follows that one.
    """
    end = int(np.flatnonzero(ids != pad_token).max(initial=0)) + 1
    return Tokens(np.append(ids[:end], np.int32(0)), np.arange(end + 1) == end)

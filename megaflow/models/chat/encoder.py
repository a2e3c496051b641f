"""Rendered text as token ids, with the tokens that the model is to produce marked."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from megaflow.errors import UserError
from megaflow.models.chat.conversation import ChatExchange, Dialogue, Passage, Text, Tokens, common_length

MOST_CHARACTERS = 4_000_000  # about a million tokens
# No token reaches across this, and it is no part of the text. Unicode keeps the two characters for such uses.
SEAM = "\ufdd0\ufdd1"
_ESCAPED_SEAM = json.dumps(SEAM)[1:-1]


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._bos = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
        added = tokenizer.added_tokens_decoder
        self.added_tokens = {token.content: number for number, token in added.items() if token.content.strip()}
        self.special_tokens = {token.content for token in added.values() if token.special} & set(self.added_tokens)
        # These are found in the raw text, whatever stands beside them, and each side is then tokenised alone.
        self._divider = any_of(
            token.content for token in added.values() if token.special and not (token.normalized or token.single_word)
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the texts' ids, with no token added."""
        encoded = self._encode(texts)
        for index, text in enumerate(texts):
            if _has_seam(text):
                first, *others = text.replace(_ESCAPED_SEAM, SEAM).split(SEAM)
                encoded[index] = self._encode([first])[0] + [token for rest in others for token in self._after(rest)]
        return encoded

    def following(self, end: str, text: str) -> list[int]:
        """Return the ids of text that follows a sampled turn, which closed with the stop token `end` or with none."""
        return self.encode([end + text])[0][1:] if end in self.added_tokens else self.encode([SEAM + text])[0]

    def prompt_ids(self, prompts: Sequence[Passage]) -> list[list[int]]:
        encoded = self._encode_opening_once([prompt.prompt for prompt in prompts])
        return [self._with_bos(ids, prompt) for ids, prompt in zip(encoded, prompts, strict=True)]

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        """Return each text's ids and mask. The tokenizer is called once, for all of them."""
        encoded = iter(self.encode([part for text in texts for part in _parts(text)]))
        return [
            self._dialogue(text, encoded) if isinstance(text, Dialogue) else self._passage(text, encoded)
            for text in texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _encode_opening_once(self, texts: Sequence[str]) -> list[list[int]]:
        """Return what `encode` does, without tokenising the texts' shared system prompt and tools for each of them."""
        divider = self._last_shared_divider(texts)
        if not divider:
            return self.encode(texts)
        (first,) = self.encode(texts[:1])
        rests = self.encode([text[divider.start() :] for text in texts])
        opening = first[: len(first) - len(rests[0])]
        if rests[0][:1] != [self.added_tokens.get(divider[0])] or opening + rests[0] != first:
            return self.encode(texts)
        return [opening + rest for rest in rests]

    def _last_shared_divider(self, texts: Sequence[str]) -> re.Match[str] | None:
        """Return the last special token before the texts differ, if what follows it cannot change what comes before."""
        if len(texts) < 2 or not self.tokenizer.is_fast:
            return None
        first, last = min(texts), max(texts)  # the others sort between these, so they open alike at least as far
        shared = first[: common_length(first, last)]
        dividers = list(self._divider.finditer(shared))
        if not dividers or _has_seam(shared):
            return None
        divider = dividers[-1]
        is_in_longer_token = any(divider[0] in token and divider[0] != token for token in self.added_tokens)
        return None if is_in_longer_token else divider

    def _passage(self, passage: Passage, encoded: Iterator[list[int]]) -> Tokens:
        prompt = self._with_bos(next(encoded), passage)
        whole = self._with_bos(next(encoded), passage)
        shared = common_length(prompt, whole)
        start = shared
        if shared < len(prompt):  # the response changes how the prompt's end is tokenised
            prompts_end = self.decode(prompt[shared:])
            while start < len(whole) and prompts_end.startswith(self.decode(whole[shared : start + 1])):
                start += 1
        first_trained = max(start, 1)  # nothing comes before the first token to predict it from
        return Tokens(np.array(whole, dtype=np.int32), np.arange(len(whole)) >= first_trained)

    def _dialogue(self, dialogue: Dialogue, encoded: Iterator[list[int]]) -> Tokens:
        ids: list[int] = []
        is_trained: list[bool] = []
        for exchange in dialogue.exchanges:
            given = next(encoded)
            trained = self._turn(exchange, given, next(encoded)) if exchange.trained else []
            given = given[1:] if ids else given  # the last turn's end was there only as context
            ids += given + trained
            is_trained += [False] * len(given) + [True] * len(trained)
        return Tokens(np.array(ids, dtype=np.int32), np.array(is_trained, dtype=bool))

    def _turn(self, exchange: ChatExchange, given: list[int], whole: list[int]) -> list[int]:
        """Return a turn's ids. Sampling cannot change the prompt's last token, so neither does training."""
        trained = whole[len(given) :] if whole[: len(given)] == given else self._after(exchange.trained)
        if trained[-1:] != [self.added_tokens[exchange.end]]:
            raise UserError(f"the tokenizer does not make one token of the turn's end, {exchange.end}")
        return trained

    def _after(self, text: str) -> list[int]:
        """Return the ids of text that goes on from other text, without the space that some tokenizers put first."""
        (word,) = self._encode(["a"])
        for context in "", self.tokenizer.eos_token or "", "\n", "0", "a":
            before, both = self._encode([context, context + text])
            ids = both[len(before) :]
            if both[: len(before)] == before and self.decode(word + ids) == self.decode(word) + text:
                return ids
        return self._encode([text])[0]  # the tokenizer changes this text wherever it stands

    def _with_bos(self, ids: list[int], passage: Passage) -> list[int]:
        """Give plain text the tokenizer's BOS, unless it starts with one. A chat template writes its own."""
        return ids if passage.is_templated or ids[:1] == self._bos else self._bos + ids

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        if self.tokenizer.is_fast:  # transformers' own call also works out offsets and masks
            encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        return list(self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])


def _has_seam(text: str) -> bool:
    return SEAM in text or _ESCAPED_SEAM in text


def _parts(text: Text) -> Iterator[str]:
    """Yield what has to be encoded for a text: each given part alone, and then with the trained part after it."""
    if isinstance(text, Passage):
        yield text.prompt
        yield text.prompt + text.response
        return
    last_end = ""
    for exchange in text.exchanges:
        yield last_end + exchange.given
        if exchange.trained:
            yield last_end + exchange.given + exchange.trained
        last_end = exchange.end


def check_text(text: str) -> None:
    """Refuse text that a tokenizer cannot take."""
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"the text has {len(text):,} characters, over the limit of {MOST_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text has half of a Unicode character, {text[error.start]!r}") from None


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that finds these tokens, the longest first. With no tokens it finds nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")

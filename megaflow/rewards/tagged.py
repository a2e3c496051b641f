"""Sampled responses as the built-in scorers read them: with every tag that says where the reasoning is."""

from typing import Any

from megaflow.batch import Batch
from megaflow.rewards.markers import is_reasoning_tag, opened_reasoning

_PROMPTS_LAST_TOKENS = 32


class TaggedResponses:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._skipped = {number for number, text in special.items() if not is_reasoning_tag(text)}
        self._has_special_tags = len(self._skipped) < len(special)

    def texts(self, batch: Batch, decoded: list[str]) -> list[str]:
        """Return the `decoded` responses with the tags that are special tokens, and with one that the prompt opened.

        Otherwise reasoning that the length limit cut off would pass for an answer.
        """
        if self._has_special_tags:
            kept = [[token for token in row if token not in self._skipped] for row in batch["responses"].tolist()]
            decoded = self._tokenizer.batch_decode(kept)
        ends = self._tokenizer.batch_decode([row[-_PROMPTS_LAST_TOKENS:].tolist() for row in batch["prompts"].rows()])
        return [opened_reasoning(end) + text for end, text in zip(ends, decoded, strict=True)]

"""Rows in verl's format as token ids. Training and validation share this one way of rendering a prompt."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.data import DataConfig
from megaflow.data.files import Row, read_rows
from megaflow.errors import UserError


class Prompt(NamedTuple):
    tokens: np.ndarray
    origin: str
    question: str  # the last message, for people to read
    raw_prompt: Any  # the text or the messages
    data_source: str
    ground_truth: Any
    extra_info: Any


@dataclass
class Prompts:
    rows: list[Prompt] = field(default_factory=list)
    dropped: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def longest(self) -> int:
        return max(len(row.tokens) for row in self.rows)

    def check_tokens(self, vocab: int) -> None:
        if unknown := next((row for row in self.rows if row.tokens.max() >= vocab), None):
            raise UserError(f"{unknown.origin}: the prompt has a token that the tokenizer knows but the model does not")

    def batch(self, indices: Iterable[int]) -> Batch:
        indices = list(indices)
        chosen = [self.rows[index] for index in indices]
        tokens = [prompt.tokens for prompt in chosen]
        return Batch(
            prompts=Ragged(torch.from_numpy(np.concatenate(tokens)), [len(row) for row in tokens]),
            row=torch.tensor(indices),
            **{name: [getattr(prompt, name) for prompt in chosen] for name in Prompt._fields[1:]},
        )


def load_prompts(key: str, patterns: Any, tokenizer: Any, config: DataConfig) -> Prompts:
    prompts = Prompts()
    for rows in itertools.batched(read_rows(key, patterns), 1024):
        for row, tokens in zip(rows, _tokenize(rows, tokenizer, config.prompt_key), strict=True):
            if not tokens:
                raise UserError(f"{row.origin}: the prompt has no tokens")
            if len(tokens) <= config.max_prompt_length:
                prompts.rows.append(_prompt(row, tokens, config))
            elif config.filter_overlong_prompts:
                prompts.dropped += 1
            else:
                raise UserError(
                    f"{row.origin}: the prompt has {len(tokens)} tokens after templating, over "
                    f"data.max_prompt_length={config.max_prompt_length}; "
                    "raise that, or set data.filter_overlong_prompts=true"
                )
    if not prompts:
        reason = f" within data.max_prompt_length={config.max_prompt_length}" if prompts.dropped else ""
        raise UserError(f"{key}: {patterns} has no rows{reason}")
    return prompts


def _tokenize(rows: tuple[Row, ...], tokenizer: Any, prompt_key: str) -> list[list[int]]:
    texts = [_render(row, tokenizer, prompt_key) for row in rows]
    # A chat template writes its own BOS. Plain text gets the tokenizer's, unless it already starts with one.
    tokens = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    bos = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    is_plain = [isinstance(row.columns[prompt_key], str) for row in rows]
    return [bos + ids if plain and ids[:1] != bos else ids for ids, plain in zip(tokens, is_plain, strict=True)]


def _render(row: Row, tokenizer: Any, prompt_key: str) -> str:
    if prompt_key not in row.columns:
        raise UserError(
            f"{row.origin}: there is no column {prompt_key!r}, only {', '.join(map(repr, row.columns))}; "
            "name the prompt's column with data.prompt_key"
        )
    prompt = row.columns[prompt_key]
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise UserError(
            f"{row.origin}: column {prompt_key!r} should be text or a list of messages with a role and a text "
            f"content, not {prompt!r:.80}"
        )
    if not tokenizer.chat_template:
        raise UserError(f"{row.origin}: the model has no chat template, so prompts must be plain text")
    try:
        return str(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False))
    except jinja2.TemplateError as error:
        raise UserError(f"{row.origin}: the model's chat template refuses this prompt: {error}") from None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))


def _prompt(row: Row, tokens: list[int], config: DataConfig) -> Prompt:
    reward_model = row.columns.get("reward_model") or {}
    if not isinstance(reward_model, dict):
        raise UserError(f"{row.origin}: column 'reward_model' should hold a 'ground_truth', not {reward_model!r:.40}")
    prompt = row.columns[config.prompt_key]
    return Prompt(
        tokens=np.array(tokens, dtype=np.int32),
        origin=row.origin,
        question=prompt if isinstance(prompt, str) else prompt[-1]["content"],
        raw_prompt=prompt,
        data_source=str(row.columns.get(config.reward_fn_key) or "unknown").strip(),
        ground_truth=reward_model.get("ground_truth"),
        extra_info=row.columns.get("extra_info") or {},
    )

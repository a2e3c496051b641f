"""A prompt's token ids. Training, validation, generation and evaluation share this one way of rendering it."""

from collections.abc import Sequence
from typing import Any

import jinja2

from megaflow.config.schema.data import DataConfig
from megaflow.data.fields import prompt_of
from megaflow.data.files import Row
from megaflow.errors import UserError

# Arguments of apply_chat_template that transformers reads itself: those that shape the text, and those that we set.
_UNDERSTOOD = ("chat_template", "continue_final_message")
_RESERVED = ("tokenize", "conversation", "messages")


def check_template_arguments(tokenizer: Any, config: DataConfig) -> None:
    arguments = config.apply_chat_template_kwargs
    template = str(arguments.get("chat_template") or tokenizer.chat_template)
    for name in arguments:
        if name in _RESERVED:
            raise UserError(f"data.apply_chat_template_kwargs.{name} cannot be set")
        if name not in _UNDERSTOOD and name not in template:
            raise UserError(f"data.apply_chat_template_kwargs.{name} is not read by the model's chat template")


def leading_bos(tokenizer: Any) -> list[int]:
    """Return the BOS that the tokenizer puts before plain text, if it puts one."""
    return [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]


def tokenize_prompts(rows: Sequence[Row], tokenizer: Any, config: DataConfig) -> list[list[int]]:
    prompts = [prompt_of(row, config) for row in rows]
    texts = [_render(row, prompt, tokenizer, config) for row, prompt in zip(rows, prompts, strict=True)]
    # A chat template writes its own BOS. Plain text gets the tokenizer's, unless it already starts with one.
    bos = leading_bos(tokenizer)
    return [
        bos + ids if isinstance(prompt, str) and ids[:1] != bos else ids
        for prompt, ids in zip(prompts, tokenize(texts, [row.origin for row in rows], tokenizer), strict=True)
    ]


def tokenize(texts: list[str], origins: Sequence[str], tokenizer: Any) -> list[list[int]]:
    """Return the texts' ids, without special tokens."""
    for text, origin in zip(texts, origins, strict=True):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{origin}: the text has half of a Unicode character, {text[error.start]!r}") from None
    return list(tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])


def _render(row: Row, prompt: str | list[dict[str, Any]], tokenizer: Any, config: DataConfig) -> str:
    if isinstance(prompt, str):
        return prompt
    arguments = config.apply_chat_template_kwargs
    if not tokenizer.chat_template and "chat_template" not in arguments:
        raise UserError(f"{row.origin}: the model has no chat template, so prompts must be plain text")
    opens_a_turn = {"add_generation_prompt": not arguments.get("continue_final_message")}
    try:
        return str(tokenizer.apply_chat_template(prompt, tokenize=False, **opens_a_turn | arguments))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise UserError(f"{row.origin}: the model's chat template refuses this prompt: {error}") from None

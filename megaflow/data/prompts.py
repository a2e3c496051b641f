"""Rows in verl's format with their prompts' token ids, packed so that a million take little more than their file."""

import hashlib
import pickle
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.data import DataConfig
from megaflow.data.fields import extra_info_of, named, prompt_of, read_prompt, read_reward_columns, source_of, truth_of
from megaflow.data.files import ALL_ROWS, Row, RowLimit, map_blocks, read_rows
from megaflow.data.read.columns import Columns, Findings
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer

_BLOCK_ROWS = 1024


class Prompt(NamedTuple):
    tokens: np.ndarray
    origin: str
    question: str  # the last message, for people to read
    raw_prompt: Any  # the text or the messages
    data_source: str
    ground_truth: Any
    extra_info: Any
    columns: dict[str, Any]  # the whole row


class _Packed(NamedTuple):
    tokens: bytes
    row: bytes
    is_truncated: bool


class Prompts:
    """The rows that are sampled from. An index gives a `Prompt`."""

    def __init__(self, config: DataConfig) -> None:
        self.dropped = self.truncated = 0
        self.findings = Findings()
        self._config = config
        # Each row's tokens, and its pickled columns, end to end.
        self._tokens = array("i")
        self._token_starts = array("q", [0])
        self._rows = bytearray()
        self._row_starts = array("q", [0])

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, index: int) -> Prompt:
        row = self.row(index)
        config = self._config
        prompt = prompt_of(row, config)
        return Prompt(
            tokens=np.array(self._tokens[self._token_starts[index] : self._token_starts[index + 1]]),
            origin=row.origin,
            question=prompt if isinstance(prompt, str) else prompt[-1]["content"],
            raw_prompt=prompt,
            data_source=source_of(row, config),
            ground_truth=truth_of(row, config),
            extra_info=extra_info_of(row, config),
            columns=row.columns,
        )

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._token_starts)

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def sources(self) -> list[str]:
        """Return each row's data source."""
        return [sys.intern(source_of(self.row(index), self._config)) for index in range(len(self))]

    def row(self, index: int) -> Row:
        return Row(*pickle.loads(self._rows[self._row_starts[index] : self._row_starts[index + 1]]))

    def digest(self) -> str:
        """Return a checksum of the prompts' tokens and their order."""
        digest = hashlib.blake2b(self._tokens, digest_size=16)
        digest.update(self._token_starts)
        return digest.hexdigest()

    def check_tokens(self, vocab: int) -> None:
        if (tokens := np.asarray(self._tokens)).max() >= vocab:
            origin = self.row(int(np.searchsorted(self._token_starts, tokens.argmax(), "right")) - 1).origin
            raise UserError(f"{origin}: the prompt has a token that the tokenizer knows but the model does not")

    def batch(self, indices: Iterable[int]) -> Batch:
        indices = list(indices)
        chosen = [self[index] for index in indices]
        tokens = [prompt.tokens for prompt in chosen]
        return Batch(
            prompts=Ragged(torch.from_numpy(np.concatenate(tokens)), [len(row) for row in tokens]),
            row=torch.tensor(indices),
            **{name: [getattr(prompt, name) for prompt in chosen] for name in Prompt._fields[1:]},
        )

    def notices(self, key: str) -> Iterator[str]:
        for verb, count in ("dropped", self.dropped), ("truncated", self.truncated):
            if count:
                yield f"{key}: {verb} {count} prompt(s) over data.max_prompt_length={self._config.max_prompt_length}"

    def _add(self, packed: _Packed | None) -> None:
        if packed is None:
            self.dropped += 1
            return
        self.truncated += packed.is_truncated
        self._tokens.frombytes(packed.tokens)
        self._token_starts.append(len(self._tokens))
        self._rows += packed.row
        self._row_starts.append(len(self._rows))


def load_prompts(
    key: str, patterns: Any, renderer: Renderer, config: DataConfig, limit: RowLimit = ALL_ROWS
) -> Prompts:
    prompts = prompts_of(limit.kept(read_rows(key, patterns, config, has_truths=True)), renderer, config)
    if not prompts:
        reason = f" within data.max_prompt_length={config.max_prompt_length}" if prompts.dropped else ""
        raise UserError(f"{key}: {patterns} has no rows{reason}")
    return prompts


def prompts_of(rows: Iterable[Row], renderer: Renderer, config: DataConfig) -> Prompts:
    prompts = Prompts(config)
    for block, findings in map_blocks(partial(_pack, renderer=renderer, config=config), rows, _BLOCK_ROWS):
        prompts.findings.merge(findings)
        for packed in block:
            prompts._add(packed)
    return prompts


def tokenize_prompts(rows: Sequence[Row], renderer: Renderer, config: DataConfig) -> tuple[list[list[int]], Findings]:
    """Return the prompts' ids. Training, validation, generation and evaluation all get theirs here."""
    findings = Findings()
    texts = []
    for row in rows:
        columns = Columns(row.columns, config)
        with named(row):
            prompt = read_prompt(columns)
            if isinstance(prompt, str):
                texts.append(renderer.plain_prompt(prompt))
            else:
                texts.append(renderer.prompt(columns.conversation(prompt)))
        read_reward_columns(columns)
        findings.add(row.origin, columns, texts[-1].is_templated)
    return renderer.encoder.prompt_ids(texts), findings


def _pack(rows: Sequence[Row], renderer: Renderer, config: DataConfig) -> tuple[list[_Packed | None], Findings]:
    """Tokenise and pack each row. One that is dropped becomes None."""
    packed: list[_Packed | None] = []
    tokenized, findings = tokenize_prompts(rows, renderer, config)
    for row, tokens in zip(rows, tokenized, strict=True):
        source_of(row, config), truth_of(row, config), extra_info_of(row, config)  # so that a bad column is refused now
        if not tokens:
            raise UserError(f"{row.origin}: the prompt has no tokens")
        is_overlong = len(tokens) > config.max_prompt_length
        if is_overlong and config.filter_overlong_prompts:
            packed.append(None)
        else:
            kept = _truncated(row, tokens, config) if is_overlong else tokens
            packed.append(_Packed(array("i", kept).tobytes(), pickle.dumps(tuple(row)), is_overlong))
    return packed, findings


def _truncated(row: Row, tokens: list[int], config: DataConfig) -> list[int]:
    limit = config.max_prompt_length
    if config.truncation == "error":
        raise UserError(
            f"{row.origin}: the prompt has {len(tokens)} tokens after templating, over data.max_prompt_length={limit}; "
            "raise that, or set data.filter_overlong_prompts=true or data.truncation"
        )
    head = {"left": 0, "middle": limit // 2, "right": limit}[config.truncation]
    return tokens[:head] + tokens[len(tokens) - (limit - head) :]

"""Examples for the flows that do not sample: conversations, pairs and labelled responses, as token ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.data import DataConfig
from megaflow.data.fields import named, source_of, text_in_column
from megaflow.data.files import ALL_ROWS, Row, RowLimit, map_blocks, read_rows
from megaflow.data.layouts import Draft, RowReader
from megaflow.data.read.columns import Columns, Findings
from megaflow.errors import UserError
from megaflow.models.chat.conversation import Dialogue, Tokens
from megaflow.models.chat.renderer import Renderer

_BLOCK_ROWS = 128


class Reply(NamedTuple):
    """One row of a batch."""

    prompt: np.ndarray
    response: np.ndarray
    mask: np.ndarray


class Example(NamedTuple):
    origin: str
    replies: list[Reply]
    is_pair: bool
    label: bool | None
    teacher_key: str | None = None  # by which one of several teachers is chosen
    source: str = ""  # only for a mix


class ClassifierInput(NamedTuple):
    """Asks for the one position that a sequence classifier reads, instead of the responses' tokens."""

    pad_token: int | None


@dataclass
class Examples:
    rows: list[Example] = field(default_factory=list)
    dropped: int = 0
    truncated: int = 0
    findings: Findings = field(default_factory=Findings)

    def __len__(self) -> int:
        return len(self.rows)

    def extend(self, later: "Examples") -> None:
        self.rows += later.rows
        self.dropped += later.dropped
        self.truncated += later.truncated
        self.findings.merge(later.findings)

    def notices(self, key: str, max_length: int) -> Iterator[str]:
        for verb, count in ("dropped", self.dropped), ("truncated", self.truncated):
            if count:
                yield f"{key}: {verb} {count} example(s) over data.max_length={max_length}"

    @property
    def lengths(self) -> list[int]:
        return [max(len(reply.prompt) + len(reply.response) for reply in row.replies) for row in self.rows]

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    def sources(self) -> list[str]:
        return [row.source for row in self.rows]

    def largest_unit(self, share_prompts: bool) -> int:
        """Return the most tokens that one micro-batch has to hold, which for pairs is both responses."""
        pairs = (row.replies for row in self.rows if row.is_pair)
        sizes = (len(a.prompt) * (1 if share_prompts else 2) + len(a.response) + len(b.response) for a, b in pairs)
        return max(sizes, default=self.longest)

    def check_tokens(self, vocab: int) -> None:
        for row in self.rows:
            if any(max(reply.prompt.max(), reply.response.max()) >= vocab for reply in row.replies):
                raise UserError(f"{row.origin} has a token that the tokenizer knows but the model does not")

    def batch(self, indices: Iterable[int]) -> Batch:
        """Return the examples as a batch. An example's rows are consecutive, and share a `group`."""
        chosen = [self.rows[index] for index in indices]
        batch = replies_batch([reply for example in chosen for reply in example.replies]).join(
            group=torch.tensor([group for group, example in enumerate(chosen) for _ in example.replies])
        )
        if chosen[0].teacher_key is not None:
            batch = batch.join(teacher_key=[example.teacher_key for example in chosen for _ in example.replies])
        if chosen[0].is_pair:
            return batch.join(is_chosen=torch.tensor([True, False] * len(chosen)))
        return batch if chosen[0].label is None else batch.join(label=torch.tensor([row.label for row in chosen]))


def replies_batch(replies: Sequence[Reply]) -> Batch:
    prompts, responses, masks = (
        Ragged(torch.from_numpy(np.concatenate(rows)), [len(row) for row in rows])
        for rows in zip(*replies, strict=True)
    )
    return Batch(prompts=prompts, responses=responses, response_mask=masks)


def with_one_prompt(sequences: Sequence[Tokens]) -> list[Reply]:
    """Split sequences into one prompt and their responses.

    The prompt is what all of them start with, up to the first trained token.
    """
    first_trained = min(int(tokens.is_trained.argmax()) for tokens in sequences)
    openings = np.stack([tokens.ids[:first_trained] for tokens in sequences])
    start = int((openings == openings[0]).all(0).cumprod().sum())
    return [Reply(sequences[0].ids[:start], tokens.ids[start:], tokens.is_trained[start:]) for tokens in sequences]


def for_classifier(ids: np.ndarray, pad_token: int | None) -> Tokens:
    """Mark the last token that is not padding, which a classifier reads even where padding is also the end token.

    The engine gives each marked token the output of the position before it, so a marked filler follows that one.
    """
    end = int(np.flatnonzero(ids != pad_token).max(initial=0)) + 1
    return Tokens(np.append(ids[:end], np.int32(0)), np.arange(end + 1) == end)


def load_examples(
    key: str,
    patterns: Any,
    kind: str,
    renderer: Renderer,
    config: DataConfig,
    classifier: ClassifierInput | None = None,
    teacher_column: str | None = None,
    limit: RowLimit = ALL_ROWS,
) -> Examples:
    """Read a flow's examples. Their `kind` is `conversations`, `pairs` or `labelled`."""
    examples = Examples()
    read = partial(
        examples_of, kind=kind, renderer=renderer, config=config, classifier=classifier, teacher_column=teacher_column
    )
    for block in map_blocks(read, limit.kept(read_rows(key, patterns, config)), _BLOCK_ROWS):
        examples.extend(block)
    if not examples:
        reason = f" within data.max_length={config.max_length}" if examples.dropped else ""
        raise UserError(f"{key}: {patterns} has no rows{reason}")
    return examples


def examples_of(
    rows: Sequence[Row],
    kind: str,
    renderer: Renderer,
    config: DataConfig,
    classifier: ClassifierInput | None,
    teacher_column: str | None = None,
) -> Examples:
    examples = Examples()
    reader = RowReader(renderer, config, is_for_classifier=classifier is not None)
    read = {"conversations": reader.conversations, "pairs": reader.pairs, "labelled": reader.labelled}[kind]
    for row in rows:
        columns = Columns(row.columns, config)
        with named(row):
            columns.check_text_only()
            drafts = list(read(columns))
            tokenized = [renderer.encoder.tokenize(draft.texts) for draft in drafts]
        source = source_of(row, config) if config.source_weights else ""
        if source:
            columns.get(config.data_source_key or config.reward_fn_key)  # so that it counts as read
        text = drafts[0].texts[0]
        examples.findings.add(row.origin, columns, isinstance(text, Dialogue) or text.is_templated)
        teacher_key = text_in_column(row, teacher_column, config) if teacher_column else None
        for draft, sequences in zip(drafts, tokenized, strict=True):
            if (replies := _kept_replies(examples, row.origin, draft, sequences, config, classifier)) is not None:
                examples.rows.append(Example(row.origin, replies, draft.is_pair, draft.label, teacher_key, source))
    return examples


def _kept_replies(
    examples: Examples,
    origin: str,
    draft: Draft,
    sequences: list[Tokens],
    config: DataConfig,
    classifier: ClassifierInput | None,
) -> list[Reply] | None:
    """Return an example's replies, or None if it is dropped. `examples` counts what is dropped or truncated."""
    length = max(len(tokens.ids) for tokens in sequences)
    is_overlong = length > config.max_length
    if is_overlong and config.filter_overlong_prompts:
        examples.dropped += 1
        return None
    if is_overlong and config.truncation == "error":
        raise UserError(
            f"{origin} has {length} tokens after templating, over data.max_length={config.max_length}; raise "
            "that, or set data.filter_overlong_prompts=true or data.truncation"
        )
    examples.truncated += is_overlong
    units = [sequences] if draft.is_pair else [[tokens] for tokens in sequences]
    return [reply for unit in units for reply in _replies(origin, unit, config, classifier)]


def _replies(origin: str, unit: list[Tokens], config: DataConfig, classifier: ClassifierInput | None) -> list[Reply]:
    if not all(tokens.is_trained.any() for tokens in unit) or not len((replies := with_one_prompt(unit))[0].prompt):
        raise UserError(f"{origin}: the prompt or the response has no tokens")
    replies = _truncated(replies, config)
    if not all(reply.mask.any() for reply in replies):
        raise UserError(
            f"{origin}: nothing of the response is left within data.max_length={config.max_length}; raise that, or set "
            "data.truncation=left or data.filter_overlong_prompts=true"
        )
    if classifier is None:
        return replies
    wholes = (np.concatenate([reply.prompt, reply.response]) for reply in replies)
    return with_one_prompt([for_classifier(whole, classifier.pad_token) for whole in wholes])


def _truncated(replies: list[Reply], config: DataConfig) -> list[Reply]:
    """`left` and `middle` cut the prompt, down to one token. What is still too long is cut from the right."""
    prompt = replies[0].prompt
    kept = max(config.max_length - max(len(reply.response) for reply in replies), 1)
    if kept < len(prompt) and config.truncation != "right":
        head = kept // 2 if config.truncation == "middle" else 0
        prompt = np.concatenate([prompt[:head], prompt[head - kept :]])
    room = max(config.max_length - len(prompt), 0)
    return [Reply(prompt, reply.response[:room], reply.mask[:room]) for reply in replies]


def mismatched(batch: Batch, max_length: int) -> Batch:
    """Pair each prompt with the response of the next row that has another prompt, if any has, cut to fit."""
    prompts = batch["prompts"].tolist()
    count = len(batch)
    laters = [(later % count for later in range(row + 1, row + count)) for row in range(count)]
    others = batch.select(
        next((o for o in later if prompts[o] != prompts[row]), row) for row, later in enumerate(laters)
    )
    rows = zip(batch["prompts"].rows(), others["responses"].rows(), others["response_mask"].rows(), strict=True)
    rooms = [max_length - length for length in batch["prompts"].lengths]
    return replies_batch(
        [Reply(p.numpy(), r[:n].numpy(), m[:n].numpy()) for (p, r, m), n in zip(rows, rooms, strict=True)]
    )

"""The first rows of a run's data, decoded from the very ids that the model would get."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megaflow.config.schema import Config
from megaflow.data.examples import ClassifierInput, Example, Examples, examples_of
from megaflow.data.files import Row, read_rows
from megaflow.data.prompts import prompts_of
from megaflow.errors import UserError
from megaflow.models.chat.encoder import Encoder
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.models.tokenizer import load_renderer, load_tokenizer
from megaflow.preflight.flow import load_flow
from megaflow.preflight.models import with_adapters, with_pad_token
from megaflow.roles.specs import FrozenModel, TrainedModel

_CONTEXT_TOKENS = 8  # a tokenizer may decode a token differently at the start of a text


class Stretch(NamedTuple):
    text: str
    is_trained: bool


class ShownSequence(NamedTuple):
    row: int  # among the file's rows, from 0
    title: str
    tokens: int
    stretches: list[Stretch]

    def as_json(self) -> dict[str, object]:
        trained = [stretch.text for stretch in self.stretches if stretch.is_trained]
        return {"row": self.row, "text": "".join(stretch.text for stretch in self.stretches), "trained": trained}


def first_rows(config: Config, count: int) -> tuple[list[ShownSequence], list[str]]:
    """Return the first `count` rows as text, and notes on them. Only the model's config and tokenizer are read."""
    key = "data.path" if config.data.path and not config.data.train_files else "data.train_files"
    files = config.data.train_files or config.data.path
    if not config.model.path or not files:
        raise UserError("a preview needs model.path, for the tokenizer, and data.train_files")
    flow = load_flow(config)
    actor = flow.roles_for(config)["actor"]
    head = actor.head if isinstance(actor, FrozenModel) else "language"
    model = Model.find(config.model.path, head, needs_weights=False)
    if isinstance(actor, TrainedModel) and config.model.lora.adapter_path:  # it may bring a template
        model = with_adapters(model, actor, config, needs_weights=False)
    tokenizer = load_tokenizer(model, "model.path", config.model.trust_remote_code)
    renderer = load_renderer(config, model, tokenizer)
    rows = list(itertools.islice(read_rows(key, files, config.data, has_truths=flow.data == "prompts"), count))
    if not rows:
        raise UserError(f"{key}: {files} has no rows")
    if flow.data == "prompts":
        return _of_prompts(key, rows, renderer, config)
    classifier = ClassifierInput(with_pad_token(model, tokenizer).pad_token) if head == "value" else None
    examples = Examples()
    sequences: list[ShownSequence] = []
    for index, row in enumerate(rows):
        of_row = examples_of([row], flow.data, renderer, config.data, classifier)
        examples.extend(of_row)
        for example in of_row.rows:
            sequences += _of_example(index, example, renderer.encoder, is_for_classifier=classifier is not None)
    return sequences, [*examples.notices(key, config.data.max_length), *examples.findings.lines(key)]


def _of_prompts(key: str, rows: list[Row], renderer: Renderer, config: Config) -> tuple[list[ShownSequence], list[str]]:
    prompts = prompts_of(rows, renderer, config.data)
    numbered = enumerate(row.origin for row in rows)
    sequences = []
    for prompt in prompts:
        index = next(index for index, origin in numbered if origin == prompt.origin)  # past any that were dropped
        stretch = Stretch(renderer.encoder.decode(prompt.tokens.tolist()), is_trained=False)
        sequences.append(ShownSequence(index, prompt.origin, len(prompt.tokens), [stretch]))
    return sequences, [*prompts.notices(key), *prompts.findings.lines(key)]


def _of_example(index: int, example: Example, encoder: Encoder, is_for_classifier: bool) -> Iterator[ShownSequence]:
    for number, reply in enumerate(example.replies):
        ids = np.concatenate([reply.prompt, reply.response]).tolist()
        is_trained = [False] * len(reply.prompt) + reply.mask.tolist()
        if is_for_classifier:  # the mark is on a filler, after the token at which the score is read
            ids = ids[:-1]
            is_trained = is_trained[1:]
        title = f"{example.origin}{_part(example, number)}"
        yield ShownSequence(index, title, len(ids), list(_stretches(encoder, ids, is_trained)))


def _part(example: Example, number: int) -> str:
    if example.is_pair:
        return ", rejected" if number else ", chosen"
    if example.label is not None:
        return ", desirable" if example.label else ", undesirable"
    return f", sequence {number + 1} of {len(example.replies)}" if len(example.replies) > 1 else ""


def _stretches(encoder: Encoder, ids: Sequence[int], is_trained: Sequence[bool]) -> Iterator[Stretch]:
    start = 0
    for flag, run in itertools.groupby(is_trained):
        end = start + len(list(run))
        context = max(start - _CONTEXT_TOKENS, 0)
        before = encoder.decode(ids[context:start])
        yield Stretch(encoder.decode(ids[context:end])[len(before) :], flag)
        start = end

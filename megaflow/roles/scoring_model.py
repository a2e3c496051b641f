"""A frozen sequence classifier that scores responses."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from megaflow.batch import Batch
from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Deployment
from megaflow.config.schema import Config
from megaflow.data.examples import Reply, for_classifier, replies_batch, with_one_prompt
from megaflow.data.read.columns import Columns
from megaflow.episode import Task
from megaflow.errors import RunError, UserError
from megaflow.models.chat.conversation import Conversation, Passage
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.roles.megatron import MegatronRole
from megaflow.roles.specs import ScoringModel


class ModelScore(NamedTuple):
    origin: str  # of the prompt
    score: float
    lost_its_start: bool  # to fit the model's context


def scored_text(renderer: Renderer, prompt: Any, row: Columns, response: str) -> Passage:
    """Render a conversation in the same way as the pairs that a reward model learns from."""
    if isinstance(prompt, str):
        return renderer.plain(prompt, response)
    if not renderer.has_template:
        return renderer.plain("".join(f"{message['content']}\n" for message in prompt), response)
    messages = [*prompt, {"role": "assistant", "content": response}]
    shown_tools = row.tools() if renderer.dialect.shows_tools else []
    return renderer.transcript(Conversation(messages, shown_tools, {}, set()), len(prompt))


class Classifier(MegatronRole):
    def __init__(
        self, spec: ScoringModel, deployment: Deployment, config: Config, model: Model, tokenizers: Mapping[str, Any]
    ) -> None:
        super().__init__(spec, deployment, config, model)
        self._data = config.data
        self._renderer = Renderer(tokenizers[spec.name], {})  # the template's arguments are for the actor's
        self._longest = min(self.max_tokens * self.layout.cp - 1, model.spec.max_length)

    def score(self, conversations: Future[list[tuple[Task, str]]], phase: str) -> Future[list[ModelScore]]:
        """Score each task's prompt with the response beside it, in the pool's next turn."""
        return self.submit(phase, Residence.WEIGHTS, lambda: self.score_now(conversations.result()))

    def score_now(self, conversations: list[tuple[Task, str]]) -> list[ModelScore]:
        """Score at once. The caller sees to it that the weights are on the devices."""
        if not conversations:
            return []
        origins = [task.origin for task, _ in conversations]
        rendered = [self._render(task, response) for task, response in conversations]
        wholes = [tokens.ids for tokens in self._renderer.encoder.tokenize(rendered)]
        scores = self._infer(self._batch_of(wholes, origins), self.max_tokens)["predictions"].sum().tolist()
        for origin, score in zip(origins, scores, strict=True):
            if not math.isfinite(score):
                raise RunError(f"the {self.name}'s score for {origin} is not finite")
        return list(map(ModelScore, origins, scores, [len(ids) > self._longest for ids in wholes]))

    def _render(self, task: Task, response: str) -> Passage:
        try:
            return scored_text(self._renderer, task.raw_prompt, Columns(task.columns, self._data), response)
        except UserError as error:
            raise UserError(f"{task.origin}, for the {self.name}: {error}") from None

    def _batch_of(self, wholes: list[Any], origins: list[str]) -> Batch:
        """Return the sequences as rows, in which the responses to one prompt share its tokens."""
        sequences = [for_classifier(ids[-self._longest :], self.model.pad_token) for ids in wholes]
        replies: dict[int, Reply] = {}
        for rows in Batch(origin=origins).rows_by("origin"):
            shared = with_one_prompt([sequences[row] for row in rows])
            if not len(shared[0].prompt):  # cut at different places
                shared = [with_one_prompt([sequences[row]])[0] for row in rows]
            replies |= zip(rows, shared, strict=True)
        return replies_batch([replies[row] for row in range(len(sequences))])

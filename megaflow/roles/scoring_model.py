"""A frozen sequence classifier that scores responses."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from megaflow.batch import Batch
from megaflow.cluster.pools import Residence
from megaflow.config.schema import Config
from megaflow.data.columns import Columns
from megaflow.data.examples import Reply, for_classifier, replies_batch, with_one_prompt
from megaflow.errors import RunError, UserError
from megaflow.models.chat.conversation import Conversation, Passage
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.roles.megatron import MegatronRole
from megaflow.roles.role import Deployment
from megaflow.roles.specs import ScoringModel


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
        self._actor_tokenizer: Any = tokenizers.get("actor")  # `eval` has texts, and no actor
        self._renderer = Renderer(tokenizers[spec.name], {})  # the template's arguments are for the actor's
        self._longest = min(self.max_tokens * self.layout.cp - 1, model.spec.max_length)

    def score(self, source: Batch | Future[Batch], phase: str) -> Future[Batch]:
        """Return each response's `text`, its `score`, and whether the conversation `lost_its_start` to fit."""

        def score() -> Batch:
            batch = source.result() if isinstance(source, Future) else source
            texts = self._actor_tokenizer.batch_decode(batch["responses"].tolist(), skip_special_tokens=True)
            has_episodes = "own_words" in batch
            return self.score_texts(batch, batch["own_words"] if has_episodes else texts).join(text=texts)

        return self.submit(phase, Residence.WEIGHTS, score)

    def score_texts(self, batch: Batch, texts: list[str]) -> Batch:
        """Score at once. The caller sees to it that the weights are on the devices."""
        rows, is_cut = self._tokenize(batch, texts)
        scores = self._infer(rows, self.max_tokens)["predictions"].sum()
        if not scores.isfinite().all():
            raise RunError(f"the {self.name}'s score for {batch.where(~scores.isfinite())['origin'][0]} is not finite")
        return Batch(score=scores, text=texts, lost_its_start=is_cut)

    def _tokenize(self, batch: Batch, texts: list[str]) -> tuple[Batch, list[bool]]:
        rendered = []
        columns = batch["columns"] if "columns" in batch else [{}] * len(batch)
        for origin, prompt, values, text in zip(batch["origin"], batch["raw_prompt"], columns, texts, strict=True):
            try:
                rendered.append(scored_text(self._renderer, prompt, Columns(values, self._data), text))
            except UserError as error:
                raise UserError(f"{origin}, for the {self.name}: {error}") from None
        wholes = [tokens.ids for tokens in self._renderer.encoder.tokenize(rendered)]
        sequences = [for_classifier(ids[-self._longest :], self.model.pad_token) for ids in wholes]
        replies: dict[int, Reply] = {}
        for rows in batch.rows_by("row"):
            shared = with_one_prompt([sequences[row] for row in rows])
            if not len(shared[0].prompt):  # cut at different places
                shared = [with_one_prompt([sequences[row]])[0] for row in rows]
            replies |= zip(rows, shared, strict=True)
        return replies_batch([replies[row] for row in range(len(batch))]), [len(ids) > self._longest for ids in wholes]

"""The one pipeline by which a run scores episodes, for a section of the config such as `reward` or `cost`.

1. The rule scores each episode as it ends, unless its agent has scored it or it has failed.
2. A reward model's scores are mixed in, and the rewards of an agent's turns are added.
3. An episode that was cut off gets `truncated_score`, if that is set.
4. Failures get their rank, and those of the infrastructure are left out.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from megaflow.algorithms.failures import FAILURE, INFRASTRUCTURE, FailureBudget
from megaflow.batch import Batch, Ragged
from megaflow.cluster.pools import Residence
from megaflow.config.schema.roles import ScoreConfig
from megaflow.episode import Episode, Task, episodes_in
from megaflow.futures import finished, when_done
from megaflow.inference.judge import Judge
from megaflow.rewards.ranking import Ranking
from megaflow.rewards.verdicts import TOKEN_SCORES, Verdict
from megaflow.roles.rollout import Generation
from megaflow.roles.scoring_model import Classifier, ModelScore
from megaflow.scoring.agents import AgentScores
from megaflow.scoring.mixing import mixed_verdicts
from megaflow.scoring.rule import Rule, transcripts_of

type Source = Batch | Future[Batch]
type _ByRule = tuple[dict[int, Verdict], dict[int, str]]


class Scorer:
    """It has a `rule`, a `model` or both, and a `judge` if the rule calls one."""

    def __init__(
        self,
        section: str,
        keys: ScoreConfig,
        tokenizer: Any,
        rule: Rule | None,
        judge: Judge | None = None,
        model: Classifier | None = None,
    ) -> None:
        self._section = section
        self._keys = keys
        self._tokenizer = tokenizer
        self._rule = rule
        self._judge = judge
        self._model = model
        self._agents = AgentScores(section, keys, rule.function if rule else None)
        self._ranking = Ranking(section, keys)

    @property
    def scores_groups(self) -> bool:
        """Say whether a group can be scored as soon as it ends. A model may need the devices that are sampling."""
        needs_devices = self._model or (self._judge and not self._judge.has_own_pool)
        return not needs_devices and self._rule is not None and not self._rule.function.takes_whole_batch

    def score(self, source: Source, phase: str | None = None) -> Future[Batch]:
        """Return each row's final `score`, `text` and `verdict`, and `token_scores` if a manager gives them."""
        unranked = self.unranked(source, phase=phase or self._section)
        return when_done(self.ranked, source, unranked, phase != "testing")

    def unranked(self, source: Source, budget: FailureBudget | None = None, phase: str | None = None) -> Future[Batch]:
        """Do all but the ranking, which needs a whole batch to see the scale. Failures count against the `budget`."""
        by_rule: Future[_ByRule] = finished(({}, {}))
        if self._rule:
            by_rule = self._in_judges_turn(partial(self._by_rule, source, budget, phase))
        episodes = when_done(self._episodes, source)
        by_model: Future[list[ModelScore]] = finished([])
        if self._model:  # it is queued now, so that the pool's order does not depend on timing
            conversations = when_done(self._for_model, episodes)
            by_model = self._model.score(conversations, "testing" if phase == "testing" else self._model.name)
        return when_done(self._combined, source, episodes, by_rule, by_model)

    def ranked(self, batch: Batch, scored: Batch, is_for_training: bool = True) -> Batch:
        """Return the `scored` columns with the final scores, and with a new `response_mask` if a row is left out."""
        are_cut_off = batch.listed("truncated", False)
        verdicts = self._with_accuracy(scored["verdict"], are_cut_off)
        verdicts = self._ranking.ranked(verdicts, batch.listed("data_source", ""), are_cut_off, is_for_training)
        scores = _scores_of(verdicts)
        ranked = scored.join(score=scores, verdict=verdicts)
        if by_token := scored.get(TOKEN_SCORES):
            last_tokens = torch.tensor(by_token.lengths).cumsum(0) - 1
            changed = by_token.values.index_add(0, last_tokens, scores - scored["score"])
            ranked = ranked.join(token_scores=by_token.like(changed))
        is_kept = torch.tensor([verdict.get(FAILURE) != INFRASTRUCTURE for verdict in verdicts], dtype=torch.bool)
        mask = batch.get("response_mask")
        if mask is None or is_kept.all():
            return ranked
        return ranked.join(response_mask=mask.like(mask.values & mask.spread(is_kept)))

    def _episodes(self, batch: Batch) -> list[Episode]:
        """Return a batch's episodes. It fails if a flow has dropped a column that their scores depend on."""
        needed = list(self._rule.columns) if self._rule else []
        if self._model:
            needed += "origin", "raw_prompt"
        if self._keys.truncated_score is not None:
            needed.append("truncated")
        if batch.has_agents:
            needed += "episode_record", "truncated"
        batch.only(*needed)
        return episodes_in(batch)

    def _by_rule(self, source: Source, budget: FailureBudget | None, phase: str | None) -> _ByRule:
        assert self._rule
        arrivals: Iterable[list[Episode]]
        if isinstance(source, Generation):
            size = len(source.prompts.only(*self._rule.columns))
            arrivals = source.arrivals()
        else:
            episodes = self._episodes(source.result() if isinstance(source, Future) else source)
            size = len(episodes)
            arrivals = [episodes]
        asked = self._agents.left_to_reward(arrivals)
        return self._rule.score(asked, budget or FailureBudget(size), phase, is_whole=budget is None)

    def _left_to_reward(self, episodes: list[Episode]) -> list[Episode]:
        return [episode for some in self._agents.left_to_reward([episodes]) for episode in some]

    def _for_model(self, episodes: list[Episode]) -> list[tuple[Task, str]]:
        """Return each prompt with the model's own words, so that what a tool has said earns nothing."""
        asked = self._left_to_reward(episodes)
        pairs = zip(asked, transcripts_of(asked, self._tokenizer), strict=True)
        return [(episode.task, episode.record["own_words"] if episode.record else text) for episode, text in pairs]

    def _combined(self, batch: Batch, episodes: list[Episode], by_rule: _ByRule, by_model: list[ModelScore]) -> Batch:
        by_reward, texts = by_rule
        if self._model:
            ids = [episode.id for episode in self._left_to_reward(episodes)]
            of_rule = [by_reward[id_] for id_ in ids] if self._rule else []
            by_reward = dict(zip(ids, mixed_verdicts(self._keys, by_model, of_rule), strict=True))
        verdicts = self._agents.verdicts(episodes, by_reward)
        for episode, verdict in zip(episodes, verdicts, strict=True):
            if episode.is_truncated and self._keys.truncated_score is not None:
                _cut_off(verdict, self._keys.truncated_score)
            if episode.record:
                texts[episode.id] = episode.record["text"]
            elif episode.id not in texts:
                (texts[episode.id],) = transcripts_of([episode], self._tokenizer)
        by_token = [verdict.pop(TOKEN_SCORES, None) for verdict in verdicts]
        verdicts = self._with_accuracy(verdicts, [episode.is_truncated for episode in episodes])
        verdict_of = {episode.id: verdict for episode, verdict in zip(episodes, verdicts, strict=True)}
        ids = batch.episode_ids()
        in_rows = [verdict_of[id_] for id_ in ids]
        scored = Batch(score=_scores_of(in_rows), verdict=in_rows, text=[texts[id_] for id_ in ids])
        if batch.has_agents:  # a transcript's tokens are not those of the rows
            return scored.join(batch.only("episode"))
        if any(by_token):
            rows = map(_summing_to_score, by_token, verdicts, batch["responses"].lengths)
            return scored.join(token_scores=Ragged.of(list(rows), torch.float32))
        return scored

    def _with_accuracy(self, verdicts: list[Verdict], are_cut_off: list[bool]) -> list[Verdict]:
        """Count failed and cut-off episodes as wrong, or the accuracy would be that of the finished ones alone."""
        if not any("acc" in verdict for verdict in verdicts):
            return verdicts
        has_fixed_score = self._keys.truncated_score is not None
        return [
            {"acc": 0.0} | verdict if FAILURE in verdict or (is_cut_off and has_fixed_score) else verdict
            for verdict, is_cut_off in zip(verdicts, are_cut_off, strict=True)
        ]

    def _in_judges_turn(self, score: Callable[[], _ByRule]) -> Future[_ByRule]:
        """Begin the rule's work. If its judge shares a pool, that waits for the judge's turn there."""
        judge = self._judge
        if judge is None:
            return when_done(score)

        def checked() -> _ByRule:
            try:
                return score()
            finally:
                judge.check()

        if judge.has_own_pool:
            return when_done(checked)
        return judge.submit(judge.name, Residence.ALL, checked)


def _cut_off(verdict: Verdict, score: float) -> None:
    verdict["score"] = score
    verdict.pop(TOKEN_SCORES, None)
    verdict.update({name: wrong for name, wrong in (("acc", 0.0), ("pred", None)) if name in verdict})


def _summing_to_score(token_scores: list[float] | None, verdict: Verdict, length: int) -> list[float]:
    """Return a score for each token. The last one takes what the others leave of the verdict's."""
    earlier = (token_scores or [0.0] * length)[:-1]
    return [*earlier, verdict["score"] - sum(earlier)]


def _scores_of(verdicts: list[Verdict]) -> torch.Tensor:
    return torch.tensor([verdict["score"] for verdict in verdicts], dtype=torch.float32)

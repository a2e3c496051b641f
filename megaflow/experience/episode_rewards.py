"""Score episodes: each once, by what its agent returned or else by the configured reward, plus its turns' rewards."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from megaflow.algorithms.failures import FAILURE, UNFINISHED
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.roles import ScoreConfig
from megaflow.data.prefixes import common_length
from megaflow.errors import RunError, UserError
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.scoring import Cohort
from megaflow.rewards.verdicts import Verdict
from megaflow.roles.judge import JudgedReward
from megaflow.roles.mixed_rewards import ModelReward
from megaflow.roles.reward import Reward
from megaflow.roles.role import when_done
from megaflow.tracking.console import notice


class EpisodeReward:
    """It scores as a `Reward` does. Each of an episode's rows gets the episode's result."""

    def __init__(
        self, section: str, keys: ScoreConfig, scorer: Reward | JudgedReward | ModelReward, rule: RewardFunction | None
    ) -> None:
        self._is_reward = section == "reward"  # what an agent returns is no cost
        self._keys = keys
        self._scorer = scorer
        self._rule = rule
        self._has_noticed_cut_off = False

    def score(self, source: Batch | Future[Batch], phase: str | None = None) -> Future[Batch]:
        return when_done(self._score, source, partial(self._scorer.score, phase=phase))

    @property
    def scores_groups(self) -> bool:
        return self._scorer.scores_groups

    def score_group(self, group: Batch, cohort: Cohort) -> Future[Batch]:
        return when_done(self._score, group, partial(self._scorer.score_group, cohort=cohort))

    def _score(self, batch: Batch, by_scorer: Callable[[Batch], Future[Batch]]) -> Batch:
        if "episode_record" not in batch:  # a flow has sampled these from the rollout itself
            return by_scorer(batch).result()
        rows_of_episodes = batch.rows_by("episode")
        episodes = _as_scorers_read_them(batch, rows_of_episodes)
        failures = self._failures(episodes)
        verdicts = [self._without_scorer(episodes, index, failure) for index, failure in enumerate(failures)]
        left = [index for index, verdict in enumerate(verdicts) if verdict is None]
        if left:
            scored = by_scorer(episodes.select(left)).result()
            for index, verdict, score in zip(left, scored["verdict"], scored["score"].tolist(), strict=True):
                verdicts[index] = verdict | {"score": score}
        has_accuracy = any(verdict and "acc" in verdict for verdict in verdicts)
        by_row: dict[int, Verdict] = {}
        for index, (rows, found) in enumerate(zip(rows_of_episodes, verdicts, strict=True)):
            assert found is not None
            record = episodes["episode_record"][index]
            if self._is_reward and not self._has_fixed_score(episodes, index):
                found["score"] += sum(record["turn_rewards"])
            if has_accuracy and failures[index]:
                found.setdefault("acc", 0.0)  # or the accuracy would be that of the finished episodes alone
            by_row |= dict.fromkeys(rows, found)
        in_rows = [by_row[row] for row in range(len(batch))]
        return Batch(
            score=torch.tensor([verdict["score"] for verdict in in_rows], dtype=torch.float32),
            verdict=in_rows,
            text=[record["text"] for record in batch["episode_record"]],
            episode=batch["episode"],
        )

    def _has_fixed_score(self, episodes: Batch, index: int) -> bool:
        return self._keys.truncated_score is not None and bool(episodes["truncated"][index])

    def _failures(self, episodes: Batch) -> list[str | None]:
        """Return why each episode has no score, or None if it has one or the configured reward can give it one."""
        records = episodes["episode_record"]
        groups = episodes["group"].tolist() if "group" in episodes else [0] * len(episodes)
        scored_by_agent = {
            group for group, record in zip(groups, records, strict=True) if record["verdict"] or record["turn_rewards"]
        }
        failures = []
        for index, record in enumerate(records):
            failure = record.get("failure")
            is_cut_off_unpaid = episodes["truncated"][index] and not (record["verdict"] or record["turn_rewards"])
            if failure == UNFINISHED or (failure is None and is_cut_off_unpaid):
                # What the agent pays at the end is missing, and may have been a penalty.
                lacks_payment = groups[index] in scored_by_agent or not self._scorer_applies(episodes, index)
                failure = UNFINISHED if self._is_reward and lacks_payment else None
            failures.append(failure)
        return failures

    def _without_scorer(self, episodes: Batch, index: int, failure: str | None) -> Verdict | None:
        """Return an episode's verdict, or None if that is for the configured reward to give."""
        record = episodes["episode_record"][index]
        verdict: Verdict
        if failure:
            verdict = {"score": self._keys.failure_score or 0.0, FAILURE: failure}
        elif not self._is_reward or (record["verdict"] is None and self._scorer_applies(episodes, index)):
            return None
        else:
            verdict = dict(record["verdict"] or {"score": 0.0})
        if failure == UNFINISHED and self._keys.truncated_score is None:
            self._notice_cut_off()
        if self._rule and self._rule.overlong:
            self._rule.overlong.apply(verdict, record["tokens"])
        if self._has_fixed_score(episodes, index):
            verdict |= {"score": self._keys.truncated_score} | ({"acc": 0.0} if "acc" in verdict else {})
        return verdict

    def _notice_cut_off(self) -> None:
        if not self._has_noticed_cut_off:
            self._has_noticed_cut_off = True
            notice(
                "a limit ended an episode before its agent or environment did, so it ranks under those that finished. "
                "For another score, set reward.truncated_score, or end the episode yourself before the limit"
            )

    def _scorer_applies(self, episodes: Batch, index: int) -> bool:
        """Say whether the configured reward scores an episode whose agent has returned nothing."""
        if self._rule is None or not self._rule.is_optional:
            return True
        if episodes["episode_record"][index]["turn_rewards"]:
            return False
        try:
            self._rule.check_row(*(episodes[name][index] for name in ("origin", "data_source", "ground_truth")))
        except UserError as error:
            if episodes["truncated"][index]:  # a limit has ended the agent before it could return
                return False
            raise RunError(f"the agent returned no score, and no reward can give one. {error}") from None
        return True


def _as_scorers_read_them(batch: Batch, rows_of_episodes: list[list[int]]) -> Batch:
    """Return a row for each episode. As in verl, its response is the last call's context and reply, less the prompt."""
    prompts = batch["prompts"].rows()
    responses = batch["responses"].rows()
    latest_turns = [int(turns.max()) for turns in batch["turns"].rows()]
    transcripts = []
    for rows in rows_of_episodes:
        place = batch["episode_record"][rows[0]].get("last_row")  # its turns do not show it if they are masked
        last = max(rows, key=latest_turns.__getitem__) if place is None else rows[place]
        start = common_length(prompts[rows[0]].numpy(), prompts[last].numpy())
        transcripts.append(torch.cat([prompts[last][start:], responses[last]]))
    episodes = batch.by_episode()
    records = episodes["episode_record"]
    return episodes.join(
        responses=Ragged(torch.cat(transcripts), [len(transcript) for transcript in transcripts]),
        own_words=[record["own_words"] for record in records],
        last_words=[record["last_words"] for record in records],
        episode_tokens=[record["tokens"] for record in records],
        extra_info=[_extended(info, record) for info, record in zip(episodes["extra_info"], records, strict=True)],
    )


def _extended(extra_info: Any, record: dict[str, Any]) -> Any:
    if not isinstance(extra_info, dict):
        return extra_info
    extended = extra_info.copy()  # which keeps a struct's null fields
    extended.update(record["extra_info"])
    return extended

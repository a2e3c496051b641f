"""Decide who scores an episode: its agent, the configured reward, or nobody because it has failed."""

from collections.abc import Collection, Iterable, Iterator

from megaflow.algorithms.failures import FAILURE, UNFINISHED
from megaflow.config.schema.roles import ScoreConfig
from megaflow.episode import Episode
from megaflow.errors import RunError, UserError
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.verdicts import Verdict
from megaflow.tracking.console import notice


class AgentScores:
    """What agents have returned and paid, for one section of the config. A single response has neither."""

    def __init__(self, section: str, keys: ScoreConfig, rule: RewardFunction | None) -> None:
        self._is_reward = section == "reward"  # what an agent returns is no cost
        self._keys = keys
        self._rule = rule
        self._has_noticed_cut_off = False

    def left_to_reward(self, arrivals: Iterable[list[Episode]]) -> Iterator[list[Episode]]:
        """Yield the episodes that need the configured reward. One that was cut off unpaid waits for its group."""
        seen: list[Episode] = []
        for episodes in arrivals:
            seen += episodes
            yield [each for each in episodes if not _is_cut_off_unpaid(each) and self._needs_reward(each, ())]
        paid = _paid_groups(seen)
        yield [each for each in seen if _is_cut_off_unpaid(each) and self._needs_reward(each, paid)]

    def verdicts(self, episodes: list[Episode], by_reward: dict[int, Verdict]) -> list[Verdict]:
        """Return each episode's verdict, from the reward's or else its own, with its turns' rewards added."""
        paid = _paid_groups(episodes)
        verdicts = []
        for episode in episodes:
            verdict = by_reward.get(episode.id) or self._own_verdict(episode, paid)
            if self._is_reward and episode.record:
                verdict["score"] += sum(episode.record["turn_rewards"])
            verdicts.append(verdict)
        return verdicts

    def _needs_reward(self, episode: Episode, paid_groups: Collection[int]) -> bool:
        if episode.record is None:
            return bool(episode.rows)
        if self._failure(episode, paid_groups):
            return False
        return not self._is_reward or (episode.record["verdict"] is None and self._reward_applies(episode))

    def _failure(self, episode: Episode, paid_groups: Collection[int]) -> str | None:
        """Return why an episode has no score, or None if it has one or the configured reward can give it one."""
        assert episode.record
        if not _is_cut_off_unpaid(episode):
            return episode.record["failure"]
        # What the agent pays at the end is missing, and may have been a penalty.
        lacks_payment = episode.task.group in paid_groups or not self._reward_applies(episode)
        return UNFINISHED if self._is_reward and lacks_payment else None

    def _own_verdict(self, episode: Episode, paid_groups: Collection[int]) -> Verdict:
        assert episode.record
        verdict: Verdict = dict(episode.record["verdict"] or {"score": 0.0})
        if failure := self._failure(episode, paid_groups):
            verdict = {"score": self._keys.failure_score or 0.0, FAILURE: failure}
        if failure == UNFINISHED and self._keys.truncated_score is None and not self._has_noticed_cut_off:
            self._has_noticed_cut_off = True
            notice(
                "a limit ended an episode before its agent or environment did, so it ranks under those that finished. "
                "For another score, set reward.truncated_score, or end the episode yourself before the limit"
            )
        if self._rule and self._rule.overlong:
            self._rule.overlong.apply(verdict, episode.tokens)
        return verdict

    def _reward_applies(self, episode: Episode) -> bool:
        """Say whether the configured reward scores an episode whose agent has returned nothing."""
        if self._rule is None or not self._rule.is_optional:
            return True
        if episode.record and episode.record["turn_rewards"]:
            return False
        try:
            self._rule.check_row(episode.task.origin, episode.task.data_source, episode.task.ground_truth)
        except UserError as error:
            if episode.is_truncated:  # a limit has ended the agent before it could return
                return False
            raise RunError(f"the agent returned no score, and no reward can give one. {error}") from None
        return True


def _is_paid(episode: Episode) -> bool:
    return bool(episode.record and (episode.record["verdict"] or episode.record["turn_rewards"]))


def _paid_groups(episodes: list[Episode]) -> set[int]:
    return {episode.task.group for episode in episodes if _is_paid(episode)}


def _is_cut_off_unpaid(episode: Episode) -> bool:
    if episode.record is None:
        return False
    failure = episode.record["failure"]
    return failure == UNFINISHED or (failure is None and episode.is_truncated and not _is_paid(episode))

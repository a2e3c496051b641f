"""The one rule for responses that got no score: they rank under every response that did. See `docs/failures.md`."""

from collections import defaultdict
from collections.abc import Sequence

from megaflow.algorithms.failures import FAILURE, score_below
from megaflow.config.schema.reward import RewardConfig
from megaflow.rewards.verdicts import Verdict
from megaflow.tracking.console import notice


class Ranking:
    """Gives failures their final scores, from the scores of the responses that were scored with them."""

    def __init__(self, section: str, keys: RewardConfig) -> None:
        self._section = section
        self._keys = keys
        self._sign = -1 if section == "cost" else 1  # the worst cost is the highest
        self._noticed: set[str] = set()

    def ranked(
        self, verdicts: Sequence[Verdict], sources: Sequence[str], are_cut_off: Sequence[bool], is_for_training: bool
    ) -> list[Verdict]:
        """Return the verdicts with their final scores. Each data source may have a scale of its own.

        A failure comes with what it had earned until then, such as its turns' rewards. That orders the failures.
        """
        scores = [self._sign * verdict["score"] for verdict in verdicts]
        scored: dict[str, list[float]] = defaultdict(list)
        unscored: dict[tuple[str, str], list[int]] = defaultdict(list)  # by source, and by the key that sets the score
        for row, source in enumerate(sources):
            if are_cut_off[row] and self._keys.truncated_score is not None:
                unscored[source, "truncated_score"].append(row)
            elif FAILURE in verdicts[row]:
                unscored[source, "failure_score"].append(row)
            else:
                scored[source].append(scores[row])
        ranked = list(verdicts)
        for (source, key), rows in unscored.items():
            others = scored.get(source) or [score for of_source in scored.values() for score in of_source]
            if not others:
                continue
            final = self._final([scores[row] for row in rows], others, key, is_for_training)
            for row, score in zip(rows, final, strict=True):
                ranked[row] = verdicts[row] | {"score": self._sign * score + 0.0}
        return ranked

    def _final(self, earned: list[float], others: list[float], key: str, is_for_training: bool) -> list[float]:
        fixed = getattr(self._keys, key)
        lowest = min(others)
        if fixed is None and is_for_training:
            shift = score_below(others) - max(earned)
            return [score + shift for score in earned]
        if not fixed:  # 0 means no credit, which is the lowest score on a scale that goes below 0
            return [min(score, lowest) for score in earned]
        if max(earned) > lowest and key not in self._noticed:
            self._noticed.add(key)
            notice(
                f"{self._section}.{key}={fixed:g} is better than the {self._sign * lowest:g} of a scored response, "
                "so the model gains by it. Set it to your worst score, or to 0 to follow the scores"
            )
        return earned

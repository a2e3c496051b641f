"""Sum up one data source's verdicts a prompt at a time, in constant memory: means, pass@k and the majority's vote."""

import math
from collections import Counter, defaultdict
from typing import Any

from megaflow.algorithms.failures import FAILURE
from megaflow.rewards.verdicts import Verdict

_NUMBERS = (float, int, bool)


class Tally:
    """A response is right when its `acc`, or without one its score, is at least 1. Every prompt weighs the same."""

    def __init__(self) -> None:
        self.prompts = 0
        self.failures: Counter[str] = Counter()
        self._outcomes: dict[tuple[int, int], int] = defaultdict(int)  # prompts, by responses and right ones
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        self._failed_weight = self._majorities = 0.0
        self._has_votes = False

    def add(self, verdicts: list[Verdict]) -> None:
        weight = 1 / len(verdicts)
        right = 0
        sums = self._sums
        weights = self._weights
        votes: dict[str, list[bool]] = {}
        for verdict in verdicts:
            for name, value in verdict.items():
                if type(value) in _NUMBERS and name != "pred":
                    sums[name] += weight * value
                    weights[name] += weight
            if FAILURE in verdict:
                self.failures[verdict[FAILURE]] += 1
                self._failed_weight += 0 if "acc" in verdict else weight
                continue
            accuracy: Any = verdict.get("acc")
            is_right = (accuracy if type(accuracy) in _NUMBERS else verdict["score"]) >= 1
            right += is_right
            if "pred" in verdict:
                self._has_votes = True
                if verdict["pred"] is not None:
                    votes.setdefault(str(verdict["pred"]), []).append(is_right)
        self.prompts += 1
        self._outcomes[len(verdicts), right] += 1
        if right and votes:
            most = max(map(len, votes.values()))
            tied = [sum(ballots) for ballots in votes.values() if len(ballots) == most]
            self._majorities += sum(tied) / (most * len(tied))

    def means(self) -> dict[str, float]:
        """Return each number, over the verdicts that have it. A failed call counts as a wrong answer in `acc`."""
        return {
            name: round(total / (self._weights[name] + (self._failed_weight if name == "acc" else 0)), 12)
            for name, total in self._sums.items()
        }

    def passes(self) -> dict[int, float]:
        """Return the chance that k responses hold a right one, for powers of 2 and the most that all prompts have."""
        most = min(responses for responses, _ in self._outcomes)
        return {
            k: sum(
                count * (1 - math.comb(n - right, k) / math.comb(n, k)) for (n, right), count in self._outcomes.items()
            )
            / self.prompts
            for k in sorted({most, *(2**power for power in range(most.bit_length()))})
        }

    def majority(self) -> tuple[int, float] | None:
        """Return the most responses that a prompt has, and how often the commonest `pred` is right.

        Ties share the credit.
        """
        most = max(responses for responses, _ in self._outcomes)
        return (most, self._majorities / self.prompts) if self._has_votes and most > 1 else None

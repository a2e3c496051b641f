"""Warnings, in words, about a step that went through but taught little."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping


class Symptoms:
    def __init__(self, trains_on_reward: bool = True) -> None:
        self._trains_on_reward = trains_on_reward
        self._seen: Counter[str] = Counter()

    def warnings(self, step: int, metrics: Mapping[str, float]) -> Iterator[str]:
        for name, skipped in metrics.items():
            if name.endswith("/skipped_updates") and skipped:
                role = name.partition("/")[0].replace("train", "actor")
                yield f"the {role} skipped {skipped:g} update(s), because the gradient was not finite"
        score = metrics.get("critic/score/max", math.nan)
        if self._trains_on_reward and score == metrics.get("critic/score/min"):
            yield from self._now_and_then(
                "equal",
                f"every response scored {score:g}, so the reward tells none from another. Check the reward against "
                "samples/train_latest.jsonl; the task may also be too hard or too easy",
            )
        if (share := metrics.get("response_length/clip_ratio", 0)) > 0.5:
            yield from self._now_and_then(
                "cut off", f"{share:.0%} of the responses were cut off; consider raising data.max_response_length"
            )

    def _now_and_then(self, symptom: str, line: str) -> Iterator[str]:
        """Yield the line on the 1st, 10th and 100th time, and so on, so that a log stays readable."""
        self._seen[symptom] += 1
        if math.log10(times := self._seen[symptom]).is_integer():
            yield f"{line} (in {times} steps so far)" if times > 1 else line

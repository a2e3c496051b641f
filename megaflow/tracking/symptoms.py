"""What went wrong in a step, in words: it taught little, or its samples are not the policy's."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

_CAUSES_OF_GAP = (
    "the engine has stale weights: a weight sync did not arrive whole",
    "a setting under rollout.engine_kwargs changes the engine's numbers, such as quantization or an 8-bit cache",
    "the two engines read something in the model's config.json differently",
    "the model has diverged, and its outputs are no longer finite",
)
_CAUSES_WITH_SAVED_ROLLOUTS = (
    "this run began with another model or checkpoint than the run that saved the rollouts",
    "its updates differ from that run's, by the learning rate or the loss, so only its first step is on policy",
    "it has another rollout.temperature",
    "that run had the same gap",
)


def gap_message(step: int, gap: float, limit: float, are_saved: bool) -> str:
    causes = ";\n".join(f"  - {cause}" for cause in (_CAUSES_WITH_SAVED_ROLLOUTS if are_saved else _CAUSES_OF_GAP))
    return (
        f"step {step}: SGLang's and Megatron's log-probs of the sampled tokens differ by {gap:.3g} on average, over "
        f"the limit of {limit:g}, so the samples are not from the policy being trained. Likely causes:\n{causes}.\n"
        "If the gap is expected, raise trainer.max_logprob_gap."
    )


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

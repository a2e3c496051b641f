"""The metrics of a step's batch, whatever the flow, with the user's own among them."""

from collections.abc import Callable, Iterable, Mapping

from megaflow.algorithms.episodes import SampledTokens
from megaflow.batch import Batch, Ragged
from megaflow.errors import RunError
from megaflow.tracking.episodes import episode_metrics
from megaflow.tracking.metrics import batch_metrics


def summary(batch: Batch, functions: Iterable[Callable[[Batch], Mapping[str, float]]]) -> dict[str, float]:
    if "score" in batch:
        responses = SampledTokens(batch).as_responses() if "episode" in batch else batch
        rewards = responses["rewards"] if "rewards" in batch else Ragged(responses["score"], [1] * len(responses))
        metrics = batch_metrics(responses.join(rewards=rewards)) | episode_metrics(batch)
        metrics["perf/response_tokens"] = len(responses["responses"].values)
    else:
        metrics = {
            "perf/total_num_tokens": len(batch["prompts"].values) + len(batch["responses"].values),
            "train/tokens": int(batch["response_mask"].values.sum()),
        }
    for function in functions:
        result = function(batch)
        try:
            metrics |= {str(name): float(value) for name, value in result.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise RunError(f"a function in algorithm.metrics returned {result!r:.80}, not a dict of numbers") from None
    return metrics


def speed(timings: Mapping[str, float], metrics: Mapping[str, float], devices: int) -> dict[str, float]:
    """Return a step's timings and throughput.

    As in verl, generation is counted by the responses' tokens, and all else by those and the prompts'.
    """
    tokens = metrics.get("perf/total_num_tokens", 0)
    counts = dict.fromkeys(("ref", "values", "update_critic", "update_actor"), tokens)
    counts["gen"] = metrics.get("perf/response_tokens", 0)
    return (
        {f"timing_s/{phase}": taken for phase, taken in timings.items()}
        | {
            f"timing_per_token_ms/{phase}": 1000 * timings[phase] / n
            for phase, n in counts.items()
            if n and phase in timings
        }
        | {"perf/time_per_step": timings["step"], "perf/throughput": tokens / timings["step"] / devices}
    )

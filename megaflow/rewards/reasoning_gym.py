"""Score an answer with the scorer of the reasoning-gym task that made its problem."""

import ast
from functools import lru_cache
from typing import Any

from megaflow.rewards.markers import outside_reasoning


def judge(response: str, ground_truth: Any) -> tuple[float, str | None]:
    """Judge what the last pair of answer tags holds. Some tasks give partial credit."""
    closed, end_tag, _ = outside_reasoning(response).rpartition("</answer>")
    _, start_tag, answer = closed.rpartition("<answer>")
    if not (start_tag and end_tag):
        return 0.0, None
    truth = _decoded(ground_truth)
    task = _task(truth["task"], repr(truth["options"]))
    return float(task.score_answer(answer.strip(), truth["entry"])), answer.strip()


def true_answers(ground_truth: Any) -> list[str]:
    """Return an answer that is right, which is empty for a task that only checks answers."""
    return [_decoded(ground_truth)["answer"] or ""]


def _decoded(ground_truth: Any) -> dict[str, Any]:
    try:
        truth = ast.literal_eval(ground_truth)
        return {name: truth[name] for name in ("answer", "task", "options", "entry")}
    except (TypeError, ValueError, KeyError, SyntaxError):
        raise ValueError(f"the ground truth {ground_truth!r:.60} is not that of a generated problem") from None


@lru_cache(maxsize=256)
def _task(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **ast.literal_eval(options))

"""Score an answer with the scorer of the reasoning-gym task that made its problem."""

import ast
import inspect
import re
from functools import cache, lru_cache
from typing import Any

from megaflow.rewards.answers.markers import outside_reasoning

# SymPy's parsers call `eval` too. What a scorer evaluates of the `entry` is the generator's text.
_EVALUATION = re.compile(r"\b(eval|exec|parse_expr|sympify)\((?!entry\[)")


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
        truth = {name: truth[name] for name in ("answer", "task", "options", "entry")}
    except (TypeError, ValueError, KeyError, SyntaxError):
        raise ValueError(f"the ground truth {ground_truth!r:.60} is not that of a generated problem") from None
    if _runs_the_answer(str(truth["task"])):
        raise ValueError(
            f"reasoning-gym's scorer for {truth['task']} would run the model's answer as Python, outside any sandbox; "
            "choose another task, or score this one with a function of your own"
        )
    return dict(truth)


@cache
def _runs_the_answer(name: str) -> bool:
    """Say whether a task's scorer evaluates text. Its source tells, so that the list follows the installed version."""
    try:
        from reasoning_gym.factory import DATASETS
    except ImportError:
        raise ValueError("its scorer needs the extra: pip install 'megaflow[reasoning-gym]'") from None
    if name not in DATASETS:
        raise ValueError(f"{name!r:.60} is not one of reasoning-gym's tasks")
    task_class, _ = DATASETS[name]
    return name == "composite" or bool(_EVALUATION.search(inspect.getsource(task_class.score_answer)))


@lru_cache(maxsize=256)
def _task(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **ast.literal_eval(options))

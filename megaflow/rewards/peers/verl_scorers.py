"""The built-in scorers, with the arguments and the scales of verl's."""

from collections.abc import Sequence
from typing import Any

from megaflow.rewards.answers.markers import last_box
from megaflow.rewards.answers.scorers import SCORERS, scorer_of

_BOX = "\\boxed{"
_METHODS = {"strict": "gsm8k", "flexible": "last_number"}


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    return SCORERS[_METHODS[method]].judge(solution_str, "0")[1]


def gsm8k_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    is_right, answer = SCORERS[_METHODS[method]].judge(solution_str, ground_truth)
    if answer is None:
        return 0.0
    return score if is_right else format_score


def math_score(solution_str: str, ground_truth: Any) -> float:
    return float(SCORERS["math_boxed"].judge(solution_str, ground_truth)[0])


def math_scores(data_sources: Any, solution_strs: Sequence[str], ground_truths: Any, extra_infos: Any) -> list[float]:
    return [math_score(response, truth) for response, truth in zip(solution_strs, ground_truths, strict=True)]


def math_verify_score(model_output: str, ground_truth: Any, timeout_score: float = 0) -> float:
    try:
        return float(SCORERS["math"].judge(model_output, ground_truth)[0])
    except TimeoutError:
        return timeout_score


def dapo_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    is_right, answer = SCORERS["math_boxed" if strict_box_verify else "math_dapo"].judge(solution_str, ground_truth)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": str(answer or "[INVALID]")}


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float | dict[str, Any]:
    name = scorer_of(data_source)
    if name is None:
        raise NotImplementedError(f"no built-in scorer covers the data source {data_source!r}")
    if name in ("math_dapo", "math"):
        return dapo_score(solution_str, ground_truth)
    return float(SCORERS[name].judge(solution_str, ground_truth)[0])


def last_boxed_only_string(string: str) -> str | None:
    answer = last_box(string)
    return None if answer is None else f"{_BOX}{answer}}}"


def remove_boxed(s: str) -> str:
    return s.removeprefix(_BOX).removesuffix("}")


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    if str1 is None or str2 is None:
        return str1 == str2
    return bool(math_score(f"{_BOX}{str1}}}", str2))

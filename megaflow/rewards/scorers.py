"""Built-in scorers. Each finds a response's answer, and says whether it is the ground truth."""

import itertools
import re
import threading
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

# A minus counts as a sign unless it follows a digit or bracket, as in "12-5". Commas count only between thousands.
# The look-ahead only saves time.
_NUMBER = re.compile(r"(?=[-\d.])(?:(?<![\d)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# How the last line of a worked solution gives its answer.
_FINAL_ANSWER = re.compile(r"(?:.*####|A:|Answer:)\s*(.*)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_MATH_TIMEOUT_S = 5

type Judgement = tuple[bool, str | None]  # whether it is right, and the answer, spelt one way for majority votes


class Scorer(NamedTuple):
    judge: Callable[[str, Any], Judgement]
    read_truth: Callable[[Any], Any]  # raises ValueError


def _numbers(text: str) -> list[str]:
    return _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))


def _spelt(number: str) -> str:
    """Give each value one spelling."""
    if number.isascii() and number.isdigit():
        return number.lstrip("0") or "0"
    value = Decimal(number.replace("$", "").replace(",", ""))
    whole, _, fraction = f"{value:f}".partition(".")
    return f"{whole}.{fraction}".rstrip("0").rstrip(".") if value else "0"


def _true_text(ground_truth: Any) -> str:
    """42, 42.0 and "42" are the same truth."""
    text = f"{Decimal(str(ground_truth)):f}" if isinstance(ground_truth, float) else str(ground_truth).strip()
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def _true_number(ground_truth: Any) -> str:
    if isinstance(ground_truth, str) and ground_truth.isdecimal():
        return _spelt(ground_truth)
    text = _true_text(ground_truth)
    if final := _FINAL_ANSWER.fullmatch(text.rpartition("\n")[2]):
        text = final[1]
    text = text.removeprefix("$").replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"the ground truth {ground_truth!r:.60} is not a number")
    return _spelt(text)


def _judge_number(found: list[str], ground_truth: Any) -> Judgement:
    answer = _spelt(found[0]) if found else None
    return answer == _true_number(ground_truth), answer


def last_number(response: str, ground_truth: Any) -> Judgement:
    for line in reversed(response.splitlines()):
        if found := _numbers(line):
            return _judge_number(found[-1:], ground_truth)
    return _judge_number([], ground_truth)


def gsm8k(response: str, ground_truth: Any) -> Judgement:
    """Find the number after the last "####", which is how GSM8K's solutions end."""
    _, marker, answer = response.rpartition("####")
    return _judge_number(_numbers(answer) if marker else [], ground_truth)


def exact_match(response: str, ground_truth: Any) -> Judgement:
    answer = _true_text(response)
    return answer == _true_text(ground_truth), answer


def math(response: str, ground_truth: Any) -> Judgement:
    """math-verify hides its own timeouts as wrong answers, unless it is told to raise everything."""
    from math_verify.errors import TimeoutException

    text = _true_text(ground_truth)
    try:
        truths = _parsed_truth(text)
        answers = _parsed(response)
        is_right = any(_are_equal(*pair) for pair in itertools.product(truths, answers))
    except TimeoutException:
        raise TimeoutError(f"math-verify gave up after {_MATH_TIMEOUT_S} s") from None
    # All right answers are one answer, however they are written.
    return is_right, text if is_right else str(answers[-1]).strip() if answers else None


@lru_cache(maxsize=64)
def _parsed_truth(text: str) -> list[Any]:
    is_marked = r"\boxed" in text or (text.startswith("$") and text.endswith("$"))
    return _parsed(text if is_marked else rf"\boxed{{{text}}}")


def _parsed(text: str) -> list[Any]:
    import math_verify

    try:
        return list(math_verify.parse(text, parsing_timeout=_patience(), raise_on_error=True))
    except Exception:  # sympy has any number of ways to say that this is not mathematics
        return []


def _patience() -> Any:
    """math-verify's limit is an alarm, which only the main thread may set. A manager may call from another."""
    return _MATH_TIMEOUT_S if threading.current_thread() is threading.main_thread() else None


def _are_equal(truth: Any, answer: Any) -> bool:
    import math_verify

    try:
        return bool(math_verify.verify(truth, answer, timeout_seconds=_patience(), raise_on_error=True))
    except Exception:
        return False


SCORERS = {
    "last_number": Scorer(last_number, _true_number),
    "gsm8k": Scorer(gsm8k, _true_number),
    "math": Scorer(math, _true_text),
    "exact_match": Scorer(exact_match, _true_text),
}
_SCORER_OF_SOURCE = (
    {name: name for name in SCORERS}
    | {"openai/gsm8k": "gsm8k"}
    | dict.fromkeys(
        (
            "lighteval/MATH",
            "DigitalLearningGmbH/MATH-lighteval",
            "HuggingFaceH4/MATH-500",
            "math_dapo",
            "math_dapo_reasoning",
        ),
        "math",
    )
)


def scorer_of(data_source: str) -> str | None:
    return _SCORER_OF_SOURCE.get(data_source) or ("math" if data_source.startswith("aime") else None)

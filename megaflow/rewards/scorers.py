"""Built-in scorers. Each takes a response and its ground truth, and gives 1 or 0."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus counts as a sign unless it follows a digit or bracket, as in "12-5". Commas count only between thousands.
_NUMBER = re.compile(r"(?:(?<![\d)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[$,]", "", found)) for found in _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))]


def _true_number(ground_truth: Any) -> Decimal:
    """42, 42.0 and "42" are the same truth."""
    if isinstance(ground_truth, int | float) and not isinstance(ground_truth, bool):
        return Decimal(str(ground_truth))
    text = str(ground_truth).strip().removeprefix("$").replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"the ground truth {ground_truth!r:.60} is not a number")
    return _numbers(text)[0]


def last_number(response: str, ground_truth: Any) -> float:
    return float(_numbers(response)[-1:] == [_true_number(ground_truth)])


def gsm8k(response: str, ground_truth: Any) -> float:
    """The number after the last "####", which is how GSM8K's solutions end."""
    _, marker, answer = response.rpartition("####")
    return float(_numbers(answer if marker else "")[:1] == [_true_number(ground_truth)])


def exact_match(response: str, ground_truth: Any) -> float:
    return float(response.strip() == str(ground_truth).strip())


SCORERS: dict[str, Callable[[str, Any], float]] = {
    "last_number": last_number,
    "gsm8k": gsm8k,
    "exact_match": exact_match,
}
SCORER_OF_SOURCE = {"openai/gsm8k": "gsm8k"}

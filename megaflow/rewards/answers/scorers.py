"""Built-in scorers. Each finds a response's final answer, outside its reasoning, and compares it with the truth."""

import ast
import inspect
import re
import threading
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from megaflow.rewards.answers.equivalence import LONGEST_ANSWER, ParseError, is_equivalent
from megaflow.rewards.answers.markers import answer_line_or_box, last_box, last_marked, outside_reasoning
from megaflow.rewards.answers.notation import NUMBER, after_hashes, plain_digits, spelt, tidied

# How the last line of a worked solution gives its answer.
_FINAL_ANSWER = re.compile(r"(?:.*####|A:|Answer:)\s*(.*)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_MATH_TIMEOUT_S = 5

type Judgement = tuple[float, str | None]  # how right it is, and the answer, spelt one way for majority votes

# SymPy's parsers call `eval` too. What a scorer evaluates of the `entry` is the generator's text.
_EVALUATION = re.compile(r"\b(eval|exec|parse_expr|sympify)\((?!entry\[)")


class Unparsed(str):
    """An answer that scores 0 because the parser failed on it or on the truth."""


class Scorer(NamedTuple):
    judge: Callable[[str, Any], Judgement]
    read_truths: Callable[[Any], list[str]]  # raises ValueError
    form: str  # of a right response, with the truth in place of `%s`
    has_parser: bool = False


def _accepted(ground_truth: Any) -> list[Any]:
    """Return each answer that a ground truth accepts: a list's entries, or else itself."""
    if hasattr(ground_truth, "tolist"):  # a manager's columns are NumPy's
        ground_truth = ground_truth.tolist()
    if not isinstance(ground_truth, list | tuple):
        return [ground_truth]
    if not ground_truth:
        raise ValueError("the ground truth is an empty list, so no answer could be right")
    if any(truth is None or isinstance(truth, list | tuple | dict) for truth in ground_truth):
        raise ValueError(f"a list of ground truths should hold only texts and numbers, not {ground_truth!r:.60}")
    return list(ground_truth)


def _true_text(truth: Any) -> str:
    """Spell a truth, so that 42, 42.0 and "42" are the same."""
    text = f"{Decimal(str(truth)):f}" if isinstance(truth, float) else str(truth).strip()
    if not text.isascii():  # a file may have another spelling of an accent or a space than a model writes
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    whole = _WHOLE_NUMBER.fullmatch(text) if text.endswith("0") else None
    return whole[1] if whole else text


def _true_texts(ground_truth: Any) -> list[str]:
    if type(ground_truth) is str:
        return [_true_text(ground_truth)]
    return [_true_text(truth) for truth in _accepted(ground_truth)]


@lru_cache(maxsize=64)  # a row's responses come one after another
def _true_number(truth: str) -> str:
    text = _true_text(truth)
    final = _FINAL_ANSWER.fullmatch(text.rpartition("\n")[2])
    text = plain_digits(final[1] if final else text).removeprefix("$")
    if not NUMBER.fullmatch(text):
        raise ValueError(f"the ground truth {truth!r:.60} is not a number")
    return spelt(text)


def _true_numbers(ground_truth: Any) -> list[str]:
    if type(ground_truth) is str:
        return [spelt(ground_truth) if ground_truth.isdecimal() else _true_number(ground_truth)]
    return [_true_number(_true_text(truth)) for truth in _accepted(ground_truth)]


def _true_answers(ground_truth: Any) -> list[str]:
    """Return each truth on one line. Of a worked solution, only its last box counts."""
    return [" ".join((last_box(text) or text).split()) for text in _true_texts(ground_truth)]


def last_number(response: str, ground_truth: Any) -> Judgement:
    """Judge the last number in the response, whatever stands around it."""
    truths = _true_numbers(ground_truth)
    for line in reversed(outside_reasoning(response).splitlines()):
        # A number has no space in it, so the last word usually spares a search of the whole line.
        start, _, last_word = plain_digits(line).rpartition(" ")
        numbers = NUMBER.findall(last_word) or NUMBER.findall(start)
        if numbers:
            answer = spelt(numbers[-1])
            return answer in truths, answer
    return False, None


def gsm8k(response: str, ground_truth: Any) -> Judgement:
    """Judge the last number that follows "####", which is how GSM8K's solutions end."""
    answer = after_hashes(outside_reasoning(response))
    return answer in _true_numbers(ground_truth), answer


def exact_match(response: str, ground_truth: Any) -> Judgement:
    """Judge the whole response, less its reasoning unless the truth has that too."""
    truths = _true_texts(ground_truth)
    answer = response.strip()
    if answer in truths:
        return True, answer
    answer = _true_text(outside_reasoning(answer))
    return answer in truths, answer


def math(response: str, ground_truth: Any, find: Callable[[str], str | None] = last_marked) -> Judgement:
    """Judge the marked answer that `find` picks, by its value."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    truths = _true_answers(ground_truth)
    answer = find(outside_reasoning(response))
    if answer is None:
        return False, None
    # The limit is an alarm, which only the main thread may set. A manager may call from another.
    is_main_thread = threading.current_thread() is threading.main_thread()
    judge: Callable[..., Judgement] = timeout(_MATH_TIMEOUT_S if is_main_thread else None)(_judge_value)
    try:
        return judge(" ".join(answer.split()), truths)
    except TimeoutException:
        raise TimeoutError(f"comparing {answer!r:.60} with the truth took over {_MATH_TIMEOUT_S} s") from None


def _judge_value(answer: str, truths: list[str]) -> Judgement:
    has_failed = False
    for truth in truths:
        try:
            if is_equivalent(answer, truth):
                return True, truth  # however it was written, so that right answers vote together
        except ParseError:
            has_failed = True
    vote = tidied(answer[:LONGEST_ANSWER])
    return False, Unparsed(vote) if has_failed else vote


def generated_task(response: str, ground_truth: Any) -> Judgement:
    """Judge the last `<answer>` with the scorer of its reasoning-gym task. Some tasks give partial credit."""
    closed, end_tag, _ = outside_reasoning(response).rpartition("</answer>")
    _, start_tag, answer = closed.rpartition("<answer>")
    if not (start_tag and end_tag):
        return 0.0, None
    truth = _generated_truth(ground_truth)
    task = _gym_task(truth["task"], repr(truth["options"]))
    return float(task.score_answer(answer.strip(), truth["entry"])), answer.strip()


def _generated_answers(ground_truth: Any) -> list[str]:
    """Return an answer that is right, which is empty for a task that only checks answers."""
    return [_generated_truth(ground_truth)["answer"] or ""]


def _generated_truth(ground_truth: Any) -> dict[str, Any]:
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
def _gym_task(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **ast.literal_eval(options))


SCORERS = {
    "last_number": Scorer(last_number, _true_numbers, "%s"),
    "gsm8k": Scorer(gsm8k, _true_numbers, "#### %s"),
    "math": Scorer(math, _true_answers, r"\boxed{%s}", has_parser=True),
    "math_boxed": Scorer(partial(math, find=last_box), _true_answers, r"\boxed{%s}", has_parser=True),
    "math_dapo": Scorer(partial(math, find=answer_line_or_box), _true_answers, "Answer: %s", has_parser=True),
    "exact_match": Scorer(exact_match, _true_texts, "%s"),
    "reasoning_gym": Scorer(generated_task, _generated_answers, "<answer>%s</answer>"),
}
_SCORER_OF_SOURCE = {name: name for name in SCORERS} | {
    "openai/gsm8k": "gsm8k",
    "lighteval/MATH": "math_boxed",
    "DigitalLearningGmbH/MATH-lighteval": "math_boxed",
    "HuggingFaceH4/MATH-500": "math_boxed",
}


def scorer_of(data_source: str) -> str | None:
    """Return the name of the scorer that covers a data source, if one does."""
    if data_source in _SCORER_OF_SOURCE:
        return _SCORER_OF_SOURCE[data_source]
    if data_source.startswith("reasoning_gym/"):
        return "reasoning_gym"
    return "math_dapo" if data_source.startswith(("math_dapo", "aime")) else None

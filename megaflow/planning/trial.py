"""Try each rule on a few responses to the first rows, in a process that can be ended if it hangs."""

import multiprocessing
import os
import re
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from megaflow.config.schema.data import DataConfig
from megaflow.data.prompts import Prompt, Prompts
from megaflow.preflight.review import Review
from megaflow.rewards.caller import Caller
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.requests import ManagerRow, request_for
from megaflow.rewards.verdicts import Call, Failure, WholeBatch

_ROWS = 3
_MOST_COLUMNS = 8
_LONGEST_WAIT_S = 60
_WRONG_RESPONSE = "No idea."
_TRUTH_WORDS = re.compile(r"answer|solution|truth|target|label|gold|reference|expected|output|result|^gt$", re.I)


def try_rewards(review: Review, responses: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Return the outcome of each trial, on made-up responses and on the user's own.

    A rule that fails on every one adds a fault to the review. Rows without a ground truth add a note.
    """
    train = review.inputs.train if review.inputs else None
    if not isinstance(train, Prompts):
        return []
    if any(rule.source or rule.manager_source for rule in review.rules.values()):  # built-in scorers refuse such rows
        review.notes += _missing_truths(train, review.config.data)
    rows = [train[index] for index in range(min(len(train), _ROWS))]
    trials = []
    for section, rule in review.rules.items():
        made_up = [(row, text) for row in rows for text in (_right_response(rule, row), _WRONG_RESPONSE)]
        cases = made_up + [(row, text) for row in rows for text in responses]
        outcomes = _within_deadline(rule, review.tokenizers["actor"], cases)
        if all(isinstance(outcome, Failure) for outcome in outcomes):
            review.faults.append(
                f"the {section} fails on {rows[0].origin}, and on all else tried:\n{_why(outcomes[0])}"
            )
        trials += [
            {
                "section": section,
                "origin": os.path.basename(row.origin),
                "response": text,
                "is_made_up": index < len(made_up),
                "result": _shown(outcome),
            }
            for index, ((row, text), outcome) in enumerate(zip(cases, outcomes, strict=True))
        ]
    return trials


def _right_response(rule: RewardFunction, row: Prompt) -> str:
    """Make up a right response. A user's function may look for any marker, so it gets them all."""
    response = rule.right_response(row.data_source, row.ground_truth)
    if response is not None:
        return response
    truth = row.ground_truth
    if isinstance(truth, list) and truth:
        truth = truth[0]
    if truth is None:
        return "I think so."
    return f"\\boxed{{{truth}}}\nAnswer: {truth}\n#### {truth}"


def _missing_truths(train: Prompts, config: DataConfig) -> list[str]:
    """Return a note on the rows that have no ground truth, if there are any."""
    missing = (row for row in train if row.ground_truth is None)
    first = next(missing, None)
    if first is None:
        return []
    count = 1 + sum(1 for _ in missing)
    likely = ", ".join(map(repr, _likely_columns(first.columns, config)))
    return [
        f"{count:,} of {len(train):,} training rows have no ground truth, so the reward gets None; the first is "
        f"{first.origin}. If it needs one, put it in '{config.reward_model_key}.ground_truth' or in a column 'label', "
        f"or name its column with data.ground_truth_key{f' (perhaps {likely})' if likely else ''}"
    ]


def _likely_columns(columns: dict[str, Any], config: DataConfig) -> list[str]:
    """Return the columns and structs' fields that are named like a truth, or else all that could hold one."""
    taken = (config.prompt_key, config.data_source_key or config.reward_fn_key)
    values: dict[str, Any] = {}
    for name, value in columns.items():
        if isinstance(value, dict):
            values |= {f"{name}.{field}": inner for field, inner in value.items()}
        elif name not in taken:
            values[name] = value
    names = [name for name, value in values.items() if value is not None]
    return [name for name in names if _TRUTH_WORDS.search(name.rpartition(".")[2])] or names[:_MOST_COLUMNS]


def _within_deadline(rule: RewardFunction, tokenizer: Any, cases: list[tuple[Prompt, str]]) -> list[Any]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_score, args=(rule, tokenizer, cases, writer))
    child.start()
    writer.close()
    try:
        limit = min(rule.timeout_s * len(cases), _LONGEST_WAIT_S)
        return reader.recv() if reader.poll(limit) else [Failure("timeout", f"no answer in {limit:g} s")] * len(cases)
    except EOFError:
        return [Failure("error", "its process ended")] * len(cases)
    finally:
        child.kill()
        child.join()


def _score(rule: RewardFunction, tokenizer: Any, cases: list[tuple[Prompt, str]], writer: Connection) -> None:
    os.dup2(2, 1)  # what it prints is no part of the plan
    caller = Caller(rule, tokenizer)
    calls: list[Call] = [(row.data_source, text, row.ground_truth, row.extra_info, 0) for row, text in cases]
    rows = (
        ManagerRow(
            row.tokens.tolist(),
            tokenizer.encode(text, add_special_tokens=False),
            row.columns,
            row.raw_prompt,
            row.origin,
        )
        for row, text in cases
    )
    request = request_for(rule, calls, rows)
    if not isinstance(request, WholeBatch):
        writer.send([caller.run([call], lambda index: None)[0] for call in request])
        return
    (outcome,) = caller.run([request], lambda index: None)
    writer.send([outcome] * len(cases) if isinstance(outcome, Failure) else outcome)


def _why(failure: Failure) -> str:
    return f"it returned {failure.detail}, not a finite score" if failure.kind == "invalid" else failure.detail


def _shown(outcome: Any) -> str:
    if isinstance(outcome, Failure):
        return f"FAILED: {_why(outcome).splitlines()[-1]}"
    remark = ", since the parser failed" if outcome.get("parse_failed") else ""
    return f"score {outcome['score']:g}{remark}"

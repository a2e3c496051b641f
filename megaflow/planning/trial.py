"""Try each rule on a few responses to the first rows, in a process that can be ended if it hangs."""

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from megaflow.algorithms.failures import POLICY
from megaflow.config.schema.data import DataConfig
from megaflow.data.prompts import Prompt, Prompts
from megaflow.data.read.columns import as_turns
from megaflow.forked import in_child
from megaflow.preflight.review import Review
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.peers.slime import ResponseTokens
from megaflow.rewards.service.scoring import Asked, ManagerRow, request_for
from megaflow.rewards.service.worker import Caller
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
    if review.agents:
        rows = [_as_episode(row) for row in rows]
    trials = []
    for section, rule in review.rules.items():
        if rule.calls_judge:
            review.skipped.append(f"the trial of the {section}, since it needs the judge; megaflow eval can try it")
        if rule.is_optional or rule.calls_judge:
            continue
        made_up = [(row, text) for row in rows for text in (_right_response(rule, row), _WRONG_RESPONSE)]
        cases = made_up + [(row, text) for row in rows for text in responses]
        outcomes = _within_deadline(rule, review.tokenizers["actor"], cases)
        if all(isinstance(outcome, Failure) and outcome.kind != POLICY for outcome in outcomes):
            # An agent may give the reward fields that a made-up episode lacks.
            (review.notes if review.agents else review.faults).append(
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


def _as_episode(row: Prompt) -> Prompt:
    """Give a row the entries of `extra_info` that every episode has."""
    if not isinstance(row.extra_info, dict):
        return row
    messages = [*as_turns(row.raw_prompt, "user"), {"role": "assistant", "content": _WRONG_RESPONSE}]
    extra_info = row.extra_info.copy()
    extra_info.update(num_turns=2, tool_rewards=[], turn_scores=[], messages=messages)
    return row._replace(extra_info=extra_info)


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
    try:
        return in_child(partial(_score, rule, tokenizer, cases), min(rule.timeout_s * len(cases), _LONGEST_WAIT_S))
    except TimeoutError as error:
        return [Failure("timeout", str(error))] * len(cases)
    except EOFError:
        return [Failure("error", "its process ended")] * len(cases)


def _score(rule: RewardFunction, tokenizer: Any, cases: list[tuple[Prompt, str]]) -> list[Any]:
    caller = Caller(rule, tokenizer)
    calls: list[Call] = [(row.data_source, text, row.ground_truth, row.extra_info, 0) for row, text in cases]
    rows = [
        ManagerRow(
            row.tokens.tolist(),
            tokenizer.encode(text, add_special_tokens=False),
            row.columns,
            row.raw_prompt,
            row.origin,
        )
        for row, text in cases
    ]
    asked = (Asked(row.raw_prompt, tokens=ResponseTokens(row.prompt, row.response, False)) for row in rows)
    request = request_for(rule, calls, rows, asked)
    if not isinstance(request, WholeBatch):
        return [caller.run([call], lambda index: None)[0] for call in request]
    (outcome,) = caller.run([request], lambda index: None)
    return [outcome] * len(cases) if isinstance(outcome, Failure) else list(outcome)


def _why(failure: Failure) -> str:
    return f"it returned {failure.detail}, not a finite score" if failure.kind == "invalid" else failure.detail


def _shown(outcome: Any) -> str:
    if isinstance(outcome, Failure) and outcome.kind == POLICY:
        return f"ranks last: {outcome.detail.splitlines()[-1]}"
    if isinstance(outcome, Failure):
        return f"FAILED: {_why(outcome).splitlines()[-1]}"
    remark = ", since the parser failed" if outcome.get("parse_failed") else ""
    return f"score {outcome['score']:g}{remark}"

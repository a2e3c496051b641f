"""Try each rule on made-up responses to the first rows, in a process that can be ended if it hangs."""

import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any

from megaflow.data.prompts import Prompt, Prompts
from megaflow.preflight.review import Review
from megaflow.rewards.caller import Caller
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.requests import ManagerRow, request_for
from megaflow.rewards.verdicts import Call, Failure, WholeBatch

_ROWS = 3
_LONGEST_WAIT_S = 60


def try_rewards(review: Review) -> list[dict[str, Any]]:
    """Return the outcome of each trial. A rule that fails on every one adds a fault to the review."""
    if not (review.inputs and isinstance(train := review.inputs.train, Prompts)):
        return []
    rows = [train[index] for index in range(min(len(train), _ROWS))]
    cases = [
        (row, text) for row in rows for text in (f"\\boxed{{{row.ground_truth}}}\n#### {row.ground_truth}", "No idea.")
    ]
    trials = []
    for section, rule in review.rules.items():
        outcomes = _within_deadline(rule, review.tokenizers["actor"], cases)
        if all(isinstance(outcome, Failure) for outcome in outcomes):
            review.faults.append(
                f"the {section} fails on {rows[0].origin}, and on all else tried:\n{_why(outcomes[0])}"
            )
        trials += [
            {"section": section, "origin": os.path.basename(row.origin), "response": text, "result": _shown(outcome)}
            for (row, text), outcome in zip(cases, outcomes, strict=True)
        ]
    return trials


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
    return (
        f"FAILED: {_why(outcome).splitlines()[-1]}" if isinstance(outcome, Failure) else f"score {outcome['score']:g}"
    )

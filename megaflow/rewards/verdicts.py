"""What goes to a reward worker, and what comes back."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# The data source, response, ground truth, extra_info and seed, and for a function that reads them, the prompt,
# the conversation and the tokens. A plain tuple, since millions are pickled.
type Call = tuple[str, str, Any, Any, int | None, *tuple[Any, ...]]
# The `score`, and whatever else the reward reports.
type Verdict = dict[str, Any]

INVALID = "invalid"  # a result that is no score, which ends the run
TOKEN_SCORES = "token_scores"  # in a manager's verdict: a score for each token of the response

_PLAIN = (float, str, int, bool, type(None))


class WholeBatch(NamedTuple):
    """One call for many responses. Only a manager class needs the last three."""

    calls: list[Call]
    prompts: list[list[int]]
    responses: list[list[int]]
    columns: list[dict[str, Any]]


class Failure(NamedTuple):
    kind: str
    detail: str


def to_verdict(result: Any) -> Verdict | Failure:
    """Turn a reward's result into a verdict. A bare number is recorded as `acc` too."""
    is_mapping = type(result) is not float and isinstance(result, Mapping)
    score = result.get("score") if is_mapping else result
    try:
        is_number = math.isfinite(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        is_number = False
    if not is_number:
        return Failure(INVALID, f"{result!r:.80}")
    return (dict(_flattened(result)) if is_mapping else {"acc": float(score)}) | {"score": float(score)}


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if type(value) in _PLAIN:
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", _plain(value)


def in_json_types(value: Any) -> Any:
    """Return a value in JSON's types, with its dicts left nested."""
    if isinstance(value, Mapping):
        return {str(name): in_json_types(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [in_json_types(item) for item in value]
    return _plain(value)


def _plain(value: Any) -> Any:
    """Return a value in JSON's types, which the driver can unpickle without the user's modules."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return dict(_flattened(value))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    try:
        return str(value) if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return str(value)

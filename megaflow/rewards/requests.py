"""Build what a reward's workers are sent, in the same way for training, `eval` and the plan's trial."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from megaflow.rewards.function import RewardFunction
from megaflow.rewards.verdicts import Call, WholeBatch


class ManagerRow(NamedTuple):
    """What a manager class sees of a response, beyond a function's arguments."""

    prompt: list[int]
    response: list[int]
    columns: dict[str, Any]
    raw_prompt: Any
    group: str


def request_for(reward: RewardFunction, calls: list[Call], rows: Iterable[ManagerRow]) -> list[Call] | WholeBatch:
    """Return the request for these calls.

    Only a manager reads the `rows`, so a generator of them costs other rewards nothing.
    """
    if not reward.takes_whole_batch:
        return calls
    whole = WholeBatch(calls, [], [], [])
    for row in rows if reward.manager_source else ():
        whole.prompts.append(row.prompt)
        whole.responses.append(row.response)
        whole.columns.append(row.columns | {"raw_prompt": row.raw_prompt, "uid": row.group})
    return whole

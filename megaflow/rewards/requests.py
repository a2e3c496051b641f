"""Build what a reward's workers are sent, in the same way for training, `eval` and the plan's trial."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from megaflow.rewards.function import RewardFunction
from megaflow.rewards.peers.slime import ResponseTokens
from megaflow.rewards.verdicts import Call, WholeBatch


class ManagerRow(NamedTuple):
    """What a manager class sees of a response, beyond a function's arguments."""

    prompt: list[int]
    response: list[int]
    columns: dict[str, Any]
    raw_prompt: Any
    group: str


class Asked(NamedTuple):
    """What a response answers."""

    raw_prompt: Any  # the text or the messages
    messages: list[dict[str, Any]] | None = None  # of an episode's last call, with its reply
    tokens: ResponseTokens | None = None  # a file of responses has none


def request_for(
    reward: RewardFunction, calls: list[Call], rows: Iterable[ManagerRow], asked: Iterable[Asked] = ()
) -> list[Call] | WholeBatch:
    """Return the request for these calls.

    Only some rewards read the `rows` or the `asked`, so generators of them cost the others nothing.
    """
    if reward.reads_conversation:
        pairs = zip(calls, asked, strict=True)
        calls = [(*call, each.raw_prompt, _conversation(each, call[1]), each.tokens) for call, each in pairs]
    if not reward.takes_whole_batch:
        return calls
    whole = WholeBatch(calls, [], [], [])
    for row in rows if reward.manager_source else ():
        whole.prompts.append(row.prompt)
        whole.responses.append(row.response)
        whole.columns.append(row.columns | {"raw_prompt": row.raw_prompt, "uid": row.group})
    return whole


def _conversation(asked: Asked, response: str) -> list[dict[str, Any]]:
    prompt = asked.raw_prompt
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return asked.messages or [*opening, {"role": "assistant", "content": response}]

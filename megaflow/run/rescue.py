"""Find out whether the trained roles have outlived a failure, and what has become of their weights."""

from collections.abc import Sequence

from megaflow.errors import RunError
from megaflow.roles.megatron import TrainedRole

_ANSWER_S = 15
_LEAST_PATIENCE_S = 120


def updates_on_ranks(roles: Sequence[TrainedRole], longest_step_s: float) -> list[set[int]] | None:
    """Return, for each role, how many updates its ranks have begun. If a rank has died or hangs, return None."""
    # The failed step's other work may still hold a pool. What is queued behind a failed call may never end.
    patience_s: float = _ANSWER_S
    if not any(role.has_failed_call for role in roles):
        patience_s = _LEAST_PATIENCE_S + 2 * longest_step_s
    try:
        for role in roles:
            role.pool.queue.submit(lambda: None).result(patience_s)
        return [set(role.updates_on_ranks().result(_ANSWER_S)) for role in roles]
    except (RunError, TimeoutError):
        return None

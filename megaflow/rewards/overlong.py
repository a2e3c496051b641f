"""DAPO's penalty on responses that run into the last tokens before the length limit."""

import math
from dataclasses import dataclass
from typing import Any

from megaflow.errors import UserError
from megaflow.rewards.verdicts import Verdict

_BUFFER = "overlong_buffer_cfg"
_BUFFER_DEFAULTS: dict[str, Any] = {"enable": True, "len": None, "penalty_factor": 1.0, "log": False}


@dataclass(frozen=True)
class OverlongPenalty:
    max_length: int
    buffer: int
    factor: float
    is_logged: bool

    def apply(self, verdict: Verdict, length: int) -> None:
        penalty = self.factor * max(length - (self.max_length - self.buffer), 0) / self.buffer
        verdict["score"] -= penalty
        if self.is_logged:
            verdict.update(overlong_reward=0.0 - penalty, overlong=penalty > 0)


def overlong_penalty(key: str, arguments: dict[str, Any], max_response_length: int) -> OverlongPenalty | None:
    """Read the penalty from `arguments`, which are the value of `key`."""
    given = arguments.get(_BUFFER) or {"enable": False}
    if set(arguments) - {"max_resp_len", _BUFFER} or not isinstance(given, dict) or set(given) - set(_BUFFER_DEFAULTS):
        raise UserError(
            f"{key}={arguments}: without a manager of your own, it takes only max_resp_len and "
            f"{_BUFFER}.{{{','.join(_BUFFER_DEFAULTS)}}}. A function's are custom_reward_function.reward_kwargs"
        )
    is_on, buffer, factor, is_logged = (_BUFFER_DEFAULTS | given).values()
    max_length = arguments.get("max_resp_len") or max_response_length
    if not isinstance(is_on, bool) or not isinstance(is_logged, bool):
        raise UserError(f"{key}.{_BUFFER}.enable and log should be true or false")
    if not is_on:
        return None
    if type(max_length) is not int:
        raise UserError(f"{key}.max_resp_len={max_length} should be a number of tokens")
    if type(buffer) is not int or not 0 < buffer <= max_length:
        raise UserError(f"{key}.{_BUFFER}.len={buffer} should be from 1 to the longest response's {max_length} tokens")
    if type(factor) not in (int, float) or not 0 <= factor < math.inf:
        raise UserError(f"{key}.{_BUFFER}.penalty_factor={factor} should be a number, at least 0")
    return OverlongPenalty(max_length, buffer, factor, is_logged)

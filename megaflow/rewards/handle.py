"""The driver's handle on one reward worker and its successors. Every call to them has a deadline."""

import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megaflow.errors import RunError, ray_reason
from megaflow.rewards.caller import SLICE_S
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.worker import RewardWorker, Surroundings

_POLL_S = 0.1
_TRAVEL_S = 1.0  # for a chunk to reach its worker and the outcomes to return
_START_DEADLINE_S = 300
_START_ATTEMPTS = 2


class Lost(Exception):
    """The worker is dead, or without a cause overdue."""

    def __init__(self, cause: str | None) -> None:
        self.cause = cause


class Handle:
    def __init__(self, reward: RewardFunction, while_waiting: Callable[[], None]) -> None:
        self._reward = reward
        self._while_waiting = while_waiting
        self._actor: Any = None
        self._scheduling: Any = "SPREAD"
        self._name = self._predecessor = ""

    def start(self, tokenizer: Any, surroundings: Surroundings) -> None:
        """Start a worker in the place of the one before, if any, and on its node."""
        self._predecessor = self._name
        for _ in range(_START_ATTEMPTS):
            self.kill()
            self._name = uuid.uuid4().hex
            self._actor = ray.remote(RewardWorker).options(num_cpus=0, scheduling_strategy=self._scheduling).remote()
            try:
                node = self._call("locate", _START_DEADLINE_S, self._name)
                self._scheduling = NodeAffinitySchedulingStrategy(node, soft=True)
                fault = self._call("start", _START_DEADLINE_S, self._reward, tokenizer, surroundings)
                break
            except Lost as loss:
                fault = loss.cause or f"it did not answer in {_START_DEADLINE_S} s"
        if fault:
            raise RunError(f"a {self._reward.section} worker could not start: {fault}")

    def score(self, chunk: int, tasks: list[Any]) -> tuple[list[Any], str]:
        outcomes, printed = self._call("score", SLICE_S + self._reward.timeout_s + _TRAVEL_S, chunk, tasks)
        return outcomes, printed

    def call_lost_in(self, chunk: int) -> int | None:
        """Return which of the chunk's calls the worker before this one was running, if that is known."""
        try:
            index: int | None = self._call("running_call", _START_DEADLINE_S, self._predecessor, chunk)
        except Lost:  # the next chunk will find that out again
            return None
        return index

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None

    def _call(self, method: str, deadline_s: float, *arguments: Any) -> Any:
        reply = getattr(self._actor, method).remote(*arguments)
        sent = time.monotonic()
        while True:
            self._while_waiting()
            is_overdue = time.monotonic() - sent > deadline_s  # before the last look, in case the driver was paused
            try:
                return ray.get(reply, timeout=_POLL_S)
            except ray.exceptions.GetTimeoutError:
                if is_overdue:
                    raise Lost(None) from None
            except ray.exceptions.RayError as error:
                raise Lost(ray_reason(error)) from None

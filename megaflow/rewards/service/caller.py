"""Call a reward on a chunk of responses, inside a worker. It imports no torch, unless a manager needs it."""

import asyncio
import contextlib
import inspect
import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from megaflow.algorithms.failures import ERROR, INFRASTRUCTURE, POLICY, TIMEOUT
from megaflow.config.secrets import scrubbed
from megaflow.data.read.sparse import SparseDict
from megaflow.errors import InfrastructureError, PolicyError, is_timeout
from megaflow.rewards.answers.scorers import SCORERS
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.verdicts import INVALID, Call, Failure, WholeBatch, to_verdict

# No call begins later than this after its chunk came, so the driver knows when any call is overdue.
SLICE_S = 0.25
SEVERAL = -1  # as a mark: more than one call is open
_IMMUTABLE = (str, int, float, bool, type(None))


class _ExtraInfo(SparseDict):
    """It also answers for the two entries that verl adds, which have nothing to say of a single turn."""

    def __missing__(self, name: str) -> Any:
        return None if name in self.nulls else {"num_turns": None, "rollout_reward_scores": {}}[name]


def _with_verls_entries(extra_info: Any) -> Any:
    if type(extra_info) not in (dict, SparseDict):
        return extra_info
    wrapped = _ExtraInfo(extra_info)
    wrapped.nulls = getattr(extra_info, "nulls", ())
    return wrapped


class Caller:
    def __init__(self, reward: RewardFunction, tokenizer: Any) -> None:
        self._reward = reward
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._function = reward.load()
        self._whole_batch: Callable[[WholeBatch], Any] = self._call_with_lists
        if reward.manager_source:
            from megaflow.rewards.manager import Manager

            self._whole_batch = Manager(reward, self._function, tokenizer)
        for name in reward.scorers:  # so that imports and first uses do not count against a call's time
            with contextlib.suppress(TimeoutError):
                SCORERS[name].judge(r"\boxed{\frac{\sqrt{2}}{2}}", 1)

    def run(self, tasks: list[Any], mark: Callable[[int], object]) -> list[Any]:
        """Return the outcomes of as many tasks as begin within the slice. `mark` is told which one is running."""
        if self._reward.is_async and not self._reward.takes_whole_batch:
            return self._loop.run_until_complete(self._score_together(tasks, mark))
        run = self._score_batch if self._reward.takes_whole_batch else self._score_one
        outcomes = []
        began = time.monotonic()
        last_start = began + SLICE_S
        for index, task in enumerate(tasks):
            mark(index)
            try:
                outcome = run(task)
            except BaseException as error:
                outcome = self._failure(error)
            self._end_if_forked(0)
            ended = time.monotonic()
            outcomes.append(overdue(self._reward) if ended - began > self._reward.timeout_s else outcome)
            if (began := ended) > last_start:
                break
        return outcomes

    def _score_one(self, call: Call) -> Any:
        if self._reward.source is None:
            return self._function(*call[:3])
        return to_verdict(self._settled(self._begin(call)))

    def _score_batch(self, whole: WholeBatch) -> Any:
        _seed(whole.calls[0][4])
        return self._whole_batch(whole)

    def _call_with_lists(self, whole: WholeBatch) -> Any:
        by_call = [(*call[:4], *call[5:]) for call in whole.calls]  # all but the seed
        columns = ([_own(value) for value in column] for column in zip(*by_call, strict=True))
        results = self._settled(self._function(*columns))
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(whole.calls):
            return Failure(INVALID, f"{results!r:.80} for {len(whole.calls)} responses")
        return [to_verdict(result) for result in results]

    async def _score_together(self, calls: list[Call], mark: Callable[[int], object]) -> list[Any]:
        started: list[asyncio.Task[Any]] = []
        last_start = time.monotonic() + SLICE_S
        for index, call in enumerate(calls):
            mark(index if all(task.done() for task in started) else SEVERAL)
            started.append(asyncio.create_task(self._score_in_time(call)))
            await asyncio.sleep(0)
            if time.monotonic() > last_start:
                break
        return await asyncio.gather(*started)

    async def _score_in_time(self, call: Call) -> Any:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._reward.timeout_s):
                outcome = to_verdict(await self._begin(call))
        except BaseException as error:
            outcome = self._failure(error)
        self._end_if_forked(0)
        return overdue(self._reward) if time.monotonic() - began >= self._reward.timeout_s else outcome

    def _begin(self, call: Call) -> Any:
        source, response, truth, extra_info, seed, *exchange = call
        _seed(seed)
        return self._function(
            source, response, _own(truth), _with_verls_entries(_own(extra_info)), *map(_own, exchange)
        )

    def _failure(self, error: BaseException) -> Failure:
        code = error.code if isinstance(error, SystemExit) else 1
        self._end_if_forked(code if isinstance(code, int) else int(code is not None))
        return Failure(_kind_of(error), scrubbed(traceback.format_exc().strip()))

    def _end_if_forked(self, status: int) -> None:
        """End this process if it is a reward's forked child.

        A reward's forked child that comes back here would go on as a second worker, and never end.
        """
        if os.getpid() != self._pid:
            os._exit(status)

    def _settled(self, result: Any) -> Any:
        is_pending = type(result) is not float and inspect.isawaitable(result)
        return self._loop.run_until_complete(result) if is_pending else result


def _kind_of(error: BaseException) -> str:
    if isinstance(error, PolicyError):
        return POLICY
    if isinstance(error, InfrastructureError):
        return INFRASTRUCTURE
    return TIMEOUT if is_timeout(error) else ERROR


def overdue(reward: RewardFunction) -> Failure:
    return Failure(TIMEOUT, f"it ran past {reward.section}.timeout_s={reward.timeout_s:g}")


def _own(value: Any) -> Any:
    """Copy a value, because a group's responses share their row's objects and a function may change them."""
    return value if type(value) in _IMMUTABLE else pickle.loads(pickle.dumps(value))


def _seed(seed: int | None) -> None:
    if seed is not None:
        import numpy as np

        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)

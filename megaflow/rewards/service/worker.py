"""The Ray actor that calls a reward on chunks of responses. It imports no torch, unless a manager needs it."""

import asyncio
import contextlib
import inspect
import mmap
import os
import pickle
import random
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray

from megaflow.algorithms.failures import ERROR, INFRASTRUCTURE, POLICY, TIMEOUT
from megaflow.config.secrets import adopt_secrets, known_secrets, scrubbed, without_secrets
from megaflow.data.read.sparse import SparseDict
from megaflow.errors import InfrastructureError, PolicyError, is_timeout
from megaflow.rewards.answers.scorers import SCORERS
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.verdicts import INVALID, Call, Failure, WholeBatch, to_verdict
from megaflow.tracking.console import notice, printable

# No call begins later than this after its chunk came, so the driver knows when any call is overdue.
SLICE_S = 0.25
SEVERAL = -1  # as a mark: more than one call is open
_IMMUTABLE = (str, int, float, bool, type(None))

MOST_CHARACTERS = 20_000  # in a minute
_MINUTE_S = 60
_MARK = struct.Struct("qq")  # a chunk's number, and the call in it that is running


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
    """Loads a reward in this process and calls it. An exception or a timeout becomes a `Failure`."""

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


class Prints:
    """Shows on the driver what the workers have printed, up to a limit for each minute."""

    def __init__(self, section: str) -> None:
        self._section = section
        self._lock = threading.Lock()
        self._minute_began = time.monotonic()
        self._characters = 0  # printed since then, shown or not

    def show(self, text: str) -> None:
        with self._lock:
            if time.monotonic() - self._minute_began > _MINUTE_S:
                self._minute_began = time.monotonic()
                self._characters = 0
            room = MOST_CHARACTERS - self._characters
            self._characters += len(text)
            sys.stderr.write(printable(text[: max(room, 0)]))
            if 0 <= room < len(text):
                sys.stderr.write("\n")
                notice(
                    f"the {self._section} printed over {MOST_CHARACTERS} characters in a minute; the rest is not shown"
                )


class DriverEnvironment(NamedTuple):
    """The driver's working directory and variables, which a user's code expects to find in a worker too."""

    folder: str
    environment: dict[str, str]  # for variables that the worker lacks
    overrides: dict[str, str]
    secrets: dict[str, str]

    @classmethod
    def of_driver(cls, overrides: dict[str, str]) -> "DriverEnvironment":
        inherited = {n: v for n, v in os.environ.items() if not n.startswith("RAY_") and "VISIBLE_DEVICES" not in n}
        return cls(os.getcwd(), inherited, overrides, known_secrets())

    def enter(self) -> None:
        """Make a worker's process look like the driver's."""
        os.environ.update(self.environment | dict(os.environ) | self.overrides)
        adopt_secrets(self.secrets)
        _outlive_sigterm()
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


class RewardWorker:
    """The actor. It has no async method, or Ray would run all of them off the main thread."""

    def locate(self, name: str) -> str:
        """Return this worker's node. It keeps a mark there, from which a successor learns which call it was lost in."""
        self._folder = worker_folder(name)
        self._folder.mkdir(parents=True)
        (self._folder / "mark").write_bytes(_MARK.pack(-1, SEVERAL))
        with (self._folder / "mark").open("r+b") as file:
            self._mark = mmap.mmap(file.fileno(), 0)
        return str(ray.get_runtime_context().get_node_id())

    def running_call(self, predecessor: str, chunk: int) -> int | None:
        with contextlib.suppress(OSError, struct.error):
            marked_chunk, index = _MARK.unpack((worker_folder(predecessor) / "mark").read_bytes())
            if marked_chunk == chunk and index != SEVERAL:
                return int(index)
        return None

    def start(self, reward: RewardFunction, tokenizer: Any, driver_environment: DriverEnvironment) -> str | None:
        """Load the reward. If that fails, return why."""
        driver_environment.enter()
        sys.stdout = sys.stderr = self._printed = (self._folder / "printed").open("a+", errors="backslashreplace")
        try:
            for source in filter(None, (reward.source, reward.manager_source)):
                source.unpack_neighbours(self._folder)
            self._caller = Caller(reward, tokenizer)
        except BaseException:
            return scrubbed(traceback.format_exc().strip())
        self._take_printed()  # the driver has shown what the files print on import
        return None

    def score(self, chunk: int, tasks: list[Any]) -> tuple[list[Any], str]:
        """Return the outcomes of the first tasks, and what they printed."""
        outcomes = self._caller.run(tasks, partial(_MARK.pack_into, self._mark, 0, chunk))
        return without_secrets(outcomes), self._take_printed()

    def _take_printed(self) -> str:
        self._printed.seek(0)
        printed = self._printed.read(2 * MOST_CHARACTERS)  # more than is shown, so that no secret is split
        self._printed.truncate(0)
        return scrubbed(printed)


def _outlive_sigterm() -> None:
    """Our Ray nodes block it, so that a preempted run can save. A reward's own subprocesses must not inherit that."""
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def worker_folder(name: str) -> Path:
    """Return a place for a worker's own files, on its node, which goes when the Ray session does."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "megaflow-rewards", name)

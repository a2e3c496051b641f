"""Run users' code, which may block: call it without holding up other episodes, and notice when it holds them up."""

import asyncio
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from megaflow.futures import RunningLoop

_SHOWN_FRAMES = 6


class OwnThread:
    """Runs plain functions in one thread of its own, which starts when it is first needed.

    A shared pool would make the episodes take turns, and would fill up with the calls that never return.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "agent")

    def __enter__(self) -> "OwnThread":
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown(wait=False)

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Return the result of a function that may be `async` or plain."""
        work = partial(function, *arguments, **options)
        try:
            if inspect.iscoroutinefunction(function):
                return await work()
            result = await asyncio.get_running_loop().run_in_executor(self._thread, _without_stop_iteration, work)
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:  # asyncio would let it end the whole loop
            raise RuntimeError(f"it called exit({error.code!r})") from error


async def call_in_own_thread(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Make a single call through an `OwnThread`."""
    with OwnThread() as thread:
        return await thread.call(function, *arguments, **options)


def users_traceback(error: Exception) -> str:
    """Return an error's traceback without the frames that only lead to users' code."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if "/megaflow/agents/" not in frame.filename]
    return "".join(described.format()).strip()


def _without_stop_iteration(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("it raised StopIteration") from error


class BlockWatch:
    """Measures for how long users' code blocks an event loop, and where. Run `watch` on another loop."""

    def __init__(self, loop: RunningLoop, least_s: float) -> None:
        """A pause under `least_s` counts as work."""
        self.seconds = 0.0  # for which the loop has been blocked, in all
        self.place = ""  # the stack at the latest block
        self._loop = loop
        self._least_s = least_s

    async def watch(self) -> None:
        thread = await asyncio.wrap_future(self._loop.submit(_thread_id()))
        while True:
            asked = time.monotonic()
            answer = asyncio.wrap_future(self._loop.submit(_thread_id()))
            while not (await asyncio.wait([answer], timeout=self._least_s))[0]:
                self.place = _stack_of(thread)
                self.seconds += time.monotonic() - asked
                asked = time.monotonic()
            await asyncio.sleep(self._least_s)


async def _thread_id() -> int:
    return threading.get_ident()


def _stack_of(thread: int) -> str:
    """Return the first frames of users' code, which have the call that should be awaited."""
    frames = traceback.extract_stack(sys._current_frames()[thread])
    ours = [index for index, frame in enumerate(frames) if "/asyncio/" in frame.filename]
    users = [frame for frame in frames[max(ours, default=0) + 1 :] if "/megaflow/" not in frame.filename]
    return "".join(traceback.format_list(users[:_SHOWN_FRAMES] or frames[-_SHOWN_FRAMES:])).rstrip()

"""Call users' functions, which may block, without holding up other episodes."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any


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

"""Combine futures. `gathered` and `then` take no thread and pass on a cancellation, so they suit single requests."""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any


class RunningLoop:
    """A loop that runs in a thread. It can take the place of the one on which SGLang's engine blocks."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=f"{name}-loop", daemon=True)
        self._thread.start()

    def submit[Result](self, work: Awaitable[Result]) -> Future[Result]:
        async def coroutine() -> Result:
            return await work

        return asyncio.run_coroutine_threadsafe(coroutine(), self._loop)

    def run_until_complete[Result](self, work: Awaitable[Result]) -> Result:
        return self.submit(work).result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()


def finished[Result](result: Result) -> Future[Result]:
    """Return a future that is done already."""
    future: Future[Result] = Future()
    future.set_result(result)
    return future


def when_done[Result](function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Call `function` in a new thread, once the futures among its arguments are done, with their results."""
    future: Future[Result] = Future()

    def finish() -> None:
        try:
            results([argument for argument in arguments if isinstance(argument, Future)])
            future.set_result(function(*(a.result() if isinstance(a, Future) else a for a in arguments)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=finish, daemon=True).start()
    return future


def results(futures: list[Future]) -> None:
    """Wait for all, or for the first failure: what was queued behind it may never finish."""
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future in done:
            future.result()


def settle[Result](future: Future[Result], outcome: Result | BaseException) -> None:
    """Give a future its result or its failure, unless it has been cancelled or has failed already."""
    with suppress(InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def gathered[Part](parts: Sequence[Future[Part]]) -> Future[list[Part]]:
    """Return the future of all the parts' results, or of their first failure. Cancelling it cancels them."""
    whole: Future[list[Part]] = Future()
    arrivals = itertools.count(1)

    def on_part(part: Future[Part]) -> None:
        failure = CancelledError() if part.cancelled() else part.exception()
        if failure:
            settle(whole, failure)
        elif next(arrivals) == len(parts):
            settle(whole, [each.result() for each in parts])

    _cancel_with(whole, parts)
    for part in parts:
        part.add_done_callback(on_part)
    return whole


def then[Source, Result](source: Future[Source], function: Callable[[Source], Result]) -> Future[Result]:
    """Return the future of a function of another's result. It runs in the thread that gives that result."""
    future: Future[Result] = Future()

    def on_source(_: Future[Source]) -> None:
        try:
            settle(future, function(source.result()))
        except BaseException as error:
            settle(future, error)

    _cancel_with(future, [source])
    source.add_done_callback(on_source)
    return future


def _cancel_with(future: Future, sources: Sequence[Future]) -> None:
    unfinished = list(sources)

    def pass_on(_: Future) -> None:
        if future.cancelled():
            for source in unfinished:
                source.cancel()
        unfinished.clear()  # or the futures would hold each other, with their results, until a full collection

    future.add_done_callback(pass_on)

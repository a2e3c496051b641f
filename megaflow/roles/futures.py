"""Futures of work in flight, of which there may be too many for a thread each, and which may be cancelled."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress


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

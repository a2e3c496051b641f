"""How a worker method declares the way its input is dealt out and its result is collected."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any


class Dispatch(Enum):
    ALL = auto()  # every worker gets the same arguments
    SPLIT = auto()  # the first argument's rows are balanced over the replicas, and copied within each


class Collect(Enum):
    WORKERS = auto()  # a list, by worker
    REPLICAS = auto()  # a list, by replica, each from the worker that holds its outputs
    ROWS = auto()  # the replicas' batches as one, in the order of the input's rows


def remote[Method: Callable[..., Any]](
    dispatch: Dispatch = Dispatch.ALL, collect: Collect = Collect.WORKERS
) -> Callable[[Method], Method]:
    def declare(method: Method) -> Method:
        vars(method).update(dispatch=dispatch, collect=collect)
        return method

    return declare

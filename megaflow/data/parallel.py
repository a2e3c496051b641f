"""Spread work on a large file's rows over this machine's cores."""

import ctypes
import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_BLOCKS_BEFORE_FORKING = 8
_MOST_PROCESSES = 16  # one process reads the file, and cannot feed more
_PR_SET_PDEATHSIG = 1

_work: Callable[[Any], Any]


def map_blocks[Item, Result](
    work: Callable[[tuple[Item, ...]], Result], items: Iterable[Item], block_size: int
) -> Iterator[Result]:
    """Yield the result of `work` on each block of items, in order. Only a few blocks are in memory at a time."""
    blocks = itertools.batched(items, block_size)
    yield from map(work, itertools.islice(blocks, _BLOCKS_BEFORE_FORKING))
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    # Forked, so that they have the tokenizer without importing transformers again. They start with the first block.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _enter, (work,)) as pool:
        running: deque[Future[Result]] = deque()
        for block in blocks:
            running.append(pool.submit(_run, block))
            if len(running) > 2 * processes:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _enter(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads did not survive the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _run(block: Any) -> Any:
    return _work(block)

"""Read the rows that a data key names, in any format and from any source, and process them on all cores."""

import ctypes
import hashlib
import heapq
import itertools
import lzma
import multiprocessing
import os
import random
import signal
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from megaflow.config.schema.data import DataConfig
from megaflow.data.read.csv_files import read_csv
from megaflow.data.read.formats import KNOWN_ENDINGS, MOST_ARRAY_BYTES, TABLE_FORMATS, format_of
from megaflow.data.read.json_files import read_json
from megaflow.data.read.reasoning_gym import generated_rows, names_task, tasks_among
from megaflow.data.read.sources import RowSource, find_sources
from megaflow.errors import UserError

_BLOCKS_BEFORE_FORKING = 8
_MOST_PROCESSES = 16  # one process reads the file, and cannot feed more
_PR_SET_PDEATHSIG = 1

_work: Callable[[Any], Any]


class Row(NamedTuple):
    origin: str  # where a person would look for it: "train.jsonl, line 3"
    columns: dict[str, Any]


def read_rows(key: str, patterns: Any, config: DataConfig | None = None, has_truths: bool = False) -> Iterator[Row]:
    """Yield the rows of `patterns`, the value of the config key `key`: a path, glob or Hub name, or a list of them.

    In a CSV file, the columns that `config` names help to find the header. With `has_truths`, a ground truth's cell
    there may spell a list.
    """
    for pattern in patterns if isinstance(patterns, list) else [patterns]:
        if names_task(pattern):
            yield from itertools.starmap(Row, generated_rows(key, pattern))
        else:
            yield from _read_files(key, pattern, config or DataConfig(), has_truths)


class RowLimit(NamedTuple):
    """Keeps at most `most` rows, in their own order: the first ones, or with a `seed` a random choice."""

    most: int = -1
    seed: int | None = None

    def kept(self, rows: Iterable[Row]) -> Iterable[Row]:
        if self.most <= 0:
            return rows
        if self.seed is None:
            return itertools.islice(rows, self.most)
        lottery = random.Random(self.seed)
        chosen = heapq.nsmallest(self.most, enumerate(rows), key=lambda _: lottery.random())
        return [row for _, row in sorted(chosen)]


ALL_ROWS = RowLimit()


def _read_files(key: str, pattern: Any, config: DataConfig, has_truths: bool) -> Iterator[Row]:
    for source in find_sources(key, [pattern]):
        try:
            yield from itertools.starmap(Row, _read(key, source, config, has_truths))
        except UnicodeError:
            raise UserError(
                f"{key}: {source.name} is not UTF-8 text (it may be in a Windows code page, or compressed); "
                "save it as UTF-8"
            ) from None
        except MemoryError:
            raise UserError(
                f"{key}: reading {source.name} takes more memory than this process may have. A JSON array, up to its "
                f"limit of {MOST_ARRAY_BYTES >> 30} GiB, is held in memory whole; JSONL is read a row at a time"
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{key}: cannot read {source.name}: {error}") from None


def files_checksum(key: str, patterns: Any) -> str:
    """Return one checksum of the files' contents and order, whatever their names."""
    whole = hashlib.sha256()
    for pattern in tasks_among(patterns):
        for _, columns in generated_rows(key, pattern):  # a few tasks' problems differ from one process to the next
            whole.update(ascii(columns["prompt"]).encode())
    for source in find_sources(key, patterns):
        for path in filter(Path.is_file, source.files):  # a pipe cannot be read again
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def _read(key: str, source: RowSource, config: DataConfig, has_truths: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    if all(format_of(path) in TABLE_FORMATS for path in source.files):
        from megaflow.data.read.tables import read_tables  # which imports pyarrow

        return read_tables(key, source.name, source.files)
    path = source.files[0]
    suffix = format_of(path)
    if suffix is None:
        raise UserError(f"{key}: {path} should end in one of {KNOWN_ENDINGS}")
    return read_csv(path, config, has_truths) if suffix in (".csv", ".tsv") else read_json(path)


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

"""A batch of prompts as a generator's requests, and the future of its responses, which can be read as they finish."""

import itertools
import math
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future

import numpy as np
import torch

from megaflow.batch import Batch, Ragged
from megaflow.data.prefixes import rows_by_prompt
from megaflow.data.routes import routes_column
from megaflow.engines.sglang.messages import Request, Response
from megaflow.engines.sglang.settings import Sampling
from megaflow.errors import RunError
from megaflow.roles.generator import Generator

LOOK_EVERY_S = 0.5  # whether any replica is left to answer


class PastLengths:
    """How long each prompt's longest response was last time. Those that were long begin first, and so end sooner."""

    def __init__(self) -> None:
        self._by_prompt: dict[int, int] = {}
        self._total = 0

    def expected(self, prompt: torch.Tensor) -> float:
        """Return the prompt's last length, or for a new prompt the mean of all."""
        return self._by_prompt.get(_key(prompt), self._total / max(len(self._by_prompt), 1))

    def record(self, prompt: torch.Tensor, length: int) -> None:
        key = _key(prompt)
        self._total += length - self._by_prompt.get(key, 0)
        self._by_prompt[key] = length


def _key(prompt: torch.Tensor) -> int:
    return hash(prompt.numpy().tobytes())


def responses_to(
    batch: Batch, sampling: Sampling, generator: Generator, replicas: int, past: PastLengths
) -> Iterator[tuple[list[int], list[Response]]]:
    """Request a response for each row's `prompts` and `seed`. Yield rows with their responses, as those finish."""
    prompts = batch["prompts"].rows()
    seeds = batch["seed"].tolist()
    fair_share = math.ceil(len(batch) / replicas)  # a larger group is divided, or some replica would get nothing
    by_prompt = sorted(rows_by_prompt(batch), key=lambda rows: -past.expected(prompts[rows[0]]))
    groups = [part for rows in by_prompt for part in itertools.batched(rows, fair_share)]
    futures = generator.submit(
        [[Request(prompts[row].numpy(), sampling, seeds[row]) for row in rows] for rows in groups]
    )
    row_of = dict(zip(futures, itertools.chain(*groups), strict=True))
    done: queue.SimpleQueue[Future[Response]] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(done.put)
    try:
        while row_of:
            try:
                finished = [done.get(timeout=LOOK_EVERY_S)]
            except queue.Empty:
                generator.require_a_replica()
                continue
            finished += [done.get() for _ in range(done.qsize())]
            yield [row_of.pop(future) for future in finished], [future.result() for future in finished]
        lengths = dict(zip(itertools.chain(*groups), (len(each.result().tokens) for each in futures), strict=True))
        for rows in by_prompt:
            past.record(prompts[rows[0]], max(lengths[row] for row in rows))
    finally:
        for future in row_of:
            future.cancel()


def response_columns(responses: Sequence[Response]) -> Batch:
    lengths = [len(response.tokens) for response in responses]
    tokens = np.concatenate([np.empty(0, np.int32), *(response.tokens for response in responses)])
    log_probs = np.concatenate([np.empty(0, np.float32), *(response.log_probs for response in responses)])
    return Batch(
        responses=Ragged(torch.from_numpy(tokens), lengths),
        response_mask=Ragged(torch.ones(len(tokens), dtype=torch.bool), lengths),
        rollout_log_probs=Ragged(torch.from_numpy(log_probs), lengths),
        truncated=torch.tensor([response.is_truncated for response in responses], dtype=torch.bool),
        cached_tokens=torch.tensor([response.cached_tokens for response in responses], dtype=torch.long),
    ).join(routes_column([response.routes for response in responses]))


class Generation(Future[Batch]):
    def __init__(self, prompts: Batch) -> None:
        super().__init__()
        self.prompts = prompts
        self._prompt_tokens = prompts["prompts"].rows()
        self._pieces: list[tuple[list[int], Batch]] = []
        self._changed = threading.Condition()

    def arrivals(self) -> Iterator[tuple[list[int], Batch]]:
        """Return rows of `prompts` with their responses, from the first on. Raises if the generation fails."""
        for index in itertools.count():
            with self._changed:
                while index == len(self._pieces) and not self.done():
                    self._changed.wait()
            if index == len(self._pieces):
                self.result()
                return
            yield self._pieces[index]

    def add(self, rows: list[int], responses: Batch) -> None:
        """Hand out some rows' responses, with their prompts' tokens, by which a scorer sees reasoning left open."""
        tokens = [self._prompt_tokens[row] for row in rows]
        piece = responses.join(prompts=Ragged(torch.cat(tokens), [len(prompt) for prompt in tokens]))
        with self._changed:
            self._pieces.append((rows, piece))
            self._changed.notify_all()

    def end_with(self, work: Future[Batch]) -> None:
        try:
            self.set_result(work.result())
        except CancelledError:
            self.set_exception(RunError("the run ended before its responses were sampled"))
        except BaseException as error:
            self.set_exception(error)
        with self._changed:
            self._changed.notify_all()

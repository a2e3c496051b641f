"""The sampler: SGLang replicas on a pool, which sample responses and take a trainer's weights."""

import itertools
import math
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from megaflow.agents.requests import checked_limits
from megaflow.batch import Batch, Ragged
from megaflow.call_arguments import as_count, as_list, as_number, as_token_ids
from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Deployment, Metrics, Role
from megaflow.episode import ragged
from megaflow.errors import RunError, UserError
from megaflow.futures import finished
from megaflow.inference.fleet import Fleet
from megaflow.inference.generator import LOOK_EVERY_S, NoReplicaLeft
from megaflow.inference.path_check import check_paths
from megaflow.inference.sync import WeightSync
from megaflow.inference.worker import RolloutWorker
from megaflow.sampling.messages import Request, Response, Sampling, seed_of
from megaflow.sampling.settings import EngineSettings, sends_whole_tensors
from megaflow.tracking.profiler import ProfileOrder
from megaflow.trainer.client import Trainer
from megaflow.weights.layout import RolloutLayout

_MOST_RECOVERIES = 2
_MOST_SAMPLES = 1 << 22  # of one call


@dataclass(frozen=True)
class Sample:
    """One response to a prompt."""

    tokens: list[int]  # with the token that ended it
    log_probs: list[float]  # of each token, at the temperature and before top-p and top-k
    temperature: float
    truncated: bool  # whether `max_tokens` ended it
    weights_version: int  # the optimizer steps behind the weights that sampled it


class PastLengths:
    """How long each prompt's longest response was last time. Those that were long begin first, and so end sooner."""

    def __init__(self) -> None:
        self._by_prompt: dict[int, int] = {}
        self._total = 0

    def expected(self, prompt: np.ndarray) -> float:
        """Return the prompt's last length, or for a new prompt the mean of all."""
        return self._by_prompt.get(hash(prompt.tobytes()), self._total / max(len(self._by_prompt), 1))

    def record(self, lengths: Iterable[tuple[np.ndarray, int]]) -> None:
        """Take note of some responses, each given as its prompt and its length."""
        longest = {hash(prompt.tobytes()): length for prompt, length in sorted(lengths, key=lambda pair: pair[1])}
        self._total += sum(length - self._by_prompt.get(key, 0) for key, length in longest.items())
        self._by_prompt |= longest


class Sampler(Role):
    """Unless it reads the model's files itself, it serves only after a whole `load_weights`."""

    def __init__(self, deployment: Deployment, settings: EngineSettings) -> None:
        config = settings.config
        super().__init__("rollout", RolloutWorker, deployment, config.replica_size, config.replicas_per_device)
        self.layout = RolloutLayout.of(config, self.pool.size, sends_whole_tensors(config))
        self.settings = replace(settings, replicas=config.replicas_on(self.pool.size))
        self.fleet = Fleet(self.group, self.settings, self.has_own_pool)
        self.generator = self.fleet.generator
        self.after_sync: Callable[[], None] = lambda: None
        # Versions of the source's weights: the last that was sent, and the last that has arrived.
        self.sent_version = 0
        self.served_version = 0
        self.past_lengths = PastLengths()
        self._calls = itertools.count()
        self._source: Trainer | None = None
        self._sync: WeightSync | None = None
        self._synced_replicas: list[int] | None = None  # the fleet's own list, for which `_sync` was connected
        self._has_weights = settings.reads_weights
        self.started = self.submit("start", Residence.ALL, self.fleet.start)

    def sample(
        self,
        prompts: Iterable[Sequence[int]],
        n: int = 1,
        *,
        max_tokens: int,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Future[list[list[Sample]]]:
        """Return a group of `n` samples for each prompt, which is a list of token ids.

        `temperature`, `top_p` and `top_k` default to the keys of those names under `rollout`. A response also ends with
        the token that completes a `stop` string.
        """
        self.require_open()
        n = as_count(n, "n")
        sampling = self._checked_sampling(max_tokens, temperature, top_p, top_k, stop)
        rows = self._checked_prompts(prompts, sampling.max_tokens)
        if len(rows) * n > _MOST_SAMPLES:
            raise UserError(f"{len(rows)} prompts x n={n} are over the limit of {_MOST_SAMPLES} samples in a call")
        call = next(self._calls)
        requests = [
            Request(rows[index // n], sampling, seed_of(self.settings.seed, "sample", call, index))
            for index in range(len(rows) * n)
        ]

        def sample() -> list[list[Sample]]:
            responses = dict(itertools.chain.from_iterable(self.as_finished(self.request(requests, len(requests)))))
            self.past_lengths.record((requests[index].prompt, len(each.tokens)) for index, each in responses.items())
            samples = [_as_sample(responses[index], sampling.temperature) for index in range(len(requests))]
            return [list(group) for group in itertools.batched(samples, n)]

        return self.serve("gen", sample)

    def request(self, requests: Sequence[Request], batch_size: int) -> list[Future[Response]]:
        """Begin some of a batch's requests. Those with one prompt go to one replica, which computes it once."""
        by_prompt: dict[bytes, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_prompt[request.prompt.tobytes()].append(index)
        longest_first = sorted(
            by_prompt.values(), key=lambda same: -self.past_lengths.expected(requests[same[0]].prompt)
        )
        fair_share = math.ceil(batch_size / self.settings.replicas)  # a larger group could leave a replica idle
        groups = [part for same in longest_first for part in itertools.batched(same, fair_share)]
        futures = self.generator.submit([[requests[index] for index in group] for group in groups])
        by_index = dict(zip(itertools.chain(*groups), futures, strict=True))
        return [by_index[index] for index in range(len(requests))]

    def as_finished[Result](self, futures: list[Future[Result]]) -> Iterator[list[tuple[int, Result]]]:
        """Yield the futures' places and results, a few at a time. On a failure, those still open are cancelled."""
        place_of = {future: place for place, future in enumerate(futures)}
        done: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        try:
            while place_of:
                try:
                    ended = [done.get(timeout=LOOK_EVERY_S)]
                except queue.Empty:
                    self.generator.require_a_replica()
                    continue
                ended += [done.get() for _ in range(done.qsize())]
                yield [(place_of.pop(future), future.result()) for future in ended]
        finally:
            for future in place_of:
                future.cancel()

    @property
    def is_up_to_date(self) -> bool:
        """Say whether a sync has followed the source's last update."""
        return self._source is None or self.sent_version == self._source.version

    @property
    def _has_dropped_its_weights(self) -> bool:
        return self.settings.drops_weights and self.pool.residences[self] is Residence.NONE

    def reside(self, residence: Residence) -> None:
        if residence < Residence.ALL:
            self._pause()
        if self.settings.drops_weights and residence < Residence.WEIGHTS:
            self._has_weights = False
        if self.settings.config.free_cache_engine:
            self.fleet.call(RolloutWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL)

    def submit[Result](self, phase: str, need: Residence, work: Callable[[], Result]) -> Future[Result]:
        """Queue work that does not count the pool as busy. It mostly waits, and the generator times the sampling."""
        return self.deployment.pools.submit(phase, {self: need}, work)

    def stop(self) -> Future[object]:
        def stop() -> None:
            self.generator.pause()
            self.fleet.call(RolloutWorker.stop)

        return self.pool.queue.submit(stop)

    def begin_profile(self, order: ProfileOrder) -> Future[Any]:
        return self.pool.queue.submit(self.fleet.call, RolloutWorker.begin_profile, order)

    def end_profile(self) -> Future[Any]:
        return self.pool.queue.submit(self.fleet.call, RolloutWorker.end_profile)

    def use_tokenizer(self, tokenizer: Any) -> Future[Any]:
        """Give the replicas the tokenizer, without which they pass over stop strings."""
        return self.submit("start", Residence.ALL, partial(self.fleet.use_tokenizer, tokenizer))

    def check_paths(self, limit: float, trainer: Trainer | None = None) -> None:
        """Raise unless each of SGLang's paths gives the trainer's log-probs, or without one those of the others."""
        probes = self.serve("start", lambda: self.group.call(RolloutWorker.probe).result()).result()
        if trainer is None:
            check_paths(self.name, probes, limit)
            return

        def trainers_log_probs(rows: Batch) -> Ragged:
            # A `Cluster` may have a smaller budget than these few tokens, since it knows no lengths beforehand.
            longest = max(rows["prompts"].lengths) + max(rows["responses"].lengths)
            limits = replace(trainer.limits, max_tokens=max(trainer.limits.max_tokens, longest))
            infer = partial(trainer.infer, rows, limits)
            return trainer.submit("start", Residence.WEIGHTS, infer).result()["log_probs"]

        check_paths(self.name, probes, limit, trainers_log_probs)
        if self._has_dropped_its_weights:  # to make room for the trainer's pass
            self.load_weights(trainer).result()

    def check_routes(self) -> Future[Any]:
        """Fail unless every replica returns its tokens' experts."""
        return self.serve("start", lambda: self.group.call(RolloutWorker.check_routes).result())

    def log_probs(self, batch: Batch, patience_s: float = math.inf) -> Future[Batch]:
        """Return the log-probs of the given responses' tokens, at no temperature, as `rollout_log_probs`.

        If the engines find no room within `patience_s`, or are all lost, the result has no rows.
        """
        pairs = zip(batch["prompts"].rows(), batch["responses"].rows(), strict=True)
        groups = [[Request(torch.cat(pair).numpy(), Sampling(0), 0, scored_tokens=len(pair[1]))] for pair in pairs]

        def score() -> Batch:
            futures = self.generator.submit(groups)
            end = time.monotonic() + patience_s
            while wait(futures, LOOK_EVERY_S).not_done:
                if time.monotonic() > end or not self.generator.serving:
                    for future in futures:
                        future.cancel()
                    return Batch()
            return Batch(rollout_log_probs=ragged([each.result().log_probs for each in futures], np.float32))

        return self.serve("gen", score)

    def load_weights(self, source: Trainer) -> Future[Metrics]:
        """Reshard the source's weights into every replica, and flush their prefix caches."""
        assert self._source in (None, source), "a rollout serves one model"
        self._source = source
        version = self.sent_version = source.version
        replacing = self._replace_lost() if self.fleet.needs_the_pool else finished(None)

        def sync() -> Metrics:
            replacing.result()
            source.require_unbroken()
            self._has_weights = False
            self.fleet.take_in_replacements()
            self._pause()
            replicas = self.fleet.up
            metrics = self._sync_to(source, replicas).run(version) if replicas else {}
            for replica in replicas:
                self.generator.restore(replica)
            self._has_weights = True
            self.served_version = version
            if self.has_own_pool:
                self._resume()
            self.after_sync()
            return metrics

        return self.deployment.pools.submit(
            "update_weights", {source: Residence.WEIGHTS, self: Residence.WEIGHTS}, sync
        )

    def despite_losses[Result](self, work: Callable[[], Result]) -> Result:
        """Do work that waits for responses. If every replica is lost, do it again once their replacements serve."""
        for _ in range(_MOST_RECOVERIES):
            try:
                return work()
            except NoReplicaLeft:
                assert self._source
                self._replace_lost().result()
                self.load_weights(self._source).result()
        return work()

    def _replace_lost(self) -> Future[None]:
        return self.submit("start", Residence.ALL, self.fleet.wait_for_replacements)

    def _sync_to(self, source: Trainer, replicas: list[int]) -> WeightSync:
        """Return the sync to the replicas that are up. It is connected anew whenever one has left or joined."""
        if self._sync is None or replicas is not self._synced_replicas:
            megabytes = self.settings.config.checkpoint_engine.update_weights_bucket_megabytes
            bucket = int(megabytes * 2**20) // self.deployment.dtype.itemsize
            self._sync = WeightSync(source, self.group, self.layout, replicas, source.pool is self.pool, bucket)
            self._synced_replicas = replicas
        return self._sync

    def _pause(self) -> None:
        if self.settings.samples_ahead:
            self.generator.pause()
            self.fleet.call(RolloutWorker.pause)

    def _resume(self) -> None:
        if self.generator.paused.is_running:
            self.fleet.call(RolloutWorker.resume)
            self.generator.resume()

    def serve[Result](self, phase: str, work: Callable[[], Result]) -> Future[Result]:
        """Queue work that needs the engines, with their weights and their cache."""
        reload = self.load_weights(self._source) if self._has_dropped_its_weights and self._source else None

        def serve() -> Result:
            if reload is not None:
                reload.result()
            if not self._has_weights:
                raise RunError("the rollout engines serve nothing until a whole weight sync has succeeded")
            self._resume()
            return work()

        return self.submit(phase, Residence.ALL, serve)

    def _checked_sampling(self, max_tokens: Any, temperature: Any, top_p: Any, top_k: Any, stop: Any) -> Sampling:
        keys = self.settings.config
        if temperature is None:
            temperature = keys.temperature
        if top_p is None:
            top_p = keys.top_p
        if top_k is None:
            top_k = keys.top_k
        stops, _ = checked_limits(stop, None)
        if top_p == 0:
            raise UserError("top_p=0 leaves no token to sample; for greedy decoding, set temperature=0")
        return Sampling(
            max_tokens=as_count(max_tokens, "max_tokens"),
            temperature=as_number(temperature, "temperature", least=0),
            top_p=as_number(top_p, "top_p", least=0, most=1),
            top_k=-1 if top_k in (-1, 0) else as_count(top_k, "top_k"),
            stop=tuple(stops),
        )

    def _checked_prompts(self, prompts: Any, max_tokens: int) -> list[np.ndarray]:
        settings = self.settings
        rows = []
        for index, prompt in enumerate(as_list(prompts, "prompts", "lists of token ids")):
            rows.append(as_token_ids(prompt, f"prompts[{index}]", settings.model.spec.vocab))
            if len(rows[-1]) + max_tokens > settings.max_length:
                raise UserError(
                    f"the {len(rows[-1])} tokens of prompts[{index}] and max_tokens={max_tokens} are over "
                    f"rollout.max_model_len={settings.max_length}"
                )
        return [row.numpy() for row in rows]


def _as_sample(response: Response, temperature: float) -> Sample:
    return Sample(
        tokens=response.tokens.tolist(),
        log_probs=response.log_probs.tolist(),
        temperature=temperature,
        truncated=response.is_truncated,
        weights_version=response.weights_version,
    )

"""A sampler and a reward in this process, under the real feed and the real scoring pipeline."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from megaflow.experience.batches import WholeBatches
from megaflow.experience.rows import RowStream
from megaflow.inference.client import PastLengths
from megaflow.roles.rollout import Rollout
from megaflow.sampling.messages import Response
from megaflow.scoring.scorer import Scorer
from tests.support.runs import tiny_setup


class InMemoryRollout(Rollout):
    """Answers each request with tokens that follow from its seed. Requests of a prompt in `held` wait for `release`."""

    def __init__(self, actor):
        self.settings = SimpleNamespace(seed=0)
        self.generator = SimpleNamespace(require_a_replica=lambda: None)
        self.past_lengths = PastLengths()
        self.sent_version = 0
        self.requests = []
        self.held = set()
        self._waiting = []
        self._source = actor
        self._pool = ThreadPoolExecutor(1)

    def serve(self, phase, work):
        return self._pool.submit(work)

    def request(self, requests, batch_size):
        self.requests += requests
        futures = [Future() for _ in requests]
        for request, future in zip(requests, futures, strict=True):
            if request.prompt.tobytes() in self.held:
                self._waiting.append((request, future))
            else:
                future.set_result(self._response(request))
        return futures

    def release(self):
        for request, future in self._waiting:
            future.set_result(self._response(request))

    def _response(self, request):
        random = np.random.default_rng(request.seed)
        length = int(random.integers(1, request.sampling.max_tokens + 1))
        tokens = random.integers(10, 60, length, np.int32)
        is_truncated = length == request.sampling.max_tokens
        return Response(tokens, -np.ones(length, np.float32), is_truncated, 0, self.sent_version)


class InMemoryRule:
    """Calls `verdict_of(episode)` as each episode arrives."""

    function = SimpleNamespace(overlong=None, is_optional=False)
    columns = ("origin", "ground_truth")

    def __init__(self, verdict_of):
        self._verdict_of = verdict_of

    def score(self, arrivals, budget, phase, is_whole):
        return {episode.id: self._verdict_of(episode) for episodes in arrivals for episode in episodes}, {}


def by_first_token(episode):
    return {"score": float(episode.transcript[0])}


def feed_in_memory(model, folder, *keys, verdict_of=by_first_token):
    """Return a feed's source of eight prompts, four a step, and its sampler."""
    setup = tiny_setup(model, folder, *keys)
    actor = SimpleNamespace(config=setup.config, version=0, update_steps=[0], note_sampling=lambda version: None)
    actor.staleness = lambda batch: 0
    rollout = InMemoryRollout(actor)
    scorer = Scorer("reward", setup.config.reward, setup.tokenizer, InMemoryRule(verdict_of))
    rows = RowStream(setup.inputs.train, "checksum", setup.config)
    return WholeBatches(rows, actor, rollout, scorer.score), rollout


def step_of(source, step):
    batch, scores = source.sample(source.prompts_for(step), step)
    source.sample_ahead(step + 1)
    return batch.join(scores)

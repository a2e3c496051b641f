"""Record an episode in token ids, as it is played. Every way of writing an agent samples through it.

- A call whose prompt begins with an earlier call's prompt and reply extends that call. Any other is a branch.
- A row is a chain of calls that each extend the one before. Each sampled token is trained in exactly one row.
- A call gets the least of its own cap, the budget left and the context left, so nothing is cut afterwards.
- Only a reply that reaches its caller is recorded. Any other costs nothing, and is kept for a retry of its request.
- Under routing replay, a token has the experts of the first call on its path that computed it.
"""

import asyncio
import bisect
import hashlib
import math
import time
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from megaflow.agents.task import EpisodeLimit
from megaflow.episode import GIVEN, Trajectory
from megaflow.packing.prefixes import common_length
from megaflow.sampling.messages import Request, Response, Sampling, seed_of

type Generate = Callable[[Request], Awaitable[Response]]

_OVER = "the episode is over"


class EpisodeLimits(NamedTuple):
    """What an episode may use, besides the tokens that its `Sampling` allows in all."""

    context: int
    turn_tokens: int | None = None
    turns: int | None = None


@dataclass(eq=False)
class ModelCall:
    number: int
    path: np.ndarray  # the prompt, and then the sampled tokens
    response: Response
    parent: "ModelCall | None"  # the call that this one extends
    reusable_tokens: int  # of the prompt, which earlier calls had computed
    request_key: Hashable
    reward: float | None = None
    trained: np.ndarray | None = None  # for each sampled token, if not all are
    part: int = 0  # of the episode, where it has several scores
    depth: int = field(init=False)  # the calls on its path, itself among them

    def __post_init__(self) -> None:
        self.depth = self.parent.depth + 1 if self.parent else 1

    @property
    def prompt(self) -> np.ndarray:
        return self.path[: len(self.path) - len(self.response.tokens)]

    @property
    def cost(self) -> int:
        """Return the tokens that it takes of the budget: those that it adds to its parent's, or else its reply."""
        return len(self.path) - len(self.parent.path) if self.parent else len(self.response.tokens)


@dataclass
class Remarks:
    """What an agent's loop has to say of an episode, besides its tokens."""

    counts: Counter[str] = field(default_factory=Counter)
    tool_seconds: float = 0
    tool_rewards: list[float] = field(default_factory=list)
    extra_fields: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # a loop's own
    notes: set[str] = field(default_factory=set)
    tool_runs: list[tuple[str, str | None]] = field(default_factory=list)  # each call's tool, and its failure if any


class Recorder:
    """Samples an agent's calls within its episode's limits, and records them. It runs on one event loop."""

    def __init__(
        self, generate: Generate, sampling: Sampling, seed: int, limits: EpisodeLimits, prompt: np.ndarray | None = None
    ) -> None:
        """The first call with the row's own `prompt` takes the `seed` itself, as it would in a run without agents."""
        self.calls: list[ModelCall] = []  # whose replies have been delivered, in the order in which they began
        self.seed = seed
        self.sampling = sampling
        self.tokens = 0  # of the budget: those sampled, and those given between the calls of a row
        self.limit: str | None = None  # that the latest call ran into
        self.sampling_seconds = 0.0
        self.remarks = Remarks()
        self.other_verdicts: list[dict[str, Any]] = []  # of its parts from 1 on
        self._by_path: list[ModelCall] = []  # the same calls, so that those that begin alike are neighbours
        self._generate = generate
        self._limits = limits
        self._rows_prompt = prompt
        self._begun = 0
        self._promised: list[int] = []  # for each call that is awaited, the tokens of the budget that it may use
        self._one_has_ended = asyncio.Event()
        self._asked: Counter[int] = Counter()  # how often each prompt has been, by its seed
        self._open: set[asyncio.Future[Response]] = set()
        self._undelivered: dict[Hashable, list[asyncio.Future[Response]]] = {}
        self._is_closed = False

    @property
    def is_truncated(self) -> bool:
        return self.limit is not None or self.calls[-1].response.is_truncated

    async def sample(
        self,
        prompt: Sequence[int] | np.ndarray,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        stop_tokens: Sequence[int] = (),
    ) -> ModelCall:
        """Sample a reply and record it, unless the caller gives up waiting. Then the same request gets it later."""
        ids = np.array(prompt, np.int32)
        parent = self._extended_by(ids)
        given = len(ids) - len(parent.path) if parent else 0
        granted = await self._grant(len(ids), given, max_tokens)
        sampling = replace(self.sampling, max_tokens=granted, stop=tuple(stop), stop_tokens=tuple(stop_tokens))
        key = hashlib.sha256(ids.tobytes()).digest(), parent, granted, sampling.stop, sampling.stop_tokens
        waiting = self._undelivered.get(key)
        pending = waiting.pop(0) if waiting else self._request(ids, sampling, parent)
        number = self._begun
        self._begun += 1
        self.limit = None
        reusable = self._computed_before(ids, parent)
        began = time.monotonic()
        self._promised.append(given + granted)
        try:
            response = await asyncio.shield(pending)
        except asyncio.CancelledError:
            self._undelivered.setdefault(key, []).append(pending)
            raise
        finally:
            self.sampling_seconds += time.monotonic() - began
            self._promised.remove(given + granted)
            self._one_has_ended.set()
        if self._is_closed and self.limit is None:  # an agent that a limit has cut off was still waiting for this
            self._undelivered.setdefault(key, []).append(pending)
            raise EpisodeLimit(_OVER)
        call = ModelCall(number, np.concatenate([ids, response.tokens]), response, parent, reusable, key)
        self._record(call)
        return call

    def take_back(self, call: ModelCall) -> bool:
        """Strike a reply that has not reached the agent after all. One that a later call extends has, and stays."""
        if call not in self.calls or any(other.parent is call for other in self.calls):
            return False
        self.calls.remove(call)
        self._by_path.remove(call)
        self.tokens -= call.cost
        answered: asyncio.Future[Response] = asyncio.Future()
        answered.set_result(call.response)
        self._undelivered.setdefault(call.request_key, []).append(answered)
        return True

    def keep_only(self, kept: Collection[ModelCall]) -> None:
        """Strike the calls that the agent has left out of its result."""
        kept = set(kept)
        self.tokens -= sum(call.cost for call in self.calls if call not in kept)
        self.calls = [call for call in self.calls if call in kept]
        self._by_path = [call for call in self._by_path if call in kept]

    def score_apart(self, calls: Sequence[ModelCall], verdict: dict[str, Any]) -> None:
        """Give some calls a score of their own. They are then trained as another sample of the same prompt."""
        self.other_verdicts.append(verdict)
        for call in calls:
            call.part = len(self.other_verdicts)

    def refuse(self, limit: str) -> EpisodeLimit:
        """Take note that the episode has run into a limit, and return the error that says so."""
        self.limit = limit
        return EpisodeLimit(limit)

    async def close(self) -> None:
        """Refuse further calls, and wait for those that are open."""
        self._is_closed = True
        await asyncio.gather(*self._open)
        while self._promised:
            await self._end_of_a_call()
        if undelivered := sum(map(len, self._undelivered.values())):
            self.remarks.counts["undelivered_replies"] = undelivered

    def rows(self) -> list[Trajectory]:
        """Return the rows. Those with the episode's own score come last."""
        chains: list[list[ModelCall]] = []
        ending_in: dict[tuple[ModelCall | None, int], list[ModelCall]] = {}
        for call in self.calls:
            chain = ending_in.pop((call.parent, call.part), [])
            if not chain:
                chains.append(chain)
            chain.append(call)
            ending_in[call, call.part] = chain
        trained_parts = {call.part for call in self.calls if call.trained is None or call.trained.any()}
        chains.sort(key=lambda chain: chain[0].part or math.inf)
        return [_row(chain, chain[0].part in trained_parts) for chain in chains]

    def _extended_by(self, prompt: np.ndarray) -> ModelCall | None:
        """Return the longest call with which a prompt begins, and of several that are alike the latest."""
        while place := self._place_of(prompt):
            call = self._by_path[place - 1]
            common = common_length(prompt, call.path)
            if common == len(call.path):
                return call
            prompt = prompt[:common]  # a longer path that it begins with would have sorted between the two
        return None

    def _place_of(self, tokens: np.ndarray, number: float = math.inf) -> int:
        """Return how many calls sort before these tokens."""
        key = tokens.tobytes(), number
        if self._by_path and _path_order(self._by_path[-1]) < key:  # as when a conversation goes on
            return len(self._by_path)
        return bisect.bisect(self._by_path, key, key=_path_order)

    async def _grant(self, prompt: int, given: int, max_tokens: int | None) -> int:
        """Return how many tokens a call may sample. It waits for open calls if they could take some of those."""
        limits = self._limits
        while True:
            if self._is_closed:
                raise EpisodeLimit(_OVER)
            if prompt >= limits.context:
                raise self.refuse(
                    f"This model's maximum context length is {limits.context} tokens. "
                    f"However, your messages resulted in {prompt} tokens"
                )
            if limits.turns is not None and len(self.calls) >= limits.turns:
                raise self.refuse(f"the episode has had its {limits.turns} turn(s)")
            left = self.sampling.max_tokens - self.tokens - given
            if left <= 0:
                raise self.refuse(f"the episode has used its {self.sampling.max_tokens} tokens")
            granted = min(left, limits.context - prompt, max_tokens or left, limits.turn_tokens or left)
            has_turn = limits.turns is None or len(self.calls) + len(self._promised) < limits.turns
            if has_turn and granted <= left - sum(self._promised):
                return granted
            await self._end_of_a_call()

    async def _end_of_a_call(self) -> None:
        self._one_has_ended.clear()
        await self._one_has_ended.wait()

    def _request(self, prompt: np.ndarray, sampling: Sampling, parent: ModelCall | None) -> asyncio.Future[Response]:
        prompt_seed = seed_of(self.seed, zlib.crc32(prompt.tobytes()), len(prompt))
        self._asked[prompt_seed] += 1  # so that a second sample differs, and no seed depends on the order of calls
        seed = seed_of(prompt_seed, self._asked[prompt_seed])
        if self._rows_prompt is not None and np.array_equal(prompt, self._rows_prompt):
            seed = self.seed
            self._rows_prompt = None
        request = Request(prompt, sampling, seed, known_routes=len(parent.path) - 1 if parent else 0)
        pending = asyncio.ensure_future(self._generate(request))
        self._open.add(pending)
        pending.add_done_callback(self._open.discard)
        return pending

    def _record(self, call: ModelCall) -> None:
        self.tokens += call.cost
        # Ancestors share its memory, which would otherwise grow with the square of the turns. They are merged as a
        # binary counter carries, so that the time does not either.
        ancestor = call
        for _ in range((call.depth & -call.depth) - 1):
            assert ancestor.parent
            ancestor = ancestor.parent
            ancestor.path = call.path[: len(ancestor.path)]
        bisect.insort(self.calls, call, key=lambda each: each.number)
        self._by_path.insert(self._place_of(call.path, call.number), call)

    def _computed_before(self, prompt: np.ndarray, parent: ModelCall | None) -> int:
        """Count the prompt's tokens that could come from the cache. A reply's last token was never computed."""
        if parent:
            return len(parent.path) - 1
        place = self._place_of(prompt)
        neighbours = self._by_path[max(place - 1, 0) : place + 1]
        return max((common_length(prompt[:-1], call.path[:-1]) for call in neighbours), default=0)


def _path_order(call: ModelCall) -> tuple[bytes, float]:
    return call.path.tobytes(), call.number


def _row(chain: list[ModelCall], is_trained: bool) -> Trajectory:
    start = len(chain[0].prompt)
    response = chain[-1].path[start:]
    log_probs = np.zeros(len(response), np.float32)
    turns = np.full(len(response), GIVEN, np.int32)
    turn_rewards = np.zeros(len(response), np.float32)
    versions = np.zeros(len(response), np.int32)
    given_from = 0
    for call in chain:
        sampled = slice(len(call.prompt) - start, len(call.path) - start)
        log_probs[sampled] = call.response.log_probs
        turns[sampled] = call.number
        if is_trained and call.trained is not None:
            turns[sampled][~call.trained] = GIVEN
            log_probs[sampled][~call.trained] = 0
        versions[given_from : sampled.start] = call.response.weights_version
        given_from = sampled.stop
        versions[sampled] = call.response.token_versions()
        turn_rewards[sampled.stop - 1] = call.reward or 0
    return Trajectory(
        prompt=chain[0].prompt,
        response=response,
        log_probs=log_probs,
        versions=versions,
        turns=turns,
        turn_rewards=turn_rewards,
        cached_tokens=sum(call.response.cached_tokens for call in chain),
        routes=_routes_to(chain[-1]),
        last_call=chain[-1].number,
        part=chain[0].part,
        is_trained=is_trained,
    )


def _routes_to(last: ModelCall) -> np.ndarray | None:
    """Return the routes of a call's whole path. Each call has those of the tokens that it adds to its parent's."""
    pieces = []
    call: ModelCall | None = last
    while call and call.response.routes is not None:
        pieces.append(call.response.routes)
        call = call.parent
    return np.concatenate(pieces[::-1]) if pieces else None

"""verl's `server_manager`, through which a loop samples in token ids."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from megaflow.agents.model import AgentModel
from megaflow.agents.recorder import ModelCall
from megaflow.agents.replies import ReplyReader
from megaflow.agents.requests import checked_limits
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.secrets import without_secrets
from megaflow.errors import InfrastructureError
from megaflow.models.chat.renderer import Renderer

TEXT_ALONE = "megaflow trains on text alone"


class TokenOutput(BaseModel):
    token_ids: list[int]
    log_probs: list[float] | None = None
    stop_reason: str | None = "completed"
    routed_experts: Any = None  # the episode's record has them
    num_preempted: int | None = 0
    extra_fields: dict[str, Any] = {}


class LoopCall(NamedTuple):
    """A call of the model, as the loop knows it."""

    call: ModelCall
    asked: np.ndarray | None  # the loop's prompt, if the model got it with a secret hidden

    @property
    def path(self) -> np.ndarray:
        return self.call.path if self.asked is None else np.concatenate([self.asked, self.call.response.tokens])


@dataclasses.dataclass
class LoopEpisode:
    """What the objects of verl's API share within one episode. A loop may keep those for longer, on its class."""

    model: AgentModel
    renderer: Renderer
    reader: ReplyReader
    keys: MultiTurnConfig
    vocab: int
    tools: list[dict[str, Any]]  # the schemas that the model was last shown, or else the row's
    calls: list[LoopCall] = dataclasses.field(default_factory=list)
    counted: set[int] = dataclasses.field(default_factory=set)  # the calls whose tool calls are in the metrics
    outage: InfrastructureError | None = None  # a tool's, which verl's own loop would tell the model and go on


CURRENT: ContextVar[LoopEpisode] = ContextVar("episode")


def current_episode() -> LoopEpisode:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("this works only within an agent loop's `run`, and on its event loop") from None


class ServerManager:
    async def generate(
        self, request_id: Any = None, *, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **others: Any
    ) -> TokenOutput:
        """Sample with the run's own settings. Only the stops and the length are taken from `sampling_params`."""
        current = current_episode()
        episode = current.model.episode
        if current.outage:
            raise current.outage
        if any(others.get(name) for name in ("image_data", "video_data", "audio_data")):
            raise ValueError(TEXT_ALONE)
        if not len(prompt_ids) or not 0 <= min(prompt_ids) <= max(prompt_ids) < current.vocab:
            raise ValueError(f"prompt_ids should be one or more token ids from 0 to {current.vocab - 1}")
        length = sampling_params.get("max_new_tokens", sampling_params.get("max_tokens"))
        if length is not None and length < 1:
            raise episode.refuse("the loop asks for no more tokens")
        stop = sampling_params.get("stop") or ()
        stops, length = checked_limits(stop if isinstance(stop, str) else list(stop), length and int(length))
        stop_tokens = [int(token) for token in sampling_params.get("stop_token_ids") or ()]
        asked = np.array(prompt_ids, np.int32)
        prompt = _without_secrets(asked, current)
        call = await current.model.on_episodes_loop(
            episode.sample(prompt, length, stops, stop_tokens), episode.take_back
        )
        current.calls.append(LoopCall(call, None if np.array_equal(prompt, asked) else asked))
        return TokenOutput(token_ids=call.response.tokens.tolist(), log_probs=call.response.log_probs.tolist())


def _without_secrets(asked: np.ndarray, current: LoopEpisode) -> np.ndarray:
    """Hide secrets in what a prompt adds to an earlier call, since a loop may tokenise its tools' replies itself."""
    known = np.empty(0, np.int32)
    for earlier in reversed(current.calls):
        if np.array_equal(asked[: len(earlier.path)], earlier.path):
            known, asked = earlier.call.path, asked[len(earlier.path) :]
            break
    encoder = current.renderer.encoder
    text = encoder.decode(asked.tolist())
    if (hidden := without_secrets(text)) != text:
        current.model.conversation.note_secret()
        asked = np.array(encoder.encode([hidden])[0], np.int32)
    return np.concatenate([known, asked])

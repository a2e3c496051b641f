"""The model as an agent holds it, for the length of one episode."""

import asyncio
import copy
import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from megaflow.agents.chat import Chat
from megaflow.agents.recorder import Recorder
from megaflow.agents.requests import ChatRequest, unchanged_messages
from megaflow.agents.task import ChatReply
from megaflow.models.chat.conversation import Message


class AgentModel:
    """It may be called from any thread's event loop. The episode itself is kept on the loop that made this."""

    name = "megaflow"  # the endpoint answers to any name

    def __init__(self, episode: Recorder, chat: Chat, base_url: str, api_key: str) -> None:
        self.base_url = base_url
        self.api_key = api_key
        self.episode = episode
        self.conversation = chat
        self._loop = asyncio.get_running_loop()
        self._latest: tuple[list[Any], list[Message]] = [], []  # a call's messages: copied, and as they were read

    async def chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        stop: str | Sequence[str] | None = None,
        max_tokens: int | None = None,
    ) -> ChatReply:
        """Sample the assistant's next turn. Raises `EpisodeLimit` if the episode has no room for one."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        plain = [message.model_dump() if hasattr(message, "model_dump") else message for message in messages]
        copies, read = self._latest
        kept = unchanged_messages(copies, plain)
        copies = copies[:kept] + copy.deepcopy(plain[kept:])
        request = ChatRequest.of(copies, list(tools or ()), stop, max_tokens, known=read[:kept])
        self._latest = copies, request.messages
        return await self.on_episodes_loop(self.conversation.ask(request), self.conversation.take_back)

    def reward_turn(self, reward: float, reply: ChatReply | None = None) -> None:
        """Add a reward to a turn, by default the latest. It is part of the episode's score."""
        if not math.isfinite(reward):
            raise ValueError(f"a turn's reward should be a finite number, not {reward!r}")
        for call in reversed(self.episode.calls):
            if reply is None or call.number == reply.number:
                call.reward = (call.reward or 0) + float(reward)
                return
        raise ValueError("there is no turn to reward yet")

    async def on_episodes_loop[Result](
        self, work: Coroutine[Any, Any, Result], take_back: Callable[[Result], object]
    ) -> Result:
        """Await a call of the model. If the agent gives up while the reply is on its way here, that is taken back."""
        results: list[Result] = []

        async def keep_result() -> Result:
            results.append(await work)
            return results[0]

        def give_up() -> None:
            if results:
                take_back(results[0])

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(keep_result(), self._loop))
        except asyncio.CancelledError:
            self._loop.call_soon_threadsafe(give_up)
            raise

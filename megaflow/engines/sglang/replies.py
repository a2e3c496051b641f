"""SGLang's replies to a batch of requests, as they finish. Its event loop runs only while `take` does."""

import asyncio
from typing import Any

_GATHERING_S = 0.1  # more replies may join the first, which saves calls from the driver


class Replies:
    def __init__(self, server: Any, prompts: list[list[int]], requests: list[dict[str, Any]]) -> None:
        self._loop: asyncio.AbstractEventLoop = server.loop
        self._finished: list[dict[str, Any]] = []
        self._has_news = asyncio.Event()
        self._receiver = self._loop.create_task(self._receive(server, prompts, requests))

    def take(self) -> list[dict[str, Any]]:
        """Those that have finished since the last call, each with its request's `index`."""
        self._loop.run_until_complete(self._wait())
        finished = self._finished
        self._finished = []
        return finished

    async def _wait(self) -> None:
        if not self._receiver.done():
            await self._has_news.wait()
            await asyncio.wait([self._receiver], timeout=_GATHERING_S)
            self._has_news.clear()
        if self._receiver.done():
            self._receiver.result()

    async def _receive(self, server: Any, prompts: list[list[int]], requests: list[dict[str, Any]]) -> None:
        try:
            if prompts:
                arguments = {"input_ids": prompts, "sampling_params": requests, "return_logprob": True}
                async for reply in await server.async_generate(**arguments, stream=True):
                    if reply["meta_info"]["finish_reason"]:
                        self._finished.append(reply)
                        self._has_news.set()
        finally:
            self._has_news.set()

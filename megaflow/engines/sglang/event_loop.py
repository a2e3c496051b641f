"""Keep an event loop running in a worker, so that its work goes on between the driver's calls."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future


class RunningLoop:
    """A loop that runs in a thread. It can take the place of the one on which SGLang's engine blocks."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=f"{name}-loop", daemon=True)
        self._thread.start()

    def submit[Result](self, work: Awaitable[Result]) -> Future[Result]:
        async def coroutine() -> Result:
            return await work

        return asyncio.run_coroutine_threadsafe(coroutine(), self._loop)

    def run_until_complete[Result](self, work: Awaitable[Result]) -> Result:
        return self.submit(work).result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()

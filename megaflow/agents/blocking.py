"""Notice when users' code blocks the event loop that a worker's episodes share, and find the line that does."""

import asyncio
import sys
import threading
import time
import traceback

from megaflow.engines.sglang.event_loop import RunningLoop

_SHOWN_FRAMES = 6


class BlockWatch:
    """Run `watch` on another event loop than the one that it watches."""

    def __init__(self, loop: RunningLoop, least_s: float) -> None:
        """A pause under `least_s` counts as work."""
        self.seconds = 0.0  # for which the loop has been blocked, in all
        self.place = ""  # the stack at the latest block
        self._loop = loop
        self._least_s = least_s

    async def watch(self) -> None:
        thread = await asyncio.wrap_future(self._loop.submit(_thread_id()))
        while True:
            asked = time.monotonic()
            answer = asyncio.wrap_future(self._loop.submit(_thread_id()))
            while not (await asyncio.wait([answer], timeout=self._least_s))[0]:
                self.place = _stack_of(thread)
                self.seconds += time.monotonic() - asked
                asked = time.monotonic()
            await asyncio.sleep(self._least_s)


async def _thread_id() -> int:
    return threading.get_ident()


def _stack_of(thread: int) -> str:
    """Return the first frames of users' code, which have the call that should be awaited."""
    frames = traceback.extract_stack(sys._current_frames()[thread])
    ours = [index for index, frame in enumerate(frames) if "/asyncio/" in frame.filename]
    users = [frame for frame in frames[max(ours, default=0) + 1 :] if "/megaflow/" not in frame.filename]
    return "".join(traceback.format_list(users[:_SHOWN_FRAMES] or frames[-_SHOWN_FRAMES:])).rstrip()

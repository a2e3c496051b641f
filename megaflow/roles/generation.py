"""The future of a batch's responses, which can also be read as they finish."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future

from megaflow.batch import Batch
from megaflow.errors import RunError


class Generation(Future[Batch]):
    def __init__(self, prompts: Batch) -> None:
        super().__init__()
        self.prompts = prompts
        self._pieces: list[tuple[list[int], Batch]] = []
        self._changed = threading.Condition()

    def arrivals(self) -> Iterator[tuple[list[int], Batch]]:
        """Rows of `prompts` with their responses, from the first on. Raises if the generation fails."""
        for index in itertools.count():
            with self._changed:
                while index == len(self._pieces) and not self.done():
                    self._changed.wait()
            if index == len(self._pieces):
                self.result()
                return
            yield self._pieces[index]

    def add(self, rows: list[int], responses: Batch) -> None:
        with self._changed:
            self._pieces.append((rows, responses))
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

"""One step's checkpoint, from the moment that its roles have copied their state until it is whole."""

import copy
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from megaflow.batch import Batch
from megaflow.checkpoint.carried import save_carried
from megaflow.checkpoint.manifest import MANIFEST
from megaflow.checkpoint.store import Retention, Store
from megaflow.errors import RunError
from megaflow.futures import results, when_done
from megaflow.roles.megatron import TrainedRole
from megaflow.tracking.console import notice, say

_ANSWER_S = 15
_LEAST_PATIENCE_S = 120
_LOOK_EVERY_S = 0.1


def updates_on_ranks(roles: Sequence[TrainedRole], longest_step_s: float) -> list[set[int]] | None:
    """Return, for each role, how many updates its ranks have begun. If a rank has died or hangs, return None."""
    # The failed step's other work may still hold a pool. What is queued behind a failed call may never end.
    patience_s: float = _ANSWER_S
    if not any(role.has_failed_call for role in roles):
        patience_s = _LEAST_PATIENCE_S + 2 * longest_step_s
    try:
        for role in roles:
            role.pool.queue.submit(lambda: None).result(patience_s)
        return [set(role.updates_on_ranks().result(_ANSWER_S)) for role in roles]
    except (RunError, TimeoutError):
        return None


class Save:
    """A thread publishes the step and prunes older ones, as soon as every role's own manifest is there.

    It looks at the files, because a worker that is training answers no call. End a save with `finish` or `abandon`.
    """

    def __init__(
        self,
        store: Store,
        step: int,
        facts: dict[str, Any],
        roles: list[TrainedRole],
        carried: Batch | None,
        retention: Retention,
    ) -> None:
        self.seconds = 0.0  # from beginning to end, once it is whole
        self._began = time.monotonic()
        self._step = step
        self._roles = roles
        self._is_written = False
        self._stop_looking = threading.Event()
        with self._named_failure():
            self._folder = store.begin(step, facts["roles"])
            results([role.begin_save(self._folder / role.name) for role in roles])
            if carried is not None:
                save_carried(self._folder, carried)
        self._is_whole = False
        self._published = when_done(self._publish, store, copy.deepcopy(facts), retention)

    def has_ended(self) -> bool:
        """Say whether `finish` would return at once. A write that has failed by now raises here."""
        if self._published.done():
            return True
        with self._named_failure():
            for role in self._roles:
                role.check_save()
        return False

    def finish(self) -> None:
        """Wait until the checkpoint is whole."""
        with self._named_failure():
            self._wait_for_writers()
            self._published.result()

    def abandon(self, at_once: bool) -> None:
        """End the save of a run that has failed. Unless `at_once`, workers that are alive may finish writing."""
        try:
            if not at_once:
                with suppress(RunError):
                    self._wait_for_writers()
        finally:
            self._stop_looking.set()
            failure = self._published.exception()
        if failure:
            notice(f"saving step {self._step} failed: {failure}")
        elif not self._is_whole:
            notice(f"the save of step {self._step} was cut short")

    def _publish(self, store: Store, facts: dict[str, Any], retention: Retention) -> None:
        while not (self._is_written or all((self._folder / role.name / MANIFEST).exists() for role in self._roles)):
            if self._stop_looking.wait(_LOOK_EVERY_S) and not self._is_written:
                return
        store.publish(self._step, facts)
        self._is_whole = True
        store.tidy(retention)
        self.seconds = time.monotonic() - self._began
        say(f"saved {self._folder}")

    def _wait_for_writers(self) -> None:
        """Wait until every role has written.

        A worker that hangs on a failed peer never answers, and yet its thread may complete the checkpoint.
        """
        if self._published.done():
            return
        for role in self._roles:
            role.finish_save(is_needless=self._published.done)
        self._is_written = True
        self._stop_looking.set()

    @contextmanager
    def _named_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RunError) as error:
            raise RunError(f"saving step {self._step} failed; earlier checkpoints are as they were. {error}") from None

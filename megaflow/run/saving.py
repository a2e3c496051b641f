"""Save a run's checkpoints while it goes on training, and what can be kept of one that has failed."""

import copy
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from megaflow.batch import Batch
from megaflow.checkpoint.carried import save_carried
from megaflow.checkpoint.manifest import MANIFEST
from megaflow.checkpoint.store import AUTOMATIC, Retention, Store
from megaflow.cluster.role import Metrics
from megaflow.config.secrets import scrubbed
from megaflow.errors import RunError
from megaflow.experience.feed import Feed
from megaflow.futures import results, when_done
from megaflow.preflight.setup import Setup
from megaflow.roles.megatron import TrainedRole
from megaflow.run.resume import retention
from megaflow.run.starts import IDENTITY
from megaflow.tracking.console import notice, say
from megaflow.tracking.folder import RunFolder, for_json

_ANSWER_S = 15
_LEAST_PATIENCE_S = 120
_LOOK_EVERY_S = 0.1


class StepEnd(NamedTuple):
    """The driver's part of the state at the end of a step."""

    step: int
    facts: dict[str, Any]  # for a checkpoint's manifest
    metrics: Metrics
    optimizer_updates: list[int]  # of each trained role


class Saver:
    """Saves a run's checkpoints in the background, one at a time."""

    def __init__(self, setup: Setup, folder: RunFolder, roles: list[TrainedRole], feed: Feed | None) -> None:
        self.longest_s = 0.0  # of a save, from its beginning until it was whole
        self._setup = setup
        self._folder = folder
        self._roles = roles
        self._feed = feed
        self._store = Store(folder.path)
        self._pending: Save | None = None
        self._last_began = time.monotonic()

    def save(self, end: StepEnd, is_automatic: bool) -> None:
        """Begin to save the step that has just ended, with any responses that were sampled ahead."""
        carried = self._feed.source.carried() if self._feed else None
        self.finish()
        if self._feed and carried is not None:  # sampling has gone on, and the position has to list its prompts
            end = end._replace(facts=end.facts | {"data": self._feed.source.rows.state()})
        self._begin(end, carried, is_automatic)

    def is_due_by_clock(self, is_last: bool) -> bool:
        if is_last:  # or more steps, and a validation alone, would start from an earlier step that no one chose
            self.finish()
            latest = self._store.latest()[0]
            return latest is not None and latest.is_automatic
        return 0 < self._setup.config.trainer.save_interval_s <= time.monotonic() - self._last_began

    def check(self) -> None:
        """Raise if the checkpoint that is being written has failed by now."""
        if self._pending and self._pending.has_ended():
            self.finish()

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        if self._pending:
            self._pending.finish()
            self.longest_s = max(self.longest_s, self._pending.seconds)
            self._pending = None

    def close(self) -> None:
        self._abandon(at_once=isinstance(sys.exception(), KeyboardInterrupt))

    def rescue(self, end: StepEnd, longest_step_s: float) -> None:
        """After a failure, save the last step that ended, or else export the actor's weights. This never raises."""
        try:
            has_begun = end.step in self._store.folders()
            if has_begun:
                self._abandon()
            if self._is_saved(end.step):
                return
            if self._feed:
                self._feed.source.close()
            updates = _updates_on_ranks(self._roles, longest_step_s)
            if updates is None:
                return
            self._abandon()
            is_whole = list(updates.values()) == [{count} for count in end.optimizer_updates]
            if is_whole and not has_begun:  # a step can get a checkpoint only while the weights are still its own
                self._save_and_wait(end)
            if not self._is_saved(end.step) and len(updates["actor"]) == 1:
                self._export(end, is_whole)
        except Exception as error:  # the failure that ends the run is the one to report
            notice(f"the weights could not be kept: {scrubbed(str(error))}")

    def _begin(self, end: StepEnd, carried: Batch | None, is_automatic: bool) -> None:
        self._last_began = time.monotonic()
        facts = end.facts | {"metrics": for_json(end.metrics), AUTOMATIC: is_automatic}
        facts[IDENTITY] = dataclasses.asdict(self._setup.identity)
        self._pending = Save(self._store, end.step, facts, self._roles, carried, retention(self._setup.config))

    def _save_and_wait(self, end: StepEnd) -> None:
        notice(f"the run has failed, and saves step {end.step} first")
        try:
            self._begin(end, None, is_automatic=True)
        except RunError as error:
            notice(str(error))
        self._abandon()

    def _export(self, end: StepEnd, is_whole: bool) -> None:
        """Export weights that cannot be a checkpoint. They take far less room than one, too."""
        if self._folder.final.exists():
            return
        folder = self._folder.path / "rescued" / time.strftime("%Y-%m-%d_%H-%M-%S")
        (actor,) = [role for role in self._roles if role.name == "actor"]
        actor.write_model(folder / "model", folder / "adapter").result()
        what = f"step {end.step}" if is_whole else f"step {end.step} with what step {end.step + 1} had done to them"
        notice(f"the weights of {what} are in {folder / 'model'}. That is no checkpoint, but it can be a model.path")

    def _is_saved(self, step: int) -> bool:
        latest = self._store.latest()[0]
        return latest is not None and latest.step >= step

    def _abandon(self, at_once: bool = False) -> None:
        save = self._pending
        self._pending = None
        if save:
            save.abandon(at_once)


def _updates_on_ranks(roles: Sequence[TrainedRole], longest_step_s: float) -> dict[str, set[int]] | None:
    """Return, by role, how many updates its ranks have begun. If a rank has died or hangs, return None."""
    # The failed step's other work may still hold a pool. What is queued behind a failed call may never end.
    patience_s: float = _ANSWER_S
    if not any(role.has_failed_call for role in roles):
        patience_s = _LEAST_PATIENCE_S + 2 * longest_step_s
    try:
        for role in roles:
            role.pool.queue.submit(lambda: None).result(patience_s)
        return {role.name: set(role.updates_on_ranks().result(_ANSWER_S)) for role in roles}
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

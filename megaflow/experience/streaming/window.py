"""The rule that bounds staleness. It decides when a group is admitted, and which groups a step takes.

Each group has a last step that may train it. A group is admitted only if every group can still be trained in time, at a
batch a step. A step takes finished groups only if that stays so, and otherwise it waits. So no group ever expires,
unless the run has chosen to drop slow groups in place of waiting for them.
"""

from collections import Counter
from collections.abc import Hashable, Iterator


class StalenessWindow[Group: Hashable]:
    def __init__(self, batch_size: int, total_steps: int, next_step: int, drops_slow_groups: bool) -> None:
        self._batch_size = batch_size
        self._total_steps = total_steps
        self._next_step = next_step
        self._drops_slow_groups = drops_slow_groups
        self._last_steps: dict[Group, int] = {}  # in the order of admission
        self._due: Counter[int] = Counter()  # how many groups have each last step
        self._finished: set[Group] = set()
        self._finished_due: Counter[int] = Counter()  # the same count, of the finished groups

    def __len__(self) -> int:
        return len(self._last_steps)

    def __iter__(self) -> Iterator[Group]:
        return iter(list(self._last_steps))

    def __contains__(self, group: Group) -> bool:
        return group in self._last_steps

    @property
    def finished_count(self) -> int:
        return len(self._finished)

    def has_room(self, last_step: int) -> bool:
        """Say whether one more group with this last step could be trained in time, and before the run ends."""
        return self._fits(self._due + Counter([last_step]), self._next_step, checked_from=last_step)

    def admit(self, group: Group, last_step: int) -> None:
        self._last_steps[group] = last_step
        self._due[last_step] += 1

    def finish(self, group: Group, last_step: int) -> None:
        """Make a group ready. If it began only after a further sync, it has a later last step than it was given."""
        self._uncount(group)
        self.admit(group, max(last_step, self._last_steps[group]))
        self._finished.add(group)
        self._finished_due[self._last_steps[group]] += 1

    def remove(self, group: Group) -> None:
        self._uncount(group)
        del self._last_steps[group]

    def next_batch(self) -> list[Group] | None:
        """Return the finished groups that expire first, or None if the next step has to wait."""
        if len(self._finished) < self._batch_size:
            return None
        # This is asked whenever a group finishes, so the answer "not yet" comes from the counts alone.
        taken: Counter[int] = Counter()
        for last_step in sorted(self._finished_due):
            taken[last_step] = min(self._finished_due[last_step], self._batch_size - taken.total())
        if not self._drops_slow_groups and not self._fits(self._due - taken, self._next_step + 1):
            return None
        finished = [group for group in self._last_steps if group in self._finished]
        return sorted(finished, key=self._last_steps.__getitem__)[: self._batch_size]

    def take(self, batch: list[Group]) -> list[Group]:
        """Give the next step its batch. Return the groups that no later step may train, which leave too."""
        for group in batch:
            self.remove(group)
        self._next_step += 1
        expired = [group for group, last_step in self._last_steps.items() if last_step < self._next_step]
        for group in expired:
            self.remove(group)
        self._due = +self._due
        self._finished_due = +self._finished_due
        return expired

    def _uncount(self, group: Group) -> None:
        self._due[self._last_steps[group]] -= 1
        if group in self._finished:
            self._finished.remove(group)
            self._finished_due[self._last_steps[group]] -= 1

    def _fits(self, due: Counter[int], first_step: int, checked_from: int = 0) -> bool:
        """Say whether the steps from `first_step` on can train these groups in time."""
        groups = 0
        for last_step in sorted(due):
            groups += due[last_step]
            steps = min(last_step, self._total_steps) - first_step + 1
            if last_step >= checked_from and groups > steps * self._batch_size:
                return False
        return True

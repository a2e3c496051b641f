"""Suggest layouts that fit: first the smallest change to the user's own, and then the fastest."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from megaflow.config.keys import SOURCES, with_values
from megaflow.planning.candidates import Candidate, Values, candidates
from megaflow.planning.lengths import Lengths
from megaflow.preflight.memory.budget import USABLE_SHARE, Budget
from megaflow.preflight.memory.fitting import fitted, unfitted
from megaflow.preflight.memory.host_needs import fullest_node
from megaflow.preflight.memory.rates import host_seconds, token_s
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import ACTOR, Engines, FrozenModel, ScoringModel, TrainedModel
from megaflow.weights.layout import TrainLayout

_SHOWN = 3
_LARGE_NODE_BYTES = 2e12  # of host memory


class Pace(NamedTuple):
    """Estimates for one full micro-batch on one rank."""

    tokens: int  # of the micro-batch, which the rank shares with its TP group
    host_s: float
    gpu_s: float

    @property
    def slowdown(self) -> float:
        """Return the factor by which the host stretches the GPU's time."""
        return max(self.host_s / self.gpu_s, 1)


def pace_of(budget: Budget, role: TrainedModel) -> Pace:
    config = budget.config
    spec = budget.specs[role.name]
    keys = role.keys(config)
    layout = TrainLayout.of(role.megatron(config), budget.placement.size(role.name))
    rows = math.ceil(budget.rows(keys.ppo_mini_batch_size) / layout.dp)
    rows = min(rows, keys.ppo_micro_batch_size_per_gpu or rows)
    tokens = min(role.max_tokens(config), math.ceil(rows * budget.longest / layout.cp))
    return Pace(tokens, host_seconds(spec) / layout.pp, tokens * token_s(spec, layout) / layout.pp)


class Suggestion(NamedTuple):
    changes: Values
    budget: Budget  # with the changes made
    given: frozenset[str]  # the keys that are set, and so follow no other
    lengths: Lengths

    @property
    def overrides(self) -> list[str]:
        words = {None: "null", True: "true", False: "false"}
        return [
            f"{key}={words[value] if value is None or isinstance(value, bool) else value}"
            for key, value in self.changes.items()
        ]

    def changed(self, changes: Values) -> "Suggestion":
        """Make further changes. Keys that follow a changed one, as the reference's follow the actor's, change too."""
        given = self.given | set(changes)
        followers = {key: changes[source] for key, source in SOURCES.items() if source in changes and key not in given}
        config = with_values(self.budget.config, changes | followers)
        return Suggestion(self.changes | changes, self.budget._replace(config=config), given, self.lengths)

    def as_planned(self) -> "Suggestion":
        """Leave the open keys to the plan, which chooses them anew for the changed layout."""
        return self._replace(changes=_to_type(self.budget, self.changes), budget=fitted(self.budget))


def layouts_that_fit(budget: Budget, lengths: Lengths, given: Collection[str] = ()) -> list[Suggestion]:
    """Return changes for all roles together, unless all fit. Roles that have room are left as they are."""
    own = Suggestion({}, unfitted(budget), frozenset(given), lengths)
    misfit = next((name for name in budget.roles if not _fits(budget, name)), None)
    if misfit is None:
        return []
    smallest = itertools.islice(_whole(own, misfit, smallest_first=True), 1)
    suggestions: dict[str, Suggestion] = {}
    for suggestion in itertools.chain(smallest, _whole(own, misfit, smallest_first=False)):
        suggestions.setdefault(str(suggestion.changes), suggestion)
        if len(suggestions) == _SHOWN:
            break
    return list(suggestions.values())


def faster_layout(budget: Budget, name: str, lengths: Lengths, given: Collection[str] = ()) -> list[str]:
    """Return the overrides of a trained role's fastest layout, if everything fits and the host bounds it less."""
    role = budget.roles[name]
    assert isinstance(role, TrainedModel)
    own = Suggestion({}, unfitted(budget), frozenset(given), lengths)
    fastest = next(_whole(own, name, smallest_first=False), None)
    if fastest and pace_of(fastest.budget, role).slowdown < pace_of(budget, role).slowdown:
        return fastest.overrides
    return []


def _whole(own: Suggestion, name: str, smallest_first: bool) -> Iterator[Suggestion]:
    """Yield a role's best settings, each with what the other roles then need in order to fit."""
    for first in itertools.islice(_fitting(own, name, smallest_first), 2 * _SHOWN):
        suggestion = first
        for other in own.budget.roles:
            if not _fits(suggestion.budget, other, USABLE_SHARE):
                suggestion = next(_fitting(suggestion, other, smallest_first), suggestion)
        budget = suggestion.budget
        each_has_room = all(_fits(budget, role, USABLE_SHARE) for role in budget.roles)
        if each_has_room and all(map(budget.fits, budget.phases())) and not _overfills_the_host(suggestion):
            yield _with_room_for_old_policy(suggestion).as_planned()


def _to_type(budget: Budget, changes: Values) -> Values:
    """Return the changes that the user has to make."""
    return {key: value for key, value in changes.items() if key not in budget.open_keys}


def _overfills_the_host(suggestion: Suggestion) -> bool:
    moves_an_optimizer = any(key.endswith(".optimizer_cpu_offload") for key in suggestion.changes)
    return moves_an_optimizer and fullest_node(suggestion.budget).total > _LARGE_NODE_BYTES


def _fitting(own: Suggestion, name: str, smallest_first: bool) -> Iterator[Suggestion]:
    """Yield a role's settings that leave room on the card, the best first."""

    def rank(candidate: Candidate) -> tuple[bool, int, bool, float, int]:
        size = len(_to_type(own.budget, candidate.changes))
        return candidate.repeats_kv_heads, size if smallest_first else 0, candidate.is_host_bound, candidate.cost, size

    verdicts: dict[str, bool] = {}

    def has_room(changes: Values) -> bool:
        if str(changes) not in verdicts:
            verdicts[str(changes)] = _fits(own.changed(changes).budget, name, USABLE_SHARE)
        return verdicts[str(changes)]

    offered: list[Values] = []

    def is_new(changes: Values) -> bool:
        """Settings that differ only in open keys are one suggestion."""
        offered.append(_to_type(own.budget, changes))
        return offered[-1] not in offered[:-1]

    ranked = sorted(candidates(own.budget, name, own.lengths), key=rank)
    plausible = (each for each in ranked if each.leanest is None or has_room(each.leanest))
    fitting = (own.changed(each.changes) for each in plausible if has_room(each.changes) and is_new(each.changes))
    if isinstance(own.budget.roles[name], Engines):
        yield from sorted(fitting, key=lambda suggestion: suggestion.budget.has_small_cache())
    else:
        yield from fitting


def _with_room_for_old_policy(suggestion: Suggestion) -> Suggestion:
    """The pass for old log-probs has a budget of its own, which has to hold a sequence at the actor's new CP too."""
    budget = suggestion.budget
    actor = budget.config.actor
    room = budget.config.old_policy_max_tokens * actor.megatron.context_parallel_size
    if "rollout" not in budget.roles or room >= budget.longest:
        return suggestion
    return suggestion.changed({"rollout.log_prob_max_token_len_per_gpu": ACTOR.max_tokens(budget.config)})


def _fits(budget: Budget, name: str, share: float = 1) -> bool:
    """Another role's layout may still be one that cannot be, so then this one is judged as if alone on its pool."""
    placement = budget.placement
    role = budget.roles[name]
    alone = Placement(placement.pools, {name: placement.pool_of_role[name]})
    if any(alone.layout_faults(budget.config, budget.roles, budget.specs)):
        return False
    if any(placement.layout_faults(budget.config, budget.roles, budget.specs)):
        budget = budget._replace(placement=alone)
    if isinstance(role, FrozenModel):  # SGLang's share of the card is set by a key of its own
        if role.longest_sequence(budget.config) < budget.longest and not isinstance(role, ScoringModel):
            return False
        budget = budget._replace(card=budget.card and budget.card * share)
    return all(budget.fits(phase) for phase in budget.phases(only=name))

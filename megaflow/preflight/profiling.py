"""Which roles are profiled, and what keeps the profiler's keys from having their effect."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from megaflow.config.schema import Config
from megaflow.config.schema.trainer import SNAPSHOT, TRACE, ProfilerConfig
from megaflow.preflight.placement import Placement
from megaflow.roles.specs import Engines, FrozenModel, RoleSpec

_CONTENTS = "cpu", "cuda", "memory", "shapes", "stack"


def profiled_roles(config: Config, roles: Mapping[str, RoleSpec]) -> dict[str, ProfilerConfig]:
    """Return the keys of each role that is profiled, with its tool and its ranks decided."""
    asked = _asked(config, roles) if config.global_profiler.steps else {}
    return {role: keys for role, keys in asked.items() if keys.tool in (TRACE, SNAPSHOT)}


def profiling_notes(config: Config, roles: Mapping[str, RoleSpec], placement: Placement) -> Iterator[str]:
    asked = _asked(config, roles)
    steps = config.global_profiler.steps
    if asked and not steps:
        yield "nothing is profiled until global_profiler.steps names some steps, such as [2]"
    if steps and not asked:
        yield "nothing is profiled until a role asks for it, such as by actor.profiler.enable=true"
    if not (steps and asked):
        return
    last = config.trainer.total_training_steps
    if beyond := [step for step in steps if step < 1 or (last and step > last)]:
        yield f"global_profiler.steps has {beyond}, which are not among this run's steps; they count from 1"
    for tool in {keys.tool for keys in asked.values()} - {TRACE, SNAPSHOT}:
        yield f"the profiler's tool {tool} records nothing here: megaflow has only {TRACE} and {SNAPSHOT}"
    for role, keys in profiled_roles(config, roles).items():
        size = placement.size(role)
        if absent := [rank for rank in keys.ranks or () if not 0 <= rank < size]:
            yield f"the {role} has {size} rank(s), so its profiler passes over {absent}"
        if unknown := [name for name in keys.tool_config.torch.contents or () if name not in _CONTENTS]:
            yield f"the {role}'s profiler passes over the contents {unknown}; it has {', '.join(_CONTENTS)}"
        if keys.tool == SNAPSHOT and config.trainer.device == "cpu":
            yield f"{SNAPSHOT} takes snapshots of GPUs, so the {role} writes a trace with its allocations instead"


def _asked(config: Config, roles: Mapping[str, RoleSpec]) -> dict[str, ProfilerConfig]:
    asked = {}
    for role, spec in roles.items():
        section = spec.keys(config) if isinstance(spec, FrozenModel) else None
        keys = config.rollout.profiler if isinstance(spec, Engines) else getattr(section, "profiler", None)
        if keys and keys.enable:
            tool = keys.tool or config.global_profiler.tool or TRACE
            asked[role] = replace(keys, tool=tool, ranks=None if keys.all_ranks else keys.ranks or (0,))
    return asked

"""Which pool each role is on, and whether its layout fits there."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megaflow.config.schema import BUILT_IN_ROLES, Config
from megaflow.config.schema.megatron import MegatronConfig
from megaflow.config.schema.rollout import KEEP_CACHE, RolloutConfig
from megaflow.errors import UserError, refuse
from megaflow.models.spec import ModelSpec
from megaflow.preflight.transformer_options import option_faults
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, RoleSpec
from megaflow.sampling.settings import sends_whole_tensors
from megaflow.weights.layout import RolloutLayout, TrainLayout

_MAX_DEVICES = 1 << 16


@dataclass(frozen=True)
class Placement:
    pools: dict[str, list[int]]  # each pool's devices, by node
    pool_of_role: dict[str, str]

    @classmethod
    def of(cls, config: Config, roles: Mapping[str, RoleSpec], gpus_here: int) -> "Placement":
        """Place the roles.

        Without `trainer.n_gpus_per_node`, a node has all the GPUs here, or on a CPU as many ranks as are needed.
        """
        trainer = config.trainer
        named = config.placement
        known = list(dict.fromkeys([*BUILT_IN_ROLES, *roles]))
        per_node = trainer.n_gpus_per_node or gpus_here
        if not named.pools:
            if named.roles:
                raise UserError("placement.roles needs placement.pools, such as placement.pools.train=4")
            fewest = math.lcm(*(_smallest_world(config, spec) for spec in roles.values()))
            per_node = per_node or math.lcm(fewest, trainer.nnodes) // trainer.nnodes
            if per_node * trainer.nnodes > _MAX_DEVICES:
                raise UserError(f"{trainer.nnodes} node(s) of {per_node} devices are over the limit of {_MAX_DEVICES}")
            return cls({"all": [per_node] * trainer.nnodes}, dict.fromkeys(roles, "all"))

        pools = {name: _nodes(name, size, per_node) for name, size in named.pools.items()}
        # A role that is not named goes to the pool of its own name, or else with the actor, or else to the first.
        given = {role: role for role in known if role in pools}
        given |= {role: str(pool) for role, pool in named.roles.items()}
        pool_of_role = {role: given.get(role, given.get("actor", next(iter(pools)))) for role in roles}
        refuse(_naming_faults(pools, given, known))
        if config.trainer.rollouts_from and given.get("rollout") not in pool_of_role.values():
            pools.pop(given.get("rollout", ""), None)  # the first run's sampler had it to itself
        if idle := [name for name in pools if name not in pool_of_role.values()]:
            raise UserError(
                f"no role is on placement.pools.{idle[0]}; this run has {', '.join(roles)}. "
                f"Remove the pool, or set placement.roles.ROLE={idle[0]}"
            )
        if per_node and (total := sum(map(sum, pools.values()))) > per_node * trainer.nnodes:
            raise UserError(
                f"placement.pools ask for {total} devices, but trainer.nnodes={trainer.nnodes} x "
                f"trainer.n_gpus_per_node={per_node} are {per_node * trainer.nnodes}"
            )
        return cls(pools, pool_of_role)

    def size(self, role: str) -> int:
        return sum(self.pools[self.pool_of_role[role]])

    def node_size(self, role: str) -> int:
        """Return the most devices that a role has on one node."""
        return max(self.pools[self.pool_of_role[role]])

    def roles_on(self, pool: str) -> list[str]:
        return [role for role, its in self.pool_of_role.items() if its == pool]

    def is_shared(self, role: str) -> bool:
        return len(self.roles_on(self.pool_of_role[role])) > 1

    def faults(self, config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec]) -> Iterator[str]:
        if config.algorithm.one_step_off_policy and "rollout" in roles and self.is_shared("rollout"):
            yield (
                "algorithm.one_step_off_policy needs a pool for the rollout alone, "
                "such as 'placement.pools={actor:4,rollout:4}'"
            )
        keeps_cache = config.algorithm.max_staleness and config.rollout.at_sync == KEEP_CACHE
        if keeps_cache and "rollout" in roles and self.is_shared("rollout"):
            yield f"rollout.at_sync={KEEP_CACHE} needs a pool for the rollout alone, where its cache can stay"
        for spec in (spec for spec in roles.values() if isinstance(spec, FrozenModel)):
            options = spec.megatron(config).transformer_kwargs
            follows_actor = spec.section == "ref" and options == config.actor.megatron.transformer_kwargs
            if not follows_actor:
                yield from option_faults(f"{spec.key_prefix}.megatron", options)
        yield from self.layout_faults(config, roles, specs)

    def layout_faults(
        self, config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec]
    ) -> Iterator[str]:
        for role, pool in self.pool_of_role.items():
            nodes = self.pools[pool]
            spec = roles[role]
            if isinstance(spec, Engines):
                yield from _rollout_faults(config.rollout, nodes, specs[role], sends_whole_tensors(config.rollout))
            elif isinstance(spec, JudgeEngines):
                faults = _rollout_faults(config.judge.as_rollout(), nodes, specs[role], sends_whole=False)
                yield from (fault.replace("rollout.", "judge.") for fault in faults)
            elif isinstance(spec, FrozenModel) and (role != "ref" or not self._reference_follows_actor(config)):
                yield from _megatron_faults(spec.megatron(config), f"{spec.key_prefix}.megatron", nodes, specs[role])

    def _reference_follows_actor(self, config: Config) -> bool:
        """Say whether the reference has the actor's keys and pool, so that its faults would repeat the actor's."""
        same_keys = vars(config.ref.megatron).items() <= vars(config.actor.megatron).items()
        return same_keys and self.pool_of_role["ref"] == self.pool_of_role.get("actor")


def _smallest_world(config: Config, spec: RoleSpec) -> int:
    if isinstance(spec, JudgeEngines):
        return config.judge.as_rollout().replica_size
    if not isinstance(spec, FrozenModel):
        return config.rollout.replica_size if isinstance(spec, Engines) else 1
    layout = TrainLayout.of(spec.megatron(config), world=1)
    return math.lcm(layout.tp * layout.cp, layout.ep) * layout.pp


def _nodes(name: str, size: Any, per_node: int) -> list[int]:
    """Return a pool's devices by node.

    A number of devices fills whole nodes, and then part of one. A list gives the devices on each node.
    """
    counts = size if isinstance(size, list) else [size]
    if not counts or not all(type(count) is int and 0 < count <= _MAX_DEVICES for count in counts):
        raise UserError(f"placement.pools.{name}={size} should be a number of devices, or a list of them by node")
    if isinstance(size, list) and per_node and max(counts) > per_node:
        raise UserError(f"placement.pools.{name}={size} asks more of a node than its {per_node} devices")
    if isinstance(size, list) or not per_node:
        return counts
    return [min(per_node, size - first) for first in range(0, size, per_node)]


def _naming_faults(pools: dict[str, list[int]], given: dict[str, str], known: list[str]) -> Iterator[str]:
    for role, pool in given.items():
        if role not in known:
            yield f"placement.roles.{role} is not a role; the roles are {', '.join(known)}"
        elif pool not in pools:
            yield f"placement.roles.{role}={pool} is not one of placement.pools ({', '.join(pools)})"


def _rollout_faults(config: RolloutConfig, nodes: list[int], spec: ModelSpec, sends_whole: bool) -> Iterator[str]:
    layout = RolloutLayout.of(config, sum(nodes), sends_whole)
    faults = list(layout.faults(spec))
    spans_evenly = len(set(nodes)) == 1 and layout.tp % nodes[0] == 0
    if not faults and not spans_evenly and any(count % layout.tp for count in nodes):
        yield f"{layout.size_setting} should divide the nodes {nodes}, or span them"
    yield from faults
    if config.replicas_per_device > 1 and layout.tp > 1:
        yield (
            f"rollout.replicas_per_gpu={config.replicas_per_gpu} needs replicas of one device, and they have "
            f"{layout.size_setting}: ranks that take turns on their GPUs would stall one another's collectives"
        )


def _megatron_faults(config: MegatronConfig, section: str, nodes: list[int], spec: ModelSpec) -> Iterator[str]:
    layout = TrainLayout.of(config, sum(nodes))
    faults = list(layout.faults(spec, section))
    if not faults and any(count % layout.tp for count in nodes):
        yield f"{section}.tensor_model_parallel_size={layout.tp} should divide the nodes {nodes}: TP stays in a node"
    yield from faults
    if spec.experts and layout.tp > 1 and not config.sequence_parallel:
        yield f"{section}.sequence_parallel must be on for a model with experts at TP above 1"
    overrides = config.override_transformer_config
    if overrides.recompute_granularity != "full" and (overrides.recompute_method or overrides.recompute_num_layers):
        yield f"{section}: recompute_method and recompute_num_layers need recompute_granularity=full"

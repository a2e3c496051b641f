"""What a run on GPUs keeps in each node's own memory."""

from collections.abc import Iterable
from typing import NamedTuple

from megaflow.config.schema import Config
from megaflow.preflight.memory.budget import GIB, Budget
from megaflow.preflight.memory.holdings import checkpoint_bytes, engine_weights, optimizer_on_host
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, TrainedModel

_PROCESS_BYTES = 3 * GIB  # an engine's imports, CUDA's libraries and the communicators' buffers


class HostNeed(NamedTuple):
    """Bytes of host memory. Only those of the processes are a guess."""

    offloaded: float = 0  # pinned copies of the roles that are off their devices, and optimizers on the host
    saving: float = 0  # a checkpoint's copy, until it is written
    processes: float = 0

    @classmethod
    def of_all(cls, needs: Iterable["HostNeed"]) -> "HostNeed":
        return cls(*map(sum, zip(*needs, strict=True)))

    @property
    def total(self) -> float:
        return sum(self)


def needs_by_pool(budget: Budget) -> dict[str, list[HostNeed]]:
    """Return what each pool needs on each of its nodes."""
    needs: dict[str, list[HostNeed]] = {}
    for pool, nodes in budget.placement.pools.items():
        by_role = [_needs_by_rank(budget, name) for name in budget.placement.roles_on(pool)]
        needs[pool] = []
        first = 0
        for devices in nodes:
            needs[pool].append(HostNeed.of_all(need for ranks in by_role for need in ranks[first : first + devices]))
            first += devices
    return needs


def fullest_node(budget: Budget) -> HostNeed:
    """Return the largest need of any node. Ray places the pools, so this assumes that it spreads them evenly."""
    needs = needs_by_pool(budget)
    parts = [
        part for pool, devices in budget.placement.pools.items() for part in zip(devices, needs[pool], strict=True)
    ]
    nodes: list[list[tuple[int, HostNeed]]] = [[] for _ in range(min(budget.config.trainer.nnodes, len(parts)))]
    for part in sorted(parts, reverse=True):
        emptiest = min(nodes, key=lambda node: sum(devices for devices, _ in node))
        emptiest.append(part)
    return max((HostNeed.of_all(need for _, need in node) for node in nodes), key=lambda need: need.total)


def host_findings(config: Config, need: HostNeed, available: int, node: str) -> tuple[list[str], list[str]]:
    """Return a fault if the copies that the run is sure to make are too much, and a warning if the rest is."""
    if need.total <= available:
        return [], []
    will_save = config.trainer.saves or config.trainer.save_interval_s > 0
    certain = need.offloaded + (need.saving if will_save else 0)
    line = (
        f"the run needs about {need.total / GIB:.0f} GiB of host memory ({need.offloaded / GIB:.1f} offloaded, "
        f"{need.saving / GIB:.1f} during a save, {need.processes / GIB:.0f} for processes), and {node} allows "
        f"{available / GIB:.0f} GiB; ask for more (Slurm: --mem=0), use more nodes, or offload less"
    )
    if will_save and not config.trainer.saves and need.offloaded <= available < certain:
        line += ". With trainer.save_interval_s=0 it does not save by the clock"
    return ([line], []) if certain > available else ([], [line])


def _needs_by_rank(budget: Budget, name: str) -> list[HostNeed]:
    role = budget.roles[name]
    config = budget.config
    world = budget.placement.size(name)
    if isinstance(role, Engines | JudgeEngines):
        config = budget.of_engines(name).config
        has_copy = isinstance(role, JudgeEngines) and config.rollout.free_cache_engine
        offloaded: float = engine_weights(config, budget.specs[name]) if has_copy else 0
        processes = 1 + 1 / config.rollout.replica_size  # beside its schedulers, it has a worker with a detokenizer
        return [HostNeed(offloaded, processes=_PROCESS_BYTES * processes * config.rollout.replicas_per_device)] * world
    if not isinstance(role, FrozenModel):
        return [HostNeed(processes=_PROCESS_BYTES)] * world

    keys = vars(role.megatron(config))
    stages = budget.holdings(role)
    saving = 0.0
    always = [0.0] * len(stages)
    if isinstance(role, TrainedModel):
        saving = checkpoint_bytes(config, budget.specs[name]) / world
        always = optimizer_on_host(config, role, budget.specs[name], budget.layout(role))
    needs = []
    for held, offloaded in zip(stages, always, strict=True):
        if budget.placement.is_shared(name):  # alone on its pool, a role never makes room
            offloaded += held.parameters if keys["param_offload"] else 0
            offloaded += held.optimizer if keys.get("optimizer_offload") else 0
        needs += [HostNeed(offloaded, saving, _PROCESS_BYTES)] * (world // len(stages))
    return needs

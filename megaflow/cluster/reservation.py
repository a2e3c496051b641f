"""Reserve devices from Ray, or say what is needed and what each node has."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from megaflow.errors import RunError
from megaflow.internals.ray import free_resources

type Bundle = dict[str, Any]

_WAIT_S = 120
_WAIT_IF_TOO_SMALL_S = 10


class NoRoom(RunError):
    """The cluster does not have the devices, or not free."""


def reserve(bundles: list[Bundle], timeout_s: float | None) -> Any:
    """Return a placement group. Without a timeout, only devices that other jobs hold are worth a long wait."""
    wait_s = timeout_s or (_WAIT_IF_TOO_SMALL_S if _is_too_small(bundles) else _WAIT_S)
    group = placement_group(bundles, strategy="SPREAD")
    for _ in range(max(round(wait_s), 1)):  # by the second, since Ray takes no signal while it waits
        if group.wait(1):
            return group
    remove_placement_group(group)
    free = free_resources()
    present = [
        f"{node_name(node)} has {_amounts(node['Resources'])}, with {_amounts(free.get(node['NodeID'], {}))} free"
        for node in _alive()
    ]
    raise NoRoom(
        f"Ray could not place the pools in {wait_s:g} s. They need, each on one node: "
        f"{'; '.join(map(_amounts, bundles))}.\n  " + "\n  ".join(present) + "\nChange trainer.nnodes, "
        "trainer.n_gpus_per_node or placement.pools, or wait longer with placement.timeout_s."
    )


def node_name(node: dict[str, Any]) -> str:
    name = node["NodeName"]
    address = node["NodeManagerAddress"]
    return str(address) if name in ("", address) else f"{name} ({address})"


def _is_too_small(bundles: list[Bundle]) -> bool:
    (resource,) = bundles[0]
    needed = [bundle[resource] for bundle in bundles]
    present = [node["Resources"].get(resource, 0) for node in _alive()]
    return sum(needed) > sum(present) or any(
        sum(other >= size for other in needed) > sum(amount // size for amount in present) for size in set(needed)
    )


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _amounts(resources: dict[str, Any]) -> str:
    return " and ".join(f"{resources[name]:g} {name}" for name in ("GPU", "CPU") if name in resources) or "nothing"

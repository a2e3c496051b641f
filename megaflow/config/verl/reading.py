"""What the translations of verl's features have in common."""

from collections.abc import Callable, Iterator
from typing import Any

from megaflow.errors import UserError

type Read = Callable[[str], Any]  # it gives any key's value, or None
type Settings = Iterator[tuple[str, Any]]

_MOST_NODES = 1 << 16


def whole_number(read: Read, key: str, default: int) -> int:
    value = default if read(key) is None else read(key)
    if type(value) is not int or value < 0:
        raise UserError(f"{key}={value} should be a whole number of at least 0")
    return value


def further_nodes(read: Read, section: str, pool: str, default_gpus: int | None = None) -> Settings:
    """Make a pool of a section's `nnodes`. In verl they come on top of `trainer.nnodes`, while ours counts all."""
    nodes = whole_number(read, f"{section}.nnodes", 0)
    trainer_nodes = whole_number(read, "trainer.nnodes", 1)
    if trainer_nodes + nodes > _MOST_NODES:
        raise UserError(f"trainer.nnodes and {section}.nnodes are over the limit of {_MOST_NODES} nodes")
    trainer_gpus = whole_number(read, "trainer.n_gpus_per_node", 8)
    gpus = whole_number(read, f"{section}.n_gpus_per_node", default_gpus or trainer_gpus)
    pools = read("placement.pools") or {"actor": [trainer_gpus] * trainer_nodes}
    yield "placement.pools", pools | {pool: [gpus] * nodes}
    yield "trainer.nnodes", trainer_nodes + nodes
    yield "trainer.n_gpus_per_node", max(trainer_gpus, gpus)

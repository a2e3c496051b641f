"""Turn the keys of verl's two asynchronous trainers into `algorithm.max_staleness` and its pools."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from megaflow.config.schema.rollout import RESTART
from megaflow.errors import UserError

type Read = Callable[[str], Any]
type Settings = Iterator[tuple[str, Any]]

_MODE = "trainer.v1.trainer_mode"
_THRESHOLD = "trainer.v1.sampler.max_off_policy_threshold"
_STRATEGY = "trainer.v1.sampler.max_off_policy_strategy"
_SHARED = "colocate_async"
_SEPARATE = "separate_async"
_OLDER = "async_training"
_TOTAL_PROMPTS = "rollout.total_rollout_steps"
_OURS_TO_SET = "algorithm.max_staleness", "algorithm.slow_groups", "rollout.at_sync", "trainer.total_training_steps"
_MOST_NODES = 1 << 16

ASYNCHRONOUS_KEYS = (
    _MODE,
    _THRESHOLD,
    _STRATEGY,
    *(f"trainer.v1.{mode}.num_warmup_batches" for mode in (_SHARED, _SEPARATE)),
    *(f"{_OLDER}.{name}" for name in ("staleness_threshold", "trigger_parameter_sync_step", "require_batches")),
    f"{_OLDER}.partial_rollout",
    "rollout.nnodes",
    "rollout.n_gpus_per_node",
    _TOTAL_PROMPTS,
)


def asynchronous_settings(given: Collection[str], read: Read) -> dict[str, Any]:
    """Return what the `given` keys come to, which is nothing for a synchronous run. Our own keys hold over them."""
    mode = read(_MODE) or "sync"
    if mode not in ("sync", _SHARED, _SEPARATE):
        raise UserError(f"{_MODE}={mode} should be sync, {_SHARED} or {_SEPARATE}")
    if any(key.startswith(f"{_OLDER}.") for key in given):
        settings = dict([*_of_older_trainer(read), *_pools(read)])
    elif mode != "sync":
        settings = dict([*_of_v1_trainer(mode, read), *(_pools(read) if mode == _SEPARATE else ())])
    elif read("rollout.nnodes"):
        raise UserError(
            f"rollout.nnodes needs {_MODE}={_SEPARATE}; for any run, placement.pools gives the rollout a pool"
        )
    else:
        return {}
    settings = {key: value for key, value in settings.items() if key not in given or key not in _OURS_TO_SET}
    if mode == _SEPARATE and not settings.get("placement.pools", read("placement.pools")):
        raise UserError(f"{_MODE}={_SEPARATE} needs rollout.nnodes, or placement.pools")
    return settings


def _of_v1_trainer(mode: str, read: Read) -> Settings:
    # Our bound is also how far sampling runs ahead, so verl's default threshold of 8 would be far from its lead of 1.
    lead = _count(read, f"trainer.v1.{mode}.num_warmup_batches", 1)
    yield "algorithm.max_staleness", _count(read, _THRESHOLD, lead)
    if read(_STRATEGY) not in (None, "wait", "drop"):
        raise UserError(f"{_STRATEGY}={read(_STRATEGY)} should be wait or drop")
    if read(_STRATEGY):
        yield "algorithm.slow_groups", read(_STRATEGY)


def _of_older_trainer(read: Read) -> Settings:
    """Map the trainer whose step is a mini-batch or a few. Ours is all that lies between two of its syncs."""
    extra_share = read(f"{_OLDER}.staleness_threshold")
    extra_share = 0.1 if extra_share is None else extra_share
    if type(extra_share) not in (int, float) or not 0 <= extra_share < math.inf:
        raise UserError(f"{_OLDER}.staleness_threshold={extra_share} should be a number of at least 0")
    yield "algorithm.max_staleness", math.ceil(extra_share)
    if read(f"{_OLDER}.partial_rollout") is False:
        yield "rollout.at_sync", RESTART
    mini_batches = _count(read, f"{_OLDER}.trigger_parameter_sync_step", 4) * _count(
        read, f"{_OLDER}.require_batches", 1
    )
    mini_batch_size = _count(read, "actor.ppo_mini_batch_size", 0)
    batch_size = read("data.train_batch_size")
    if not (mini_batch_size or batch_size):
        raise UserError("with data.train_batch_size=0, a step's size follows from actor.ppo_mini_batch_size: set that")
    if (
        mini_batch_size and mini_batch_size != batch_size
    ):  # unless it is set, it follows the batch's size, which then stands
        batch_size = mini_batches * mini_batch_size
        yield "data.train_batch_size", batch_size
    if read("data.gen_batch_size") == 1:
        yield "data.gen_batch_size", None
    if read(_TOTAL_PROMPTS) and isinstance(batch_size, int):
        yield "trainer.total_training_steps", max(_count(read, _TOTAL_PROMPTS, 0) // batch_size, 1)


def _pools(read: Read) -> Settings:
    """Give the rollout its nodes. In verl they come on top of `trainer.nnodes`, while ours counts all."""
    rollout_nodes = _count(read, "rollout.nnodes", 0)
    if not rollout_nodes or read("placement.pools"):
        return
    trainer_nodes = _count(read, "trainer.nnodes", 1)
    if trainer_nodes + rollout_nodes > _MOST_NODES:
        raise UserError(f"trainer.nnodes and rollout.nnodes are over the limit of {_MOST_NODES} nodes")
    trainer_gpus = _count(read, "trainer.n_gpus_per_node", 8)
    rollout_gpus = _count(read, "rollout.n_gpus_per_node", trainer_gpus)
    yield "placement.pools", {"actor": [trainer_gpus] * trainer_nodes, "rollout": [rollout_gpus] * rollout_nodes}
    yield "trainer.nnodes", trainer_nodes + rollout_nodes
    yield "trainer.n_gpus_per_node", max(trainer_gpus, rollout_gpus)


def _count(read: Read, key: str, default: int) -> int:
    value = default if read(key) is None else read(key)
    if type(value) is not int or value < 0:
        raise UserError(f"{key}={value} should be a whole number of at least 0")
    return value

"""Turn the keys of verl's two asynchronous trainers into `algorithm.max_staleness` and its pools."""

import math
from collections.abc import Collection
from typing import Any

from megaflow.config.schema.rollout import RESTART
from megaflow.config.verl.reading import Read, Settings, further_nodes, whole_number
from megaflow.errors import UserError

_MODE = "trainer.v1.trainer_mode"
_THRESHOLD = "trainer.v1.sampler.max_off_policy_threshold"
_STRATEGY = "trainer.v1.sampler.max_off_policy_strategy"
_SHARED = "colocate_async"
_SEPARATE = "separate_async"
_OLDER = "async_training"
_TOTAL_PROMPTS = "rollout.total_rollout_steps"
_OURS_TO_SET = "algorithm.max_staleness", "algorithm.slow_groups", "rollout.at_sync", "trainer.total_training_steps"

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
    lead = whole_number(read, f"trainer.v1.{mode}.num_warmup_batches", 1)
    yield "algorithm.max_staleness", whole_number(read, _THRESHOLD, lead)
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
    mini_batches = whole_number(read, f"{_OLDER}.trigger_parameter_sync_step", 4) * whole_number(
        read, f"{_OLDER}.require_batches", 1
    )
    mini_batch_size = whole_number(read, "actor.ppo_mini_batch_size", 0)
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
        yield "trainer.total_training_steps", max(whole_number(read, _TOTAL_PROMPTS, 0) // batch_size, 1)


def _pools(read: Read) -> Settings:
    if whole_number(read, "rollout.nnodes", 0) and not read("placement.pools"):
        yield from further_nodes(read, "rollout", "rollout")

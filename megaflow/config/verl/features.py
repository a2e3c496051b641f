"""Translate the keys of verl's features that megaflow builds in another way: asynchrony, teachers and LoRA."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from megaflow.config.schema.distillation import DistillationConfig
from megaflow.config.schema.rollout import RESTART
from megaflow.errors import UserError

type Read = Callable[[str], Any]  # it gives any key's value, or None
type Settings = Iterator[tuple[str, Any]]

_MOST_NODES = 1 << 16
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
DISTILLATION_KEYS = "distillation.nnodes", "distillation.n_gpus_per_node"
_OF_A_SERVER = re.compile(r"distillation\.teacher_models\.[^.]+\.(inference(\..*)?|num_replicas)")
_SIZES = {
    ".inference.tensor_model_parallel_size": ".megatron.tensor_model_parallel_size",
    ".inference.pipeline_model_parallel_size": ".megatron.pipeline_model_parallel_size",
    ".inference.expert_parallel_size": ".megatron.expert_model_parallel_size",
}
_POOL = "teachers"
_MODELS = "model", "critic.model"
_OUR_NAMES = {
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "target_modules": "target_modules",
    "exclude_modules": "exclude_modules",
    "lora_adapter_path": "adapter_path",
}
_FSDP_DEFAULTS = {"alpha": 16, "lora_A_init_method": "kaiming"}
# Options that we lack, each with the values that ask for nothing else than what we do.
_LACKING: dict[str, tuple[object, ...]] = {
    "lora.dropout": (0,),
    "lora.type": ("lora", "canonical_lora"),
    "lora.lora_B_init_method": ("zero",),
    "target_parameters": ([],),
}

LORA_KEYS = tuple(f"{model}.{name}" for model in _MODELS for name in (*_OUR_NAMES, *_LACKING))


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


def asynchronous_settings(given: Collection[str], read: Read) -> dict[str, Any]:
    """Return what the `given` keys come to, which is nothing for a synchronous run. megaflow's own keys win."""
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
    mini_batches = whole_number(read, f"{_OLDER}.trigger_parameter_sync_step", 4)
    mini_batches *= whole_number(read, f"{_OLDER}.require_batches", 1)
    mini_batch_size = whole_number(read, "actor.ppo_mini_batch_size", 0)
    batch_size = read("data.train_batch_size")
    if not (mini_batch_size or batch_size):
        raise UserError("with data.train_batch_size=0, a step's size follows from actor.ppo_mini_batch_size: set that")
    # An unset mini-batch size follows the batch size, which then stays as it is.
    if mini_batch_size and mini_batch_size != batch_size:
        batch_size = mini_batches * mini_batch_size
        yield "data.train_batch_size", batch_size
    if read("data.gen_batch_size") == 1:
        yield "data.gen_batch_size", None
    if read(_TOTAL_PROMPTS) and isinstance(batch_size, int):
        yield "trainer.total_training_steps", max(whole_number(read, _TOTAL_PROMPTS, 0) // batch_size, 1)


def _pools(read: Read) -> Settings:
    if whole_number(read, "rollout.nnodes", 0) and not read("placement.pools"):
        yield from further_nodes(read, "rollout", "rollout")


def is_of_teachers_server(key: str) -> bool:
    return _OF_A_SERVER.fullmatch(key) is not None


def renamed_teacher_key(key: str) -> str:
    for theirs, ours in _SIZES.items():
        if is_of_teachers_server(key) and key.endswith(theirs):
            return key.removesuffix(theirs) + ours
    return key


def distillation_settings(given: Collection[str], read: Read) -> Settings:
    """Give the teachers their nodes, unless the config has pools of its own."""
    has_own_pools = any(key.startswith("placement.pools") for key in given)
    if not read("distillation.enabled") or not read("distillation.nnodes") or has_own_pools:
        return
    teachers = read("distillation.teacher_models")
    roles = read("placement.roles")
    if not isinstance(teachers, dict) or not isinstance(roles, dict):  # that is reported with the keys' other faults
        return
    names = DistillationConfig(True, teachers).teacher_names
    yield from further_nodes(read, "distillation", _POOL, default_gpus=8)
    yield "placement.roles", roles | dict.fromkeys(names, _POOL)


def lora_settings(given: Collection[str], read: Read) -> Settings:
    """Translate `model.lora_rank` and its kin. Of verl's two spellings, the one with a rank or an adapter counts."""
    for model in _MODELS:
        has_ours = read(f"{model}.lora.rank") or read(f"{model}.lora.adapter_path")
        has_theirs = read(f"{model}.lora_rank") or read(f"{model}.lora_adapter_path")
        if has_ours or has_theirs:
            yield from _of_one_model(model, given, read, bool(has_ours), bool(has_theirs))


def is_lora_in_use(key: str, read: Read) -> bool:
    model = next(model for model in _MODELS if key.startswith(f"{model}."))
    return any(read(f"{model}.lora{joint}{name}") for joint in "._" for name in ("rank", "adapter_path"))


def _of_one_model(model: str, given: Collection[str], read: Read, has_ours: bool, has_theirs: bool) -> Settings:
    for name, harmless in _LACKING.items():
        value = read(f"{model}.{name}")
        if value is not None and value not in harmless:
            raise UserError(
                f"{model}.{name}={value} cannot be had: megaflow has plain LoRA without dropout, whose B starts at "
                "zero, and target_modules chooses its experts too"
            )
    theirs = {ours: read(f"{model}.{name}") for name, ours in _OUR_NAMES.items() if f"{model}.{name}" in given}
    in_both = [name for name in theirs if f"{model}.lora.{name}" in given]
    if has_ours and has_theirs and any(read(f"{model}.lora.{name}") != theirs[name] for name in in_both):
        raise UserError(f"{model}.lora_rank and {model}.lora.rank are both on, with other settings; use one spelling")
    if not has_ours and not theirs.get("adapter_path"):
        theirs = {name: value for name, value in _FSDP_DEFAULTS.items() if f"{model}.lora.{name}" not in given} | theirs
    for name, value in theirs.items():
        if not has_ours or f"{model}.lora.{name}" not in given:
            yield f"{model}.lora.{name}", value

"""Decide a config's automatic values: the device, the dtype, the steps and so on. `fitting` decides those of memory."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from megaflow.config.keys import with_values
from megaflow.config.schema import SCORE_SECTIONS, Config
from megaflow.errors import UserError
from megaflow.preflight.placement import Placement
from megaflow.preflight.saved_rollouts import last_saved_step
from megaflow.roles.specs import FrozenModel, JudgeEngines, RoleSpec
from megaflow.tracking.console import notice
from megaflow.tracking.gpus import survey_gpus

# Rounding alone gives a mean gap of about 1e-6 in fp32. In bf16 on an H100 it gave from 0.004 to 0.06.
_MAX_LOGPROB_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def choose_device(config: Config, samples: bool = True, is_plan: bool = False) -> str:
    """Return the device that the run uses.

    On a cluster the driver's own node may have no GPU, so what is here proves nothing.
    """
    asked = config.trainer.device
    is_here = torch.cuda.is_available()
    on_cluster = bool(os.environ.get("RAY_ADDRESS"))
    if is_plan:
        asked = planned_device(config)
        on_cluster = True
    if asked == "cuda" and not is_here:
        if not on_cluster:
            raise UserError(
                "trainer.device=cuda, but PyTorch finds no GPU here; check the driver, or use trainer.device=cpu"
            )
        if config.trainer.n_gpus_per_node is None:
            raise UserError("set trainer.n_gpus_per_node: this node has no GPUs to count")
    if samples and config.model.dtype in ("float32", "fp32") and (asked == "cuda" or (asked == "auto" and is_here)):
        raise UserError("SGLang's GPU kernels do not take model.dtype=float32; use bfloat16, or trainer.device=cpu")
    if asked == "auto" and on_cluster and not is_here:
        notice(
            "the driver's node has no GPU, so this run is on CPUs; set trainer.device=cuda to use the cluster's GPUs"
        )
    if asked != "auto":
        return asked
    return "cuda" if is_here else "cpu"


def planned_device(config: Config) -> str:
    """Return the device that a plan is for.

    On a login node, a config that counts or sizes its GPUs is taken to be for GPUs.
    """
    trainer = config.trainer
    if trainer.device != "auto":
        return trainer.device
    return "cuda" if torch.cuda.is_available() or trainer.n_gpus_per_node or trainer.gpu_memory_gb else "cpu"


def runs_on_gpus_here(config: Config) -> bool:
    """Say whether a decided config is for this one machine's GPUs."""
    is_one_node = config.trainer.nnodes == 1 and not os.environ.get("RAY_ADDRESS")
    return config.trainer.device == "cuda" and is_one_node and torch.cuda.is_available()


def card_bytes(config: Config, is_plan: bool) -> float | None:
    """Return a card's memory. It is None on a CPU, and for a run whose GPUs are elsewhere and of no stated size."""
    if config.trainer.device != "cuda":
        return None
    if config.trainer.gpu_memory_gb:
        return config.trainer.gpu_memory_gb * 2**30
    return min((card.total for card in survey_gpus().cards), default=80 * 2**30 if is_plan else None)


def choose_dtype(config: Config, device: str) -> str:
    names = {"auto": "bfloat16" if device == "cuda" else "float32", "fp32": "float32", "bf16": "bfloat16"}
    return names.get(config.model.dtype, config.model.dtype)


def max_logprob_gap(config: Config, dtype: torch.dtype) -> float:
    return config.trainer.max_logprob_gap or _MAX_LOGPROB_GAP[dtype]


def on_all_devices(config: Config, roles: Mapping[str, RoleSpec], samples: bool) -> tuple[Config, Placement]:
    """Decide the device and dtype of `generate` or `eval`, and put their roles on one pool of all devices."""
    device = choose_device(config, samples)
    values = {"trainer.device": device, "model.dtype": choose_dtype(config, device)}
    # A training recipe's pools are for roles that are not here.
    config = with_values(config, values | {"placement.pools": {}, "placement.roles": {}})
    return config, Placement.of(config, roles, torch.cuda.device_count() if device == "cuda" else 0)


def decided(
    config: Config, device: str, roles: Mapping[str, RoleSpec], placement: Placement, train_rows: int | None
) -> Config:
    """Return a training config with its automatic values filled in. `train_rows` is None if no data was read."""
    dtype = choose_dtype(config, device)
    trainer = config.trainer
    batch_size = config.data.train_batch_size
    steps_an_epoch = (train_rows or 0) // batch_size
    values: dict[str, Any] = {
        "model.dtype": dtype,
        "trainer.device": device,
        "trainer.total_training_steps": trainer.total_training_steps or trainer.total_epochs * steps_an_epoch or None,
        "trainer.max_logprob_gap": max_logprob_gap(config, getattr(torch, dtype)),
        "actor.ppo_mini_batch_size": config.actor.ppo_mini_batch_size or batch_size,
        "critic.ppo_mini_batch_size": config.critic.ppo_mini_batch_size or batch_size,
    }
    last_saved = last_saved_step(config)
    if last_saved and last_saved < (trainer.stop_after_step or values["trainer.total_training_steps"] or 0):
        values["trainer.stop_after_step"] = last_saved
    if trainer.save_each_epoch and trainer.save_freq <= 0:
        values["trainer.save_freq"] = steps_an_epoch
    if trainer.test_each_epoch and trainer.test_freq <= 0:
        values["trainer.test_freq"] = steps_an_epoch
    if config.algorithm.allowed_staleness and not config.algorithm.rollout_correction.is_on:
        values["algorithm.rollout_correction.bypass_mode"] = True  # stale responses need one correction or the other
    for section in SCORE_SECTIONS:
        if f"{section}_model" in roles:
            values[f"{section}.reward_model.rule_weight"] = getattr(config, section).rule_weight
    for role, spec in roles.items():
        shares_a_gpu = device == "cuda" and placement.is_shared(role)
        if role == "rollout" and config.rollout.free_cache_engine is None:
            values["rollout.free_cache_engine"] = shares_a_gpu
        if isinstance(spec, JudgeEngines) and config.judge.free_cache_engine is None:
            values["judge.free_cache_engine"] = shares_a_gpu
        if isinstance(spec, FrozenModel) and getattr(spec.keys(config), "ppo_mini_batch_size", batch_size) is None:
            values[f"{spec.key_prefix}.ppo_mini_batch_size"] = batch_size
    return with_values(config, values)

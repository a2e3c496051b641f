"""Give the automatic values of a config the value that this run has. Those that rest on memory are in `fitting`."""

from collections.abc import Mapping
from typing import Any

import torch

from megaflow.config.keys import with_values
from megaflow.config.schema import SCORE_SECTIONS, Config
from megaflow.preflight.device import choose_dtype
from megaflow.preflight.inputs import rule_weight
from megaflow.preflight.placement import Placement
from megaflow.preflight.saved_rollouts import last_saved_step
from megaflow.roles.specs import FrozenModel, JudgeEngines, RoleSpec

# Rounding alone gives a mean gap of about 1e-6 in fp32. In bf16 on an H100 it gave from 0.004 to 0.06.
_MAX_LOGPROB_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def max_logprob_gap(config: Config, dtype: torch.dtype) -> float:
    return config.trainer.max_logprob_gap or _MAX_LOGPROB_GAP[dtype]


def decided(
    config: Config, device: str, roles: Mapping[str, RoleSpec], placement: Placement, train_rows: int | None
) -> Config:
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
            values[f"{section}.reward_model.rule_weight"] = rule_weight(getattr(config, section))
    for role, spec in roles.items():
        shares_a_gpu = device == "cuda" and placement.is_shared(role)
        if role == "rollout" and config.rollout.free_cache_engine is None:
            values["rollout.free_cache_engine"] = shares_a_gpu
        if isinstance(spec, JudgeEngines) and config.judge.free_cache_engine is None:
            values["judge.free_cache_engine"] = shares_a_gpu
        if isinstance(spec, FrozenModel) and getattr(spec.keys(config), "ppo_mini_batch_size", batch_size) is None:
            values[f"{spec.key_prefix}.ppo_mini_batch_size"] = batch_size
    return with_values(config, values)

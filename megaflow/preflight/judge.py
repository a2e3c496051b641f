"""A run's judge: finding it among verl's keys, checking it, and the settings of its replicas."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.models.hub import Model, find_folder
from megaflow.models.tokenizer import stop_tokens
from megaflow.preflight.sglang_arguments import engine_faults
from megaflow.rewards.function import JUDGE_ADDRESS, RewardFunction
from megaflow.sampling.settings import EngineSettings

_KEY = "judge.model_path"


def with_verls_judge(config: Config) -> Config:
    """Make a reward model the judge, as verl means it, if it is no classifier and the reward function calls it."""
    keys = config.reward.reward_model
    path = config.reward.custom_reward_function.path
    if not (keys.enable and keys.model_path and path) or config.judge.model_path:
        return config
    try:
        is_called = JUDGE_ADDRESS.encode() in Path(path).expanduser().read_bytes()
        folder = find_folder(keys.model_path, "reward.reward_model.model_path", with_weights=False)
        classes = json.loads((folder / "config.json").read_bytes()).get("architectures") or ()
    except (UserError, OSError, ValueError):  # the review reports it, where it reads these files
        return config
    if not is_called or any(name.endswith("Classification") for name in classes):
        return config
    moved = {_KEY: keys.model_path, "reward.reward_model.enable": False, "reward.reward_model.model_path": None}
    return with_values(config, moved)


def judge_faults(config: Config, rules: Mapping[str, RewardFunction]) -> Iterator[str]:
    if not config.judge.model_path:
        return
    if not any(rule.calls_judge for rule in rules.values()):
        yield (
            f"{_KEY} is set, but nothing would call the judge: give reward.custom_reward_function.path a function "
            f"that takes `judge` or `{JUDGE_ADDRESS}`"
        )
    for fault in engine_faults(config.judge.as_rollout(), trains=False):
        yield fault.replace("rollout.", "judge.")


def judge_settings(config: Config, model: Model, tokenizer: Any) -> EngineSettings:
    """Return the settings of the judge's replicas. `config` has its device and its dtype decided."""
    return EngineSettings(
        model=model,
        config=config.judge.as_rollout(),
        dtype=getattr(torch, config.model.dtype),
        device_type=config.trainer.device,
        max_length=min(config.judge.max_model_len, model.spec.max_length),
        max_requests=config.judge.max_num_seqs,
        stop_tokens=stop_tokens(model, tokenizer),
        seed=config.trainer.seed,
        reads_weights=True,
    )

"""Everything that can be read, decided and checked before Ray starts."""

from dataclasses import dataclass
from typing import Any

import torch

from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.data.prompts import Prompts, load_prompts
from megaflow.errors import UserError, refuse
from megaflow.flows.checks import config_faults, length_faults, notices
from megaflow.flows.device import choose_device, choose_dtype
from megaflow.flows.placement import Placement, needed_roles
from megaflow.flows.tokenizer import load_tokenizer, stop_tokens
from megaflow.rewards.function import RewardFunction
from megaflow.rollout.settings import EngineSettings
from megaflow.tracking.console import notice
from megaflow.weights.hub import Model

# Rounding alone gives a mean gap of about 1e-6 in fp32 and 1e-2 in bf16.
_MAX_LOGPROB_GAP = {"float32": 1e-3, "bfloat16": 0.15}


@dataclass(frozen=True)
class Setup:
    config: Config  # with every automatic value decided
    placement: Placement
    models: dict[str, Model]  # by role
    tokenizer: Any
    reward: RewardFunction
    train: Prompts
    validation: Prompts | None
    engine: EngineSettings


def prepare(config: Config) -> Setup:
    refuse(config_faults(config))
    reward = RewardFunction(config)
    device = choose_device(config)
    placement = Placement.of(config, gpus_here=torch.cuda.device_count() if device == "cuda" else 0)
    models = _models(config)
    specs = {role: model.spec for role, model in models.items()}
    refuse(placement.faults(config, specs))

    tokenizer = load_tokenizer(models["actor"], "model.path", config.model.trust_remote_code)
    if "critic" in models and models["critic"].folder != models["actor"].folder:
        _check_same_tokens(models, tokenizer)
    train = _prompts("data.train_files", config.data.train_files, tokenizer, config, reward)
    validation = (
        _prompts("data.val_files", config.data.val_files, tokenizer, config, reward) if config.data.val_files else None
    )
    if len(train) < config.data.train_batch_size:
        raise UserError(f"data.train_batch_size={config.data.train_batch_size} is over the {len(train)} training rows")
    loaded = [prompts for prompts in (train, validation) if prompts]
    longest = max(prompts.longest for prompts in loaded)
    refuse(length_faults(config, specs, longest))
    for prompts in loaded:
        prompts.check_tokens(specs["actor"].vocab)

    config = _decided(config, device, placement, len(train))
    for line in notices(config):
        notice(line)
    requests = config.data.train_batch_size * config.rollout.n, len(validation or ()) * config.rollout.val_kwargs.n
    engine = EngineSettings(
        model=models["rollout"],
        config=config.rollout,
        dtype=getattr(torch, config.model.dtype),
        device_type=device,
        max_length=longest + config.data.max_response_length,
        max_requests=max(requests),
        stop_tokens=stop_tokens(models["actor"], tokenizer),
        seed=config.trainer.seed,
    )
    return Setup(config, placement, models, tokenizer, reward, train, validation, engine)


def _models(config: Config) -> dict[str, Model]:
    assert config.model.path
    models = dict.fromkeys(needed_roles(config), Model.find(config.model.path))
    if "critic" in models:
        models["critic"] = Model.find(config.critic.model.path or config.model.path, "value", "critic.model.path")
    return models


def _check_same_tokens(models: dict[str, Model], tokenizer: Any) -> None:
    critic = models["critic"]
    if critic.spec.vocab < models["actor"].spec.vocab:
        raise UserError("critic.model.path has a smaller vocabulary than model.path, whose token ids it has to read")
    if (
        any(critic.folder.glob("tokenizer*"))
        and load_tokenizer(critic, "critic.model.path", False).get_vocab() != tokenizer.get_vocab()
    ):
        raise UserError("critic.model.path has another tokenizer than model.path, whose token ids it has to read")


def _prompts(key: str, files: Any, tokenizer: Any, config: Config, reward: RewardFunction) -> Prompts:
    prompts = load_prompts(key, files, tokenizer, config.data)
    if prompts.dropped:
        notice(
            f"{key}: dropped {prompts.dropped} prompt(s) over data.max_prompt_length={config.data.max_prompt_length}"
        )
    reward.check(prompts)
    return prompts


def _decided(config: Config, device: str, placement: Placement, train_rows: int) -> Config:
    dtype = choose_dtype(config, device)
    trainer, batch_size = config.trainer, config.data.train_batch_size
    values: dict[str, Any] = {
        "model.dtype": dtype,
        "trainer.device": device,
        "trainer.total_training_steps": trainer.total_training_steps
        or trainer.total_epochs * (train_rows // batch_size),
        "trainer.max_logprob_gap": trainer.max_logprob_gap or _MAX_LOGPROB_GAP[dtype],
        "actor.ppo_mini_batch_size": config.actor.ppo_mini_batch_size or batch_size,
        "critic.ppo_mini_batch_size": config.critic.ppo_mini_batch_size or batch_size,
    }
    for role in placement.pool_of_role:
        section = "rollout" if role == "rollout" else f"{role}.megatron"
        for key, value in vars(config.rollout if role == "rollout" else getattr(config, role).megatron).items():
            if value is None and (key.endswith("_offload") or key == "free_cache_engine"):
                values[f"{section}.{key}"] = device == "cuda" and placement.is_shared(role)
    return with_values(config, values)

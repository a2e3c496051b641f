"""Everything that can be read, decided and checked before Ray starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from megaflow.batch import Batch
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.data.examples import Examples
from megaflow.data.prompts import Prompts
from megaflow.errors import refuse
from megaflow.flows.checks import config_faults, notices
from megaflow.flows.device import choose_device, choose_dtype
from megaflow.flows.flow import Flow, load_flow
from megaflow.flows.inputs import load_inputs, load_rules, rule_weight
from megaflow.flows.lengths import length_faults
from megaflow.flows.models import find_models, load_tokenizers, with_pad_token
from megaflow.flows.placement import Placement
from megaflow.flows.tokenizer import stop_tokens
from megaflow.rewards.function import RewardFunction
from megaflow.roles.specs import FrozenModel, RoleSpec
from megaflow.rollout.settings import EngineSettings
from megaflow.tracking.console import notice
from megaflow.user_code import choose
from megaflow.weights.hub import Model

# Rounding alone gives a mean gap of about 1e-6 in fp32 and 1e-2 in bf16.
_MAX_LOGPROB_GAP = {"float32": 1e-3, "bfloat16": 0.15}


@dataclass(frozen=True)
class Setup:
    config: Config  # with every automatic value decided
    flow: Flow
    roles: dict[str, RoleSpec]
    placement: Placement
    models: dict[str, Model]  # by role
    tokenizers: dict[str, Any]  # the actor's, and each scoring model's
    rules: dict[str, RewardFunction]  # by the config's section
    metrics: list[Callable[[Batch], Mapping[str, float]]]
    train: Prompts | Examples
    validation: Prompts | Examples | None
    supervised: Examples | None
    longest: int  # of any prompt with its response

    @property
    def tokenizer(self) -> Any:
        return self.tokenizers["actor"]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.model.dtype)

    @property
    def engine(self) -> EngineSettings:
        """For a flow with a rollout."""
        config, data = self.config, self.config.data
        training = (data.gen_batch_size or data.train_batch_size) * config.rollout.n
        return EngineSettings(
            model=self.models["actor"],
            config=config.rollout,
            dtype=self.dtype,
            device_type=config.trainer.device,
            max_length=self.longest,
            max_requests=max(training, len(self.validation or ()) * config.rollout.val_kwargs.n),
            stop_tokens=stop_tokens(self.models["actor"], self.tokenizer),
            seed=config.trainer.seed,
        )


def prepare(config: Config) -> Setup:
    flow = load_flow(config)
    roles = flow.roles_for(config)
    refuse([*config_faults(config, roles), *flow.faults(config)])
    rules = load_rules(config, flow)
    metrics = [choose("algorithm.metrics", name, {}) for name in config.algorithm.metrics]
    device = choose_device(config, samples="rollout" in roles)
    placement = Placement.of(config, roles, gpus_here=torch.cuda.device_count() if device == "cuda" else 0)
    models = find_models(config, roles)
    specs = {role: model.spec for role, model in models.items()}
    refuse(placement.faults(config, roles, specs))

    tokenizers = load_tokenizers(config, roles, models)
    if specs["actor"].head == "value":
        models["actor"] = with_pad_token(models["actor"], tokenizers["actor"])
    inputs = load_inputs(config, flow, models["actor"], tokenizers["actor"], rules)
    refuse(length_faults(config, roles, specs, inputs))

    config = _decided(config, device, roles, placement, len(inputs.train))
    for line in notices(config):
        notice(line)
    data = inputs.train, inputs.validation, inputs.supervised, inputs.longest(config)
    return Setup(config, flow, roles, placement, models, tokenizers, rules, metrics, *data)


def _decided(
    config: Config, device: str, roles: Mapping[str, RoleSpec], placement: Placement, train_rows: int
) -> Config:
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
    if config.algorithm.one_step_off_policy and not config.algorithm.rollout_correction.is_on:
        values["algorithm.rollout_correction.bypass_mode"] = True  # stale responses need one correction or the other
    for section in "reward", "cost":
        if f"{section}_model" in roles:
            values[f"{section}.reward_model.rule_weight"] = rule_weight(getattr(config, section))
    for role, spec in roles.items():
        shares_a_gpu = device == "cuda" and placement.is_shared(role)
        if role == "rollout" and config.rollout.free_cache_engine is None:
            values["rollout.free_cache_engine"] = shares_a_gpu
        for name, value in vars(spec.megatron(config)).items() if isinstance(spec, FrozenModel) else ():
            if value is None and name.endswith("_offload"):
                key = f"{spec.section}.megatron.{name}"  # type: ignore[attr-defined]
                values[key] = values.get(key) or shares_a_gpu  # two roles may have one section
    return with_values(config, values)

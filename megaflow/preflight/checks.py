"""Faults that lie between keys."""

from collections.abc import Iterator, Mapping

from megaflow.algorithms.advantages import COMPARE_WITHIN_GROUPS, estimator_of
from megaflow.algorithms.correction import correction_faults
from megaflow.algorithms.surrogates import surrogate_of
from megaflow.config.schema import Config
from megaflow.engines.sglang.settings import engine_faults
from megaflow.errors import UserError
from megaflow.preflight.inputs import rule_weight
from megaflow.roles.specs import FrozenModel, RoleSpec, TrainedModel

NO_TRAINING_DATA = "data.train_files is not set: give a Parquet, JSONL or JSON file"


def config_faults(config: Config, roles: Mapping[str, RoleSpec]) -> Iterator[str]:
    """Those of any flow."""
    for spec in roles.values():
        if isinstance(spec, FrozenModel) and spec.section != "critic" and not spec.path(config):
            yield f"{spec.path_key} is not set: give a Hugging Face name or folder"
        if isinstance(spec, TrainedModel):
            yield from _trained_faults(config, spec)
    if not config.data.train_files:
        yield NO_TRAINING_DATA
    if config.trainer.critic_warmup > 1 and "critic" not in roles:
        yield f"trainer.critic_warmup={config.trainer.critic_warmup} needs a critic, which only adv_estimator=gae has"
    if (config.trainer.resume_mode == "resume_path") != bool(config.trainer.resume_from_path):
        yield "trainer.resume_mode=resume_path and trainer.resume_from_path go together"
    if config.trainer.best_metric and not config.data.val_files:
        yield "trainer.best_metric is a validation metric, so it needs data.val_files"
    saves = config.trainer.save_freq > 0 or config.trainer.stop_after_step
    if (config.trainer.best_metric or config.trainer.max_actor_ckpt_to_keep) and not saves:
        yield "trainer.best_metric and trainer.max_actor_ckpt_to_keep choose among checkpoints: set trainer.save_freq"
    for section in "reward", "cost":
        keys = getattr(config, section)
        if f"{section}_model" in roles and keys.reward_kwargs and not rule_weight(keys):
            yield f"{section}.reward_kwargs belongs to a rule, and with {section}.reward_model alone there is none"
    if "rollout" in roles:
        yield from _sampling_faults(config)


def rl_faults(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    for find in lambda: estimator_of(algorithm), lambda: surrogate_of(config.actor):
        try:
            find()
        except UserError as error:
            yield str(error)
    if algorithm.adv_estimator in COMPARE_WITHIN_GROUPS and config.rollout.n < 2:
        yield (
            f"algorithm.adv_estimator={algorithm.adv_estimator} compares a prompt's responses, "
            "so rollout.n should be at least 2"
        )
    yield from correction_faults(algorithm.rollout_correction)


def safe_rlhf_faults(config: Config) -> Iterator[str]:
    algorithm, keys, cost = config.algorithm, config.algorithm.safe_rlhf, config.cost
    if algorithm.adv_estimator != "gae":
        yield f"flow=safe_rlhf has two critics, so algorithm.adv_estimator should be gae, not {algorithm.adv_estimator}"
    if cost == type(cost)():
        yield "flow=safe_rlhf needs a cost: set cost.custom_reward_function.path, or cost.reward_model.enable"
    if bool(keys.ptx_coeff) != bool(keys.ptx_files):
        yield "algorithm.safe_rlhf.ptx_coeff and algorithm.safe_rlhf.ptx_files go together"
    if keys.lambda_init > keys.lambda_max:
        yield f"algorithm.safe_rlhf.lambda_init={keys.lambda_init} is over lambda_max={keys.lambda_max}"
    if algorithm.filter_groups.enable or algorithm.rollout_correction.is_on or algorithm.one_step_off_policy:
        yield "flow=safe_rlhf has no algorithm.filter_groups, one_step_off_policy, rollout_is or rollout_rs"
    yield from rl_faults(config)


def notices(config: Config) -> Iterator[str]:
    if config.algorithm.use_kl_in_reward and config.actor.use_kl_loss:
        yield "algorithm.use_kl_in_reward and actor.use_kl_loss are both on, so the KL penalty applies twice"


def _trained_faults(config: Config, spec: TrainedModel) -> Iterator[str]:
    own, section, batch_size = spec.keys(config), spec.section, config.data.train_batch_size
    is_inherited = section != "actor" and own.ppo_mini_batch_size == config.actor.ppo_mini_batch_size
    if own.ppo_mini_batch_size and batch_size % own.ppo_mini_batch_size and not is_inherited:
        sizes = [size for size in range(1, min(batch_size, 1 << 16) + 1) if batch_size % size == 0]
        yield (
            f"{section}.ppo_mini_batch_size={own.ppo_mini_batch_size} should divide "
            f"data.train_batch_size={batch_size} (both count prompts); it can be {', '.join(map(str, sizes))}"
        )
    if len(own.optim.betas) != 2:
        yield f"{section}.optim.betas={list(own.optim.betas)} should be two numbers"


def _sampling_faults(config: Config) -> Iterator[str]:
    data, filters = config.data, config.algorithm.filter_groups.enable
    if config.rollout.top_k == 1:
        yield "rollout.top_k=1 is greedy decoding, which leaves nothing to learn from"
    if filters and config.rollout.n < 2:
        yield "algorithm.filter_groups.enable compares a prompt's responses, so rollout.n should be at least 2"
    if data.gen_batch_size and data.gen_batch_size % data.train_batch_size:
        yield f"data.gen_batch_size={data.gen_batch_size} should be a multiple of the batch of {data.train_batch_size}"
    elif data.gen_batch_size not in (None, data.train_batch_size) and not filters:
        yield "data.gen_batch_size is for dynamic sampling: set algorithm.filter_groups.enable=true"
    if config.algorithm.one_step_off_policy and (filters or config.algorithm.adv_estimator == "remax"):
        yield "algorithm.one_step_off_policy keeps the engines busy, so it cannot go with dynamic sampling or remax"
    yield from engine_faults(config.rollout)

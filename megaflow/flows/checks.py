"""Faults that lie between keys, or between keys and the model or data."""

from collections.abc import Iterator

from megaflow.algorithms.advantages import ESTIMATORS
from megaflow.config.schema import Config
from megaflow.flows.placement import needed_roles
from megaflow.rollout.settings import engine_faults
from megaflow.weights.spec import ModelSpec


def config_faults(config: Config) -> Iterator[str]:
    roles, estimator = needed_roles(config), config.algorithm.adv_estimator
    if not config.model.path:
        yield "model.path is not set: give a Hugging Face name or folder"
    if not config.data.train_files:
        yield "data.train_files is not set: give a Parquet, JSONL or JSON file"
    if estimator not in ESTIMATORS:
        yield f"algorithm.adv_estimator={estimator} should be one of {', '.join(ESTIMATORS)}"
    if estimator == "grpo" and config.rollout.n < 2:
        yield "algorithm.adv_estimator=grpo compares a prompt's responses, so rollout.n should be at least 2"
    if config.rollout.top_k == 1:
        yield "rollout.top_k=1 is greedy decoding, which leaves nothing to learn from"
    if config.trainer.critic_warmup > 1 and "critic" not in roles:
        yield f"trainer.critic_warmup={config.trainer.critic_warmup} needs a critic, which only adv_estimator=gae has"
    if (config.trainer.resume_mode == "resume_path") != bool(config.trainer.resume_from_path):
        yield "trainer.resume_mode=resume_path and trainer.resume_from_path go together"
    if config.trainer.best_metric and not config.data.val_files:
        yield "trainer.best_metric is a validation metric, so it needs data.val_files"
    saves = config.trainer.save_freq > 0 or config.trainer.stop_after_step
    if (config.trainer.best_metric or config.trainer.max_actor_ckpt_to_keep) and not saves:
        yield "trainer.best_metric and trainer.max_actor_ckpt_to_keep choose among checkpoints: set trainer.save_freq"
    batch_size = config.data.train_batch_size
    for role in (role for role in ("actor", "critic") if role in roles):
        own = getattr(config, role)
        is_inherited = role == "critic" and own.ppo_mini_batch_size == config.actor.ppo_mini_batch_size
        if own.ppo_mini_batch_size and batch_size % own.ppo_mini_batch_size and not is_inherited:
            sizes = [size for size in range(1, min(batch_size, 1 << 16) + 1) if batch_size % size == 0]
            yield (
                f"{role}.ppo_mini_batch_size={own.ppo_mini_batch_size} should divide "
                f"data.train_batch_size={batch_size} (both count prompts); it can be {', '.join(map(str, sizes))}"
            )
        if len(own.optim.betas) != 2:
            yield f"{role}.optim.betas={list(own.optim.betas)} should be two numbers"
    yield from engine_faults(config.rollout)


def length_faults(config: Config, specs: dict[str, ModelSpec], longest_prompt: int) -> Iterator[str]:
    length = longest_prompt + config.data.max_response_length
    sequence = (
        f"the longest prompt ({longest_prompt} tokens) and data.max_response_length={config.data.max_response_length} "
        f"make {length} tokens"
    )
    for spec in specs.values():
        if length > spec.max_length:
            yield f"{sequence}, over the model's context of {spec.max_length}"
        if spec.sliding_window is not None and length > spec.sliding_window:
            yield f"{sequence}, over the model's sliding_window={spec.sliding_window}, which is not supported"
    budgets = {
        "actor.ppo_max_token_len_per_gpu": config.actor.ppo_max_token_len_per_gpu,
        "rollout.log_prob_max_token_len_per_gpu": config.rollout.log_prob_max_token_len_per_gpu,
        "critic.ppo_max_token_len_per_gpu": config.critic.ppo_max_token_len_per_gpu,
        "ref.log_prob_max_token_len_per_gpu": config.ref.log_prob_max_token_len_per_gpu,
    }
    for key, budget in budgets.items():
        role = key.partition(".")[0]
        is_inherited = role != "actor" and budget == config.actor.ppo_max_token_len_per_gpu
        if role in specs and length > budget and not is_inherited:
            yield f"{sequence}, over {key}={budget}; a micro-batch must hold at least one whole sequence"


def notices(config: Config) -> Iterator[str]:
    if config.algorithm.use_kl_in_reward and config.actor.use_kl_loss:
        yield "algorithm.use_kl_in_reward and actor.use_kl_loss are both on, so the KL penalty applies twice"

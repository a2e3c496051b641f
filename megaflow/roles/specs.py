"""What a flow says of a role that it needs, before anything starts."""

import operator
from dataclasses import dataclass
from typing import Any

from megaflow.config.keys import role_keys, teacher_keys
from megaflow.config.schema import Config, value_of
from megaflow.config.schema.megatron import DEFAULT_MAX_TOKENS, MegatronConfig
from megaflow.config.schema.reward import JUDGE_ROLE
from megaflow.config.schema.roles import NO_REPLAY, LoraConfig
from megaflow.models.spec import Head

_BUDGET_OF_SECTION = {
    "actor": "ppo_max_token_len_per_gpu",
    "critic": "ppo_max_token_len_per_gpu",
    "ref": "log_prob_max_token_len_per_gpu",
}


@dataclass(frozen=True)
class RoleSpec:
    name: str
    why: str

    @property
    def key_name(self) -> str:
        """Return the role's name under `roles`, where a dot would start another level."""
        return self.name.replace(".", "_")


@dataclass(frozen=True)
class Engines(RoleSpec):
    """SGLang replicas of the actor."""


@dataclass(frozen=True)
class JudgeEngines(RoleSpec):
    """SGLang replicas of `judge.model_path`."""


@dataclass(frozen=True)
class Workers(RoleSpec):
    """An instance of a subclass of `Worker` on each device of the role's pool."""

    worker_class: type


@dataclass(frozen=True)
class FrozenModel(RoleSpec):
    """A Megatron group. `path_key` is the config key that names its model, and `section` has its other keys.

    A role that only borrows its section can set any of those keys for itself, under `roles.NAME`.
    """

    path_key: str = "model.path"
    head: Head = "language"
    section: str = "ref"

    @property
    def owns_section(self) -> bool:
        return self.name == self.section

    @property
    def key_prefix(self) -> str:
        """Return the start of the keys that change this role."""
        return self.section if self.owns_section else f"roles.{self.key_name}"

    @property
    def own_path_key(self) -> str:
        """Return the key that changes this role's model."""
        if self.path_key.startswith(f"{self.section}."):
            return self.key_prefix + self.path_key.removeprefix(self.section)
        return self.path_key

    def path(self, config: Config) -> str | None:
        if self.path_key.startswith(f"{self.section}."):
            return operator.attrgetter(self.path_key.removeprefix(f"{self.section}."))(self.keys(config))
        path = value_of(config, self.path_key)
        return None if path is None else str(path)

    def keys(self, config: Config) -> Any:
        if self.owns_section:
            return operator.attrgetter(self.section)(config)
        return role_keys(config, self.key_name, self.section).values

    def megatron(self, config: Config) -> MegatronConfig:
        return self.keys(config).megatron

    def replay_mode(self, config: Config) -> str:
        return NO_REPLAY

    @property
    def budget_key(self) -> str:
        return f"{self.key_prefix}.{self._budget_name}"

    def given_max_tokens(self, config: Config) -> int | None:
        return getattr(self.keys(config), self._budget_name)

    def max_tokens(self, config: Config) -> int:
        return self.given_max_tokens(config) or DEFAULT_MAX_TOKENS

    def longest_sequence(self, config: Config) -> int:
        """Return the tokens of a micro-batch over all ranks of CP."""
        return self.max_tokens(config) * self.megatron(config).context_parallel_size

    @property
    def _budget_name(self) -> str:
        return _BUDGET_OF_SECTION.get(self.section, "max_token_len_per_gpu")


@dataclass(frozen=True)
class TrainedModel(FrozenModel):
    """It has an optimizer, and is part of every checkpoint."""

    section: str = "actor"

    @property
    def lora_key(self) -> str:
        return f"{self.key_prefix}.model.lora" if self.section == "critic" else "model.lora"

    def lora(self, config: Config) -> LoraConfig:
        return self.keys(config).model.lora if self.section == "critic" else config.model.lora

    def replay_mode(self, config: Config) -> str:
        """Return the role's `router_replay.mode`. Routes are the actor's, so no other model replays them."""
        return config.actor.router_replay.mode if self.name == "actor" else NO_REPLAY


@dataclass(frozen=True)
class ScoringModel(FrozenModel):
    """A sequence classifier that reads whole conversations, with a tokenizer of its own."""

    head: Head = "value"

    @property
    def owns_section(self) -> bool:
        return True


@dataclass(frozen=True)
class Teacher(FrozenModel):
    """One of `distillation.teacher_models`. Its keys are under its name there, and follow no other role's."""

    @classmethod
    def named(cls, name: str) -> "Teacher":
        section = f"distillation.teacher_models.{name}"
        return cls(name, "the actor learns its distribution", f"{section}.model_path", section=section)

    @property
    def owns_section(self) -> bool:
        return True

    def keys(self, config: Config) -> Any:
        return teacher_keys(config, self.name).values


ACTOR = TrainedModel("actor", "the model being trained")
CRITIC = TrainedModel("critic", "GAE needs each token's value", "critic.model.path", "value", "critic")
REFERENCE = FrozenModel("ref", "the loss or the reward keeps the actor close to the model that it began as")
ROLLOUT = Engines("rollout", "it samples the responses")
JUDGE = JudgeEngines(JUDGE_ROLE, "the reward function asks it")


def scoring_model(section: str) -> ScoringModel:
    """Return the role of the reward model of a section such as `reward`."""
    keys = f"{section}.reward_model"
    return ScoringModel(f"{section}_model", f"{keys}.enable is on", f"{keys}.model_path", section=keys)

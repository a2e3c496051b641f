"""What a flow says of a role that it needs, before anything starts."""

import operator
from dataclasses import dataclass
from typing import Any

from megaflow.config.schema import Config, value_of
from megaflow.config.schema.megatron import MegatronConfig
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


@dataclass(frozen=True)
class Engines(RoleSpec):
    """SGLang replicas of the actor."""


@dataclass(frozen=True)
class Workers(RoleSpec):
    """An instance of a subclass of `Worker` on each device of the role's pool."""

    worker_class: type


@dataclass(frozen=True)
class FrozenModel(RoleSpec):
    """A Megatron group. `path_key` is the config key that names its model, and `section` has its layout."""

    path_key: str = "model.path"
    head: Head = "language"
    section: str = "ref"

    def path(self, config: Config) -> str | None:
        path = value_of(config, self.path_key)
        return None if path is None else str(path)

    def keys(self, config: Config) -> Any:
        return operator.attrgetter(self.section)(config)

    def megatron(self, config: Config) -> MegatronConfig:
        return self.keys(config).megatron

    @property
    def budget_key(self) -> str:
        return f"{self.section}.{_BUDGET_OF_SECTION.get(self.section, 'max_token_len_per_gpu')}"

    def max_tokens(self, config: Config) -> int:
        return operator.attrgetter(self.budget_key)(config)


@dataclass(frozen=True)
class TrainedModel(FrozenModel):
    """It has an optimizer, and is part of every checkpoint."""

    section: str = "actor"


@dataclass(frozen=True)
class ScoringModel(FrozenModel):
    """A sequence classifier that reads whole conversations, with a tokenizer of its own."""

    head: Head = "value"


ACTOR = TrainedModel("actor", "the model being trained")
CRITIC = TrainedModel("critic", "GAE needs each token's value", "critic.model.path", "value", "critic")
REFERENCE = FrozenModel("ref", "the loss or the reward keeps the actor close to the model that it began as")
ROLLOUT = Engines("rollout", "it samples the responses")


def scoring_model(section: str) -> ScoringModel:
    """Return the role of the reward model of a section such as `reward`."""
    keys = f"{section}.reward_model"
    return ScoringModel(f"{section}_model", f"{keys}.enable is on", f"{keys}.model_path", section=keys)

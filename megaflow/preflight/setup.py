"""A run that has passed its checks, with all that it needs to start."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megaflow.checkpoint.store import Checkpoint
from megaflow.config.schema import Config
from megaflow.config.schema.roles import REPLAY_SAMPLER
from megaflow.errors import refuse
from megaflow.models.tokenizer import stop_tokens
from megaflow.preflight.cluster_plan import ClusterPlan
from megaflow.preflight.flow import Flow
from megaflow.preflight.identity import FoundFile, Identity, identity_of, named_files
from megaflow.preflight.inputs import Inputs
from megaflow.preflight.memory.budget import Budget
from megaflow.preflight.memory.host_needs import HostNeed, needs_by_pool
from megaflow.preflight.placement import Placement
from megaflow.preflight.review import Review, review
from megaflow.sampling.settings import EngineSettings
from megaflow.tracking.console import notice
from megaflow.tracking.folder import RunFolder

if TYPE_CHECKING:  # it imports Ray
    from megaflow.rewards.load import GivenFunction


@dataclass(kw_only=True)
class Setup(Review):
    """A review that found no fault, so none of its parts is missing. Every automatic value of its config is decided."""

    flow: Flow
    placement: Placement
    inputs: Inputs
    budget: Budget
    identity: Identity
    user_files: list[FoundFile]

    @property
    def longest(self) -> int:
        """Return the most tokens of any prompt with its response."""
        return self.budget.longest

    @property
    def host_needs(self) -> dict[str, list[HostNeed]]:
        """Return the host memory that a run on GPUs needs, by pool and node."""
        return needs_by_pool(self.budget) if self.config.trainer.device == "cuda" else {}

    @property
    def tokenizer(self) -> Any:
        return self.tokenizers["actor"]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.model.dtype)

    @property
    def engine(self) -> EngineSettings:
        """Return SGLang's settings, for a flow with a rollout."""
        config = self.config
        training = config.prompts_in_flight * config.rollout.n
        returns_routes = config.actor.router_replay.mode == REPLAY_SAMPLER
        return EngineSettings(
            model=self.models["actor"],
            config=replace(config.rollout, enable_rollout_routing_replay=returns_routes),
            dtype=self.dtype,
            device_type=config.trainer.device,
            max_length=self.longest,
            max_requests=max(training, len(self.inputs.validation or ()) * config.rollout.val_kwargs.n),
            stop_tokens=stop_tokens(self.models["actor"], self.tokenizer),
            seed=config.trainer.seed,
            samples_ahead=config.algorithm.max_staleness > 0,
            takes_stop_strings=config.rollout.has_agents,
        )

    def cluster_plan(self, folder: RunFolder, resumed: Checkpoint | None) -> ClusterPlan:
        return ClusterPlan(
            config=self.config,
            placement=self.placement,
            roles=self.roles,
            models=self.models,
            tokenizers=self.tokenizers,
            engine=self.engine if "rollout" in self.roles else None,
            variables=self.config.trainer.env_vars,
            host_needs=self.host_needs,
            logs=folder.logs,
            run_folder=folder.path,
            resumed=resumed,
        )


def prepare(
    config: Config, faults: Iterable[str] = (), notes: Iterable[str] = (), reward: "GivenFunction | None" = None
) -> Setup:
    """Check a config, or refuse it. The `faults` and `notes` are those of reading it."""
    files = named_files(config)  # first, since a file may be edited while the data is being read
    if reward:
        files.append(FoundFile("reward.custom_reward_function.path", Path(f"{reward.name}.py"), reward.record(), True))
    found = review(config, faults, reward=reward)
    refuse(found.faults)
    for line in *notes, *found.notes:
        notice(line)
    return Setup(**vars(found), identity=identity_of(found, files), user_files=files)

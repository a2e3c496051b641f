"""A run that has passed its checks, with all that it needs to start."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.data.examples import Examples
from megaflow.data.files import files_checksum
from megaflow.data.prompts import Prompts
from megaflow.engines.sglang.settings import EngineSettings
from megaflow.errors import refuse
from megaflow.models.hub import Model
from megaflow.models.tokenizer import stop_tokens
from megaflow.preflight.flow import Flow
from megaflow.preflight.host_needs import HostNeed, needs_by_pool
from megaflow.preflight.placement import Placement
from megaflow.preflight.review import review
from megaflow.rewards.function import RewardFunction
from megaflow.roles.specs import RoleSpec
from megaflow.tracking.console import notice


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
    train_checksum: str  # of the files
    validation: Prompts | Examples | None
    supervised: Examples | None
    longest: int  # of any prompt with its response
    host_needs: dict[str, list[HostNeed]]  # by pool and node, for a run on GPUs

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
        data = self.config.data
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


def prepare(config: Config, faults: Iterable[str] = (), notes: Iterable[str] = ()) -> Setup:
    """Check a config, or refuse it. The `faults` and `notes` are those of reading it."""
    found = review(config, faults)
    refuse(found.faults)
    for line in *notes, *found.notes:
        notice(line)
    config = found.config
    assert found.flow and found.placement and found.inputs and found.budget
    return Setup(
        config=config,
        flow=found.flow,
        roles=found.roles,
        placement=found.placement,
        models=found.models,
        tokenizers=found.tokenizers,
        rules=found.rules,
        metrics=found.metrics,
        train=found.inputs.train,
        train_checksum=files_checksum("data.train_files", config.data.train_files),
        validation=found.inputs.validation,
        supervised=found.inputs.supervised,
        longest=found.inputs.longest(config),
        host_needs=needs_by_pool(found.budget) if config.trainer.device == "cuda" else {},
    )

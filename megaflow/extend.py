"""All that a flow, estimator, loss, metric, worker or agent may import, be it yours or built in.

The names that `docs/extending.md` shows stay stable between releases.
"""

from megaflow.agents.task import EpisodeLimit
from megaflow.agents.tools.kinds import function_tool
from megaflow.agents.tools.verl import BaseTool, ToolResponse
from megaflow.algorithms.advantages import COMPARE_WITHIN_GROUPS, estimate_advantages, estimator_of
from megaflow.algorithms.aggregation import Shares
from megaflow.algorithms.failures import FAILURE, INFRASTRUCTURE
from megaflow.algorithms.kl import TokenRewards
from megaflow.algorithms.supervised import bradley_terry_loss, dpo_loss, kto_loss, likelihood_loss, log_ratios
from megaflow.algorithms.surrogates import surrogate_of
from megaflow.batch import ROUTES, Batch, Ragged
from megaflow.cluster.group import Collect, Dispatch, Worker, remote
from megaflow.config.schema import Config
from megaflow.config.schema.algorithm import AlgorithmConfig, SafeRLHFConfig
from megaflow.data.examples import mismatched
from megaflow.errors import InfrastructureError, PolicyError, UserError
from megaflow.futures import when_done
from megaflow.preflight.flow import flow
from megaflow.roles.specs import ACTOR, CRITIC, REFERENCE, ROLLOUT, FrozenModel, RoleSpec, Workers
from megaflow.run.loop import Run, sample
from megaflow.sampling.messages import Sampling

__all__ = [
    "ACTOR",
    "COMPARE_WITHIN_GROUPS",
    "CRITIC",
    "FAILURE",
    "INFRASTRUCTURE",
    "REFERENCE",
    "ROLLOUT",
    "ROUTES",
    "AlgorithmConfig",
    "BaseTool",
    "Batch",
    "Collect",
    "Config",
    "Dispatch",
    "EpisodeLimit",
    "FrozenModel",
    "InfrastructureError",
    "PolicyError",
    "Ragged",
    "RoleSpec",
    "Run",
    "SafeRLHFConfig",
    "Sampling",
    "Shares",
    "TokenRewards",
    "ToolResponse",
    "UserError",
    "Worker",
    "Workers",
    "bradley_terry_loss",
    "dpo_loss",
    "estimate_advantages",
    "estimator_of",
    "flow",
    "function_tool",
    "kto_loss",
    "likelihood_loss",
    "log_ratios",
    "mismatched",
    "remote",
    "sample",
    "surrogate_of",
    "when_done",
]

"""All that a flow, estimator, loss, metric, worker or agent in your own file may import. See `docs/extending.md`."""

from megaflow.agents.task import EpisodeLimit
from megaflow.agents.tools.kinds import function_tool
from megaflow.agents.tools.verl import BaseTool, ToolResponse
from megaflow.algorithms.advantages import estimate_advantages
from megaflow.algorithms.kl import TokenRewards
from megaflow.batch import Batch, Ragged
from megaflow.cluster.dispatch import Collect, Dispatch, remote
from megaflow.cluster.group import Worker
from megaflow.errors import InfrastructureError, PolicyError
from megaflow.preflight.flow import flow
from megaflow.roles.specs import ACTOR, CRITIC, REFERENCE, ROLLOUT, FrozenModel, Workers
from megaflow.run.loop import Run, sample

__all__ = [
    "ACTOR",
    "CRITIC",
    "REFERENCE",
    "ROLLOUT",
    "BaseTool",
    "Batch",
    "Collect",
    "Dispatch",
    "EpisodeLimit",
    "FrozenModel",
    "InfrastructureError",
    "PolicyError",
    "Ragged",
    "Run",
    "TokenRewards",
    "ToolResponse",
    "Worker",
    "Workers",
    "estimate_advantages",
    "flow",
    "function_tool",
    "remote",
    "sample",
]

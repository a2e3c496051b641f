"""Start Ray, reserve the pools, and bring up the models on them. Every command that needs a model starts here."""

import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from megaflow.cluster.group import WorkerSettings
from megaflow.cluster.pools import Pools
from megaflow.cluster.role import Deployment, Metrics, Role
from megaflow.cluster.session import is_embedded, ray_session
from megaflow.config.load import Overrides, load_config
from megaflow.errors import RunError, UserError, refuse
from megaflow.futures import results
from megaflow.inference.client import Sampler
from megaflow.inference.judge import Judge
from megaflow.preflight.cluster_plan import ClusterPlan, plan_clients
from megaflow.preflight.decisions import max_logprob_gap
from megaflow.preflight.judge import judge_settings
from megaflow.preflight.memory.host_needs import HostNeed, host_findings
from megaflow.preflight.models import folders_of
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.custom import CustomRole
from megaflow.roles.megatron import MegatronRole, TrainedRole
from megaflow.roles.rollout import Rollout
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, RoleSpec, ScoringModel, TrainedModel, Workers
from megaflow.sampling.settings import nccl_environment
from megaflow.tracking.console import notice
from megaflow.trainer.client import Trainer


def check_nodes(plan: ClusterPlan, pools: Pools) -> None:
    """Refuse nodes that cannot see the run folder or a model, or that have too little memory."""
    if plan.run_folder:
        _require_run_folder(plan.run_folder, pools)
    for folder in folders_of(plan.models):
        pools.require_model(folder)
    _require_host_memory(plan, pools)


def _require_run_folder(folder: Path, pools: Pools) -> None:
    """It takes a new file, as a node may have its own folder of that name."""
    if "working_dir_files" in folder.parts:
        notice("the run folder is inside the Ray job's temporary folder; set an absolute trainer.default_local_dir")
    with tempfile.NamedTemporaryFile(prefix=".probe-", dir=folder) as probe:
        if nodes := pools.nodes_without(Path(probe.name)):
            raise UserError(
                f"the run folder {folder} cannot be seen from {', '.join(nodes)}; "
                "set trainer.default_local_dir to a path on a file system that every node shares"
            )


def _require_host_memory(plan: ClusterPlan, pools: Pools) -> None:
    needs: dict[tuple[str, int], list[HostNeed]] = defaultdict(list)
    for pool, pool_needs in plan.host_needs.items():
        for node, need in zip(pools[pool].nodes, pool_needs, strict=True):
            needs[node.name, node.memory].append(need)
    findings = [
        host_findings(plan.config, HostNeed.of_all(parts), memory, f"the node {name}")
        for (name, memory), parts in needs.items()
    ]
    # The nodes are mostly alike, so one line stands for all.
    refuse([fault for faults, _ in findings for fault in faults][:1])
    for warning in [warning for _, warnings in findings for warning in warnings][:1]:
        notice(warning)


class Cluster:
    """A sampler and a trainer of one model, on the devices that the config gives them. See `docs/python.md`.

    `config` has keys as the command line takes them, such as `{"model.path": ...}`, over those of any `recipe`. The
    models start in the background, and the first use waits for them. `close`, or the end of a `with` block, ends every
    process. The commands pass a plan in place of keys, and get the roles that it lists.
    """

    def __init__(self, config: Overrides | ClusterPlan = (), recipe: str | None = None) -> None:
        self.plan = plan = config if isinstance(config, ClusterPlan) else plan_clients(load_config(recipe, config))
        self.config = plan.config
        self.roles: dict[str, Any] = {}
        self._is_up = False
        self._has_stopped = False
        with ExitStack() as stack:
            self.deployment = stack.enter_context(_deployed(plan))
            self._starting = self._start_roles(stack)
            self._closing = stack.pop_all()

    @property
    def sampler(self) -> Sampler:
        self.wait_until_up()
        return self.roles["rollout"]

    @property
    def trainer(self) -> Trainer:
        self.wait_until_up()
        return self.roles["actor"]

    @property
    def tokenizer(self) -> Any:
        """Return the model's tokenizer, with any chat template that the config gives it."""
        return self.plan.tokenizers["actor"]

    def sync_weights(self) -> Future[Metrics]:
        """Send the trainer's weights to the sampler, once the calls that were made before this one have run."""
        self.trainer.require_open()
        return self.trainer.failed_calls.watch(self.sampler.load_weights(self.trainer))

    def wait_until_up(self) -> None:
        """Wait for the models, give the sampler its first weights, and check that it samples from those."""
        if self._is_up:
            return
        results(self._starting)
        if sampler := self.roles.get("rollout"):
            self._prepare(sampler, self.roles.get("actor"))
        self._is_up = True

    def stop(self) -> None:
        """Wait for the calls that are queued, and then have the workers shut their engines down."""
        if not self._has_stopped:
            self._has_stopped = True
            results([role.stop() for role in self.roles.values()])

    def close(self) -> None:
        """Wait for the calls that are queued, and end every process. It may be called more than once.

        It raises the failure of a call to the trainer whose future nobody has read.
        """
        with self._closing:
            if not self._is_up or self._has_stopped:
                return
            results([role.pool.queue.submit(lambda: None) for role in self.roles.values()])
            # After a failure, some ranks may wait for ever on the one that failed, and would not answer.
            self._has_stopped = any(role.has_failed_call for role in self.roles.values())
            self.stop()
            if "actor" in self.roles and (failure := self.trainer.failed_calls.unseen):
                raise failure

    def __enter__(self) -> Self:
        with ExitStack() as unless_up:
            unless_up.push(self)
            self.wait_until_up()
            unless_up.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.close()
        else:
            self._has_stopped = True
            self._closing.__exit__(kind, error, traceback)

    def _start_roles(self, stack: ExitStack) -> list[Future[Any]]:
        """Begin to start the roles, and return what has to be done before they are up."""
        plan = self.plan
        # SGLang takes its memory last, so that it sizes its cache by what the others leave free.
        for name, spec in plan.roles.items():
            if not isinstance(spec, Engines | JudgeEngines):
                self.roles[name] = self._start_model(spec)
        trained = [role for role in self.roles.values() if isinstance(role, TrainedRole)]
        optimizers = [role.resume_optimizer() for role in trained if plan.resumed]
        for name, spec in plan.roles.items():
            if isinstance(spec, JudgeEngines):
                tokenizer = plan.tokenizers[name]
                settings = judge_settings(plan.config, plan.models[name], tokenizer)
                judge = Judge(self.deployment, settings, tokenizer, max_logprob_gap(plan.config, settings.dtype))
                self.roles[name] = stack.enter_context(closing(judge))
        if plan.engine:
            settings = replace(plan.engine, first_step=plan.resumed.step) if plan.resumed else plan.engine
            self.roles["rollout"] = Rollout(self.deployment, settings)
        return [role.started for role in self.roles.values()] + optimizers

    def _start_model(self, spec: RoleSpec) -> Role:
        plan = self.plan
        config = plan.config
        if isinstance(spec, Workers):
            return CustomRole(spec, self.deployment)
        assert isinstance(spec, FrozenModel)
        model = plan.models[spec.name]
        if isinstance(spec, ScoringModel):
            return Classifier(spec, self.deployment, config, model, plan.tokenizers)
        if not isinstance(spec, TrainedModel):  # also after a resume, a reference is the model that the run began with
            return MegatronRole(spec, self.deployment, config, model)
        if plan.resumed:
            model = model.resumed_from(plan.resumed.folder / spec.name)
        if spec.section != "actor":
            return Critic(spec, self.deployment, config, model)
        teachers = []
        if spec.name == "actor" and config.distillation.distillation_loss.is_exact:  # it needs their heads
            teachers = [plan.models[name] for name in config.distillation.teacher_names if name in plan.models]
        return Actor(spec, self.deployment, config, model, teachers)

    def _prepare(self, sampler: Sampler, trainer: Trainer | None) -> None:
        if sampler.settings.takes_stop_strings:
            sampler.use_tokenizer(self.tokenizer).result()
        if trainer:
            sampler.load_weights(trainer).result()
        if sampler.settings.config.enable_rollout_routing_replay:
            sampler.check_routes().result()
        if limit := self.config.trainer.max_logprob_gap:
            sampler.check_paths(limit, trainer)


@contextmanager
def _deployed(plan: ClusterPlan) -> Iterator[Deployment]:
    config = plan.config
    placement = plan.placement
    device = config.trainer.device
    with (
        _log_folder(plan.logs) as logs,
        ray_session(),
        closing(Pools(placement.pools, device, config.placement.timeout_s)) as pools,
        pools.keeping_rays_logs(logs / "ray" / time.strftime("%Y-%m-%d_%H-%M-%S")),
    ):
        if not is_embedded():
            check_nodes(plan, pools)
        settings = WorkerSettings(device, _environment(plan), logs, config.trainer.call_timeout_s)
        yield Deployment(pools, placement.pool_of_role, settings, getattr(torch, config.model.dtype))


@contextmanager
def _log_folder(given: Path | None) -> Iterator[Path]:
    if given:
        yield given
        return
    folder = Path(tempfile.mkdtemp(prefix="megaflow-logs-"))
    has_failed = False
    try:
        yield folder
    except RunError:
        has_failed = True  # its message names a log
        raise
    finally:
        if not has_failed:
            shutil.rmtree(folder, ignore_errors=True)


def _environment(plan: ClusterPlan) -> dict[str, str]:
    """Return the variables that every worker gets."""
    environment = _as_text(plan.variables)
    pool_of_role = plan.placement.pool_of_role
    if plan.engine and pool_of_role.get("actor") not in (None, pool_of_role["rollout"]):
        environment |= nccl_environment(plan.config.rollout)
    return environment


def _as_text(variables: Mapping[str, Any]) -> dict[str, str]:
    given = {name: value for name, value in variables.items() if value is not None}
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in given.items()}

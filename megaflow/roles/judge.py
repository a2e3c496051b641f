"""The judge: SGLang replicas of a fixed model, which reward functions call while responses are scored."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from megaflow.batch import Batch
from megaflow.cluster.pools import Residence
from megaflow.config.schema.judge import JUDGE_ROLE
from megaflow.engines.sglang.settings import EngineSettings
from megaflow.models.chat.renderer import Renderer
from megaflow.rewards.scoring import Cohort
from megaflow.roles.fleet import Fleet
from megaflow.roles.judge_server import JudgeServer
from megaflow.roles.reward import Reward
from megaflow.roles.role import Deployment, Role, when_done
from megaflow.roles.rollout_worker import RolloutWorker
from megaflow.roles.sampler_check import check_paths
from megaflow.tracking.console import notice


class Judge(Role):
    """Whoever makes one has to `close` it."""

    def __init__(
        self, deployment: Deployment, settings: EngineSettings, tokenizer: Any, max_logprob_gap: float
    ) -> None:
        size = settings.config.replica_size
        super().__init__(JUDGE_ROLE, RolloutWorker, deployment, span=size)
        self.tokenizer = tokenizer
        self._settings = replace(settings, replicas=self.pool.size // size)
        self._fleet = Fleet(self.group, self._settings, self.has_own_pool)
        host = ray.util.get_node_ip_address()  # the driver's, as the cluster reaches it
        self._server = JudgeServer(self._fleet.generator, Renderer(tokenizer, {}), self._settings, host)
        self.address = self._server.address
        self._has_noticed_refusal = False
        self.started = self.submit("start", Residence.ALL, partial(self._start, max_logprob_gap))

    def reside(self, residence: Residence) -> None:
        is_here = residence is Residence.ALL
        if not is_here:
            self._server.set_open(False)
            self._fleet.generator.wait_until_idle()
        if self._settings.config.free_cache_engine:
            self._fleet.call(RolloutWorker.reside, is_here, is_here)
        self._server.set_open(is_here)

    def check(self) -> None:
        """Raise if the replicas have failed, and tell of a refusal. A reward function may have hidden either."""
        self._fleet.generator.check()
        if self._server.first_refusal and not self._has_noticed_refusal:
            self._has_noticed_refusal = True
            notice(f"the judge has refused a request: {self._server.first_refusal}")

    def close(self) -> None:
        self._server.stop()

    def _start(self, max_logprob_gap: float) -> None:
        self._fleet.start()
        check_paths(self.name, self.group.call(RolloutWorker.probe).result(), max_logprob_gap)
        self._fleet.use_tokenizer(self.tokenizer)


class JudgedReward:
    """A rule that calls the judge. It scores as a `Reward` does, but on a shared pool it waits for the judge's turn."""

    def __init__(self, rule: Reward, judge: Judge) -> None:
        self._rule = rule
        self._judge = judge
        self.scores_groups = rule.scores_groups and judge.has_own_pool

    def score(self, source: Batch | Future[Batch], phase: str | None = None) -> Future[Batch]:
        return self._with_judge(partial(self._rule.score, source, phase))

    def score_group(self, group: Batch, cohort: Cohort) -> Future[Batch]:
        return self._with_judge(partial(self._rule.score_group, group, cohort))

    def _with_judge(self, begin: Callable[[], Future[Batch]]) -> Future[Batch]:
        def score() -> Batch:
            try:
                return begin().result()
            finally:
                self._judge.check()

        return when_done(score) if self._judge.has_own_pool else self._judge.submit(JUDGE_ROLE, Residence.ALL, score)

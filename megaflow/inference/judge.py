"""The judge: SGLang replicas of a fixed model, which reward functions call while responses are scored."""

from dataclasses import replace
from functools import partial
from typing import Any

import ray

from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Deployment, Role
from megaflow.config.schema.reward import JUDGE_ROLE
from megaflow.inference.fleet import Fleet
from megaflow.inference.judge_server import JudgeServer
from megaflow.inference.path_check import check_paths
from megaflow.inference.worker import RolloutWorker
from megaflow.models.chat.renderer import Renderer
from megaflow.sampling.settings import EngineSettings
from megaflow.tracking.console import notice


class Judge(Role):
    """The replicas, behind an OpenAI-compatible server on the driver. `close` stops that server."""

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
        if self._server.refusals and not self._has_noticed_refusal:
            self._has_noticed_refusal = True
            notice(f"judge: {self._server.refusals[0]}")

    def close(self) -> None:
        self._server.stop()

    def _start(self, max_logprob_gap: float) -> None:
        self._fleet.start()
        check_paths(self.name, self.group.call(RolloutWorker.probe).result(), max_logprob_gap)
        self._fleet.use_tokenizer(self.tokenizer)

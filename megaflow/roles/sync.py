"""The driver's part of a weight sync: it steps the trainer's ranks and the engines through the plan's rounds."""

from megaflow.cluster.group import WorkerGroup, gather
from megaflow.roles.megatron import MegatronRole
from megaflow.roles.role import Metrics
from megaflow.roles.rollout_worker import RolloutWorker
from megaflow.roles.trainer_worker import TrainerWorker
from megaflow.weights.plan import Plan


class WeightSync:
    def __init__(self, source: MegatronRole, engines: WorkerGroup, plan: Plan, ranks: list[int]) -> None:
        """`ranks` has the pool's rank of each of the plan's engine ranks."""
        self._trainers = source.group
        self._engines = engines
        self.plan = plan
        # On a shared pool the trainer's own ranks carry everything: NCCL takes no device twice in one communicator.
        url = None if plan.shared else source.group.call(TrainerWorker.open_rendezvous, [0]).result()[0]
        sent, _ = gather(
            source.group.call(TrainerWorker.connect, plan, url),
            engines.call(RolloutWorker.connect, plan, url, source.deployment.dtype, ranks),
        )
        received = int(plan.traffic()[1].sum()) * source.deployment.dtype.itemsize
        self._metrics: Metrics = {"perf/sync_bytes_sent": sum(sent), "perf/sync_bytes_received": received}

    def run(self, version: int) -> Metrics:
        """Send the weights. Once the engines have all of them, they report `version` with each response."""
        trainers = self._trainers
        engines = self._engines
        rounds = range(len(self.plan.rounds))
        engines.call(RolloutWorker.begin_sync, trainers.call(TrainerWorker.begin_sync).result()).result()
        # On a shared pool the engines read one round from the inbox while the trainers exchange the next.
        lag = int(self.plan.shared)
        for tick in range(len(rounds) + lag):
            exchange = [trainers.call(TrainerWorker.exchange, tick)] if tick in rounds else []
            load = [engines.call(RolloutWorker.load, tick - lag)] if tick - lag in rounds else []
            gather(*exchange, *load)
        engines.call(RolloutWorker.end_sync, version).result()
        trainers.call(TrainerWorker.end_sync).result()
        return self._metrics

"""The driver's part of a weight sync: it steps the trainer's ranks and the engines through the plan's rounds."""

from collections import defaultdict
from dataclasses import replace

import torch

from megaflow.cluster.group import WorkerGroup, gather
from megaflow.cluster.role import Metrics
from megaflow.inference.worker import RolloutWorker
from megaflow.trainer.client import Trainer
from megaflow.trainer.worker import TrainerWorker
from megaflow.weights.layout import RolloutLayout
from megaflow.weights.plan import Plan


class WeightSync:
    """The weights travel to each device once, into an inbox from which all replicas on that device read them.

    On a shared pool the inbox is that of the trainer's rank. Otherwise it is that of the device's first replica.
    """

    def __init__(
        self,
        source: Trainer,
        engines: WorkerGroup,
        layout: RolloutLayout,
        replicas: list[int],
        is_shared: bool,
        bucket: int,
    ) -> None:
        """Connect the source to those of the engines' `replicas` that are given. `bucket` is in elements."""
        by_first_rank: dict[int, list[int]] = defaultdict(list)
        for replica in replicas:
            by_first_rank[replica % layout.replicas * layout.tp].append(replica)
        on_device = [by_first_rank[rank - rank % layout.tp] for rank in range(layout.world)]
        # On a shared pool each device is served by the trainer's rank there, so none can be left out.
        ranks = [rank for rank in range(layout.world) if is_shared or on_device[rank]]
        self.plan = Plan(source.model.spec, source.layout, replace(layout, world=len(ranks)), is_shared, bucket)

        # The first replica of each device, then the second of each, and so on.
        tiers = [
            engines.only([own[tier] for own in on_device[:: layout.tp] if tier < len(own)])
            for tier in range(max(map(len, on_device)))
        ]
        self._trainers = source.group
        self._receivers = [] if is_shared else tiers[:1]
        self._readers = tiers if is_shared else tiers[1:]
        self._readers_by_rank = [len(on_device[rank]) - len(self._receivers) for rank in ranks]
        dtype = source.deployment.dtype
        sent = self._connect(ranks, dtype)
        received = int(self.plan.traffic()[1] @ [len(on_device[rank]) for rank in ranks]) * dtype.itemsize
        self._metrics: Metrics = {"perf/sync_bytes_sent": sent, "perf/sync_bytes_received": received}

    def run(self, version: int) -> Metrics:
        """Send the weights. Once the engines have all of them, they report `version` with each response."""
        self._begin()
        rounds = range(len(self.plan.rounds))
        # Readers take one round from the inbox while the next arrives in its other half.
        for tick in range(len(rounds) + 1):
            calls = []
            if tick in rounds:
                calls.append(self._trainers.call(TrainerWorker.exchange, tick))
                calls += [engines.call(RolloutWorker.load, tick) for engines in self._receivers]
            if tick - 1 in rounds:
                calls += [engines.call(RolloutWorker.load, tick - 1) for engines in self._readers]
            gather(*calls)
        for tiers in self._readers, self._receivers:  # an inbox is freed only once its readers have closed it
            gather(*(engines.call(RolloutWorker.end_sync, version) for engines in tiers))
        self._trainers.call(TrainerWorker.end_sync).result()
        return self._metrics

    def _connect(self, ranks: list[int], dtype: torch.dtype) -> int:
        """Link the trainer's ranks and the receivers, and return the bytes that a sync sends between devices.

        NCCL takes no device twice in one communicator, so the readers stay outside.
        """
        plan = self.plan
        url = None if plan.shared else self._trainers.call(TrainerWorker.open_rendezvous, [0]).result()[0]
        sent, *_ = gather(
            self._trainers.call(TrainerWorker.connect, plan, url),
            *(engines.call(RolloutWorker.connect, plan, url, dtype, ranks) for engines in self._receivers),
            *(engines.call(RolloutWorker.connect, plan, None, dtype, ranks) for engines in self._readers),
        )
        return sum(sent)

    def _begin(self) -> None:
        """Have the inboxes made, and give each reader a handle of the one on its device."""
        readers = self._readers_by_rank
        if self.plan.shared:
            handles = self._trainers.call(TrainerWorker.begin_sync, readers).result()
        else:
            self._trainers.call(TrainerWorker.begin_sync, [0] * self.plan.trainer.world).result()
            handles = self._receivers[0].call(RolloutWorker.open_inbox, readers).result()
        gather(*(engines.call(RolloutWorker.read_inbox, handles, tier) for tier, engines in enumerate(self._readers)))

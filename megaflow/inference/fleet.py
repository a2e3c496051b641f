"""The rollout's replicas as processes: starting them, calling those that are up, and replacing those that are lost."""

from concurrent.futures import Future
from typing import Any

import ray

from megaflow.cluster.group import Call, Replicas, WorkerGroup
from megaflow.engines.sglang.gate import Gate
from megaflow.errors import RunError, UserError
from megaflow.futures import results, when_done
from megaflow.inference.generator import Generator
from megaflow.inference.worker import RolloutWorker, replica_of
from megaflow.sampling.settings import EngineSettings
from megaflow.tracking.console import notice, say


class Fleet:
    """SGLang's processes start when the fleet is made, but take their devices' memory only in `start`.

    Only a run that samples ahead outlives a replica. On a pool of its own, the replacement starts at once.
    """

    def __init__(self, group: WorkerGroup, settings: EngineSettings, has_own_pool: bool) -> None:
        leaders = [place.index for place in group.places if place.first_rank % settings.config.replica_size == 0]
        group.replicas = Replicas([replica_of(place, settings) for place in group.places], leaders)
        on_loss = self._on_loss if settings.samples_ahead else None
        self.generator = Generator(group, settings.config.max_num_seqs, on_loss)
        self.up = list(range(settings.replicas))  # a new list whenever it changes
        self.losses = 0
        self._group = group
        self._settings = settings
        self._has_own_pool = has_own_pool
        self._tokenizer: Any = None
        self._replacements: dict[int, Future[None] | None] = {}  # None until one has been begun
        self._gate = Gate(ray.util.get_node_ip_address())
        self._launched = when_done(self._launch, self.up)

    @property
    def needs_the_pool(self) -> bool:
        """Say whether a replacement is waiting for the other roles to leave its devices."""
        return None in list(self._replacements.values())

    def start(self) -> None:
        if self._settings.device_type == "cuda":
            say(f"the {self._group.name} is starting SGLang and capturing its graphs")
        self._gate.open()
        self._finish_start(self.up, self._launched.result())

    def use_tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.call(RolloutWorker.use_tokenizer, tokenizer)

    def call(self, method: Any, *arguments: Any) -> None:
        """Call each replica that is up."""
        calls = {replica: self._group.call(method, *arguments, replica=replica) for replica in self.up}
        for replica, call in calls.items():
            try:
                call.result()
            except RunError as error:
                self.generator.lose(replica, error)

    def wait_for_replacements(self) -> None:
        """Start those that have not been begun, and wait until all are up."""
        for replica, replacement in list(self._replacements.items()):
            self._replacements[replica] = replacement or when_done(self._replace, replica)
        results([replacement for replacement in list(self._replacements.values()) if replacement])
        self.take_in_replacements()

    def take_in_replacements(self) -> None:
        """Count the replacements that have started as up. They get no request until they have had a sync."""
        for replica, replacement in list(self._replacements.items()):
            if replacement and replacement.done():
                replacement.result()
                del self._replacements[replica]
                with self.generator.lock:
                    self.up = sorted([*self.up, replica])
                notice(f"rollout replica {replica} has been replaced")

    def _on_loss(self, replica: int, error: RunError) -> None:
        if self._group.members[0].pool.is_closed:
            raise error
        if replica not in self.up:
            return
        notice(f"rollout replica {replica} is lost, so it is replaced and its requests start again: {error}")
        self.up = [other for other in self.up if other != replica]
        self.losses += 1
        self._group.only([replica]).kill()
        self._replacements[replica] = when_done(self._replace, replica) if self._has_own_pool else None

    def _replace(self, replica: int) -> None:
        self._group.respawn(replica)
        self._finish_start([replica], self._launch([replica]))
        if self._tokenizer is not None:
            self._group.call(RolloutWorker.use_tokenizer, self._tokenizer, replica=replica).result()

    def _launch(self, replicas: list[int]) -> Call:
        """Begin to start some replicas. The call ends once they are through the gate and have their graphs."""
        workers = self._group.only(replicas)
        leaders = workers.replicas.output_workers
        workers.wait_until_up()
        urls = workers.call(RolloutWorker.open_rendezvous, [workers.places[each].index for each in leaders]).result()
        rendezvous = {replica: urls[leader] for replica, leader in zip(replicas, leaders, strict=True)}
        return workers.call(RolloutWorker.start, self._settings, rendezvous, self._gate.url)

    def _finish_start(self, replicas: list[int], start: Call) -> None:
        start.result()
        workers = self._group.only(replicas)
        self._require_room(min(workers.call(RolloutWorker.longest_sequence).result()))
        if self._settings.device_type == "cuda":
            workers.call(RolloutWorker.warm_up).result()

    def _require_room(self, longest_sequence: int) -> None:
        role = self._group.name
        if longest_sequence < self._settings.max_length:
            fewer = f"lower {role}.replicas_per_gpu, " if self._settings.config.replicas_per_device > 1 else ""
            raise UserError(
                f"the {role}'s cache holds a sequence of {max(longest_sequence, 0)} tokens, and a prompt with its "
                f"response may have {self._settings.max_length}, so responses would be cut short. Raise "
                f"{role}.gpu_memory_utilization or {role}.tensor_model_parallel_size, raise or remove any "
                f"{role}.engine_kwargs.sglang.max_total_tokens, {fewer}or allow fewer tokens"
            )

"""The reference of a LoRA run, which is the actor with its adapters off."""

from concurrent.futures import Future

from megaflow.batch import Batch
from megaflow.roles.megatron import MegatronRole


class BaseOfActor:
    """It has no workers and no memory of its own. Its passes are queued on the actor's."""

    name = "ref"

    def __init__(self, actor: MegatronRole) -> None:
        self._actor = actor

    def log_probs(self, batch: Batch) -> Future[Batch]:
        return self._actor.base_log_probs(batch, self.name)

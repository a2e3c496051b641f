"""Hold a role's schedulers back from their devices' memory until the driver lets them have it, and divide it."""

from datetime import timedelta

import torch

from megaflow.weights.rendezvous import Rendezvous, join

_OPEN = "open"
_LONGEST_WAIT = timedelta(days=7)  # the roles that start first have deadlines of their own
_GIB = 2**30


class Gate:
    """The driver's side. Schedulers import SGLang and connect while other roles start, and then wait at `url`."""

    def __init__(self, host: str) -> None:
        self._rendezvous = Rendezvous(host)
        self.url = self._rendezvous.url

    def open(self) -> None:
        join(self.url).set(_OPEN, "1")


def wait_at_gate(url: str, shared_gpu: str) -> None:
    """Make this scheduler wait before it loads its model. `shared_gpu` names its GPU, if other replicas are on it.

    SGLang's cache gets `mem_fraction_static` of what was free before the model was loaded, less all that has been
    taken since, by any process. Replicas that start together would be charged for one another's memory. So on a shared
    GPU all of them, and later their replacements, go by what the first found free, and each counts only its own.
    """
    from sglang.srt.distributed import bootstrap
    from sglang.srt.mem_cache import kv_cache_configurator

    measure = bootstrap.measure_pre_model_load_memory

    def wait_and_measure(**options: object) -> float:
        store = join(url)
        store.wait([_OPEN], _LONGEST_WAIT)
        free_gib = measure(**options)
        if not shared_gpu:
            return free_gib
        free_gib = float(store.compare_set(f"free on {shared_gpu}", "", str(free_gib)))
        kv_cache_configurator.get_available_gpu_memory = lambda *arguments, **options: free_gib - _own_gib()
        return free_gib

    bootstrap.measure_pre_model_load_memory = wait_and_measure


def _own_gib() -> float:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / _GIB

"""Usage: python crowded_replica.py MODEL REPLICAS FREE_GIB

Starts a GPU's replicas one after another, and prints the tokens that each one's cache holds. Each process has the null
GPU's whole memory, so here a resident trainer and the other replica are played by the free memory that SGLang is told.
"""

import os
import sys

import torch

from megaflow.cluster.shell import Place
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.engines.sglang.gate import Gate
from megaflow.inference.worker import RolloutWorker
from megaflow.internals.sglang import cache_capacity
from megaflow.models.hub import Model
from megaflow.sampling.settings import EngineSettings

GIB = 2**30


def free_memory(device=None):
    """Once this process has weights, or at a later start, any other replica has taken 12 GiB."""
    is_crowded = torch.cuda.memory_allocated() > 2**20 or os.environ["IS_LATE"] == "True"
    taken = 12 if is_crowded and int(sys.argv[2]) > 1 else 0
    return (int(sys.argv[3]) - taken) * GIB, 80 * GIB


def main(folder, replicas):
    arguments = {"sglang": {"disable_cuda_graph": True}}
    config = RolloutConfig(replicas_per_gpu=replicas, gpu_memory_utilization=0.6, engine_kwargs=arguments)
    settings = EngineSettings(Model.find(folder), config, torch.bfloat16, "cuda", 16, 8, (2,), 0, replicas=replicas)
    gate = Gate("127.0.0.1")
    gate.open()
    for tier in range(replicas):
        os.environ["IS_LATE"] = str(tier > 0)
        worker = RolloutWorker(Place(tier, 0, 0, 1, "cuda", "127.0.0.1", 1, tier))
        worker.start(settings, {tier: worker.open_rendezvous([tier])}, gate.url)
        print("cache:", cache_capacity(worker.engine.server), flush=True)
        worker.stop()


torch.cuda.mem_get_info = free_memory  # SGLang's processes import this file too
if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

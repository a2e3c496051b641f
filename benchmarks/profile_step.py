"""Where the quickstart's sampling and update spend their time, by PyTorch's profiler, on a CPU.

Run `.venv/bin/python benchmarks/profile_step.py`. Each engine runs alone, without Ray, on the same responses.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from runs import STEADY

from megaflow.batch import Batch
from megaflow.config.load import load_config
from megaflow.cpu.process import use_cores
from megaflow.data.balance import PackLimits
from megaflow.engines.sglang.messages import Request, Response
from megaflow.engines.sglang.settings import Sampling
from megaflow.preflight.setup import prepare
from megaflow.roles.generation import response_columns
from megaflow.weights.rendezvous import Rendezvous

KINDS = {
    "matrix products": ("_linear_pointwise", "aten::mm", "addmm"),
    "packing the weights": ("_reorder_linear_weight",),
    "attention": ("scaled_dot_product", "bmm", "embedding_bag"),
    "Adam": ("adamw",),
    "other tensor operations": ("aten::",),
}


class Profile:
    def begin(self) -> None:
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self._profile.start()
        self._began = time.perf_counter()

    def end(self, phase: str) -> None:
        whole, seconds = time.perf_counter() - self._began, Counter[str]()
        self._profile.stop()
        for event in self._profile.key_averages():
            if kind := next((kind for kind, words in KINDS.items() if any(w in event.key for w in words)), None):
                seconds[kind] += event.self_cpu_time_total / 1e6
        seconds["Python"] = whole - seconds.total()
        shares = ", ".join(f"{kind} {taken / whole:.0%}" for kind, taken in seconds.most_common())
        print(f"{phase}, {whole:.1f} s: {shares}", flush=True)


def sample() -> tuple[Path, Batch]:
    from megaflow.engines.sglang.replica import Loader, Replica, ReplicaPlace

    setup, profile, rendezvous = prepare(load_config("quickstart", STEADY)), Profile(), Rendezvous("127.0.0.1")
    Loader.begin_profile, Loader.end_profile = profile.begin, profile.end  # the scheduler is forked, and inherits them
    replica_place = ReplicaPlace(0, 0, 1, 0, "127.0.0.1", rendezvous.url, torch.get_num_threads())
    engine, config = Replica(replace(setup.engine, reads_weights=True), replica_place), setup.config
    batch = setup.inputs.train.batch(range(config.data.train_batch_size)).repeat(config.rollout.n)
    sampling = Sampling(config.data.max_response_length)
    requests = {row: Request(prompt.numpy(), sampling, row) for row, prompt in enumerate(batch["prompts"].rows())}
    for is_timed in False, True:
        engine.server.flush_cache()
        if is_timed:
            engine.in_schedulers("begin_profile")
        engine.requests.begin(requests)
        responses: dict[int, Response] = {}
        while len(responses) < len(batch):
            responses |= engine.requests.finished()
    engine.in_schedulers("end_profile", "sampling")
    engine.shutdown()
    return setup.models["actor"].folder, batch.join(response_columns([responses[row] for row in requests]))


def update(model: Path, batch: Batch) -> None:
    from passes import Ours

    use_cores(torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True)
        trainer, profile = Ours(Path(folder), torch.float32, PackLimits(16384)), Profile()
        for is_timed in False, False, True:
            if is_timed:
                profile.begin()
            trainer.backward(batch.tensors())
            trainer.update()
        profile.end("update")


if __name__ == "__main__":
    sampled = sample()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(update, *sampled).result()

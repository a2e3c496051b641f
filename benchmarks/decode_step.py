"""Count the graphs that a replica of Qwen3-1.7B's shape captures, and what one of its decode steps does.

Usage: NULL_GPU_MODE=count launch/null-gpu.sh python benchmarks/decode_step.py [--stock] [--requests N]

With --stock, SGLang keeps its own sampler and its own sizes of graphs. The step runs without a graph, so that its
operators show. An operator's bytes are those of the tensors that it reads and writes.
"""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from null_gpu.counters import counting
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from megaflow.cluster.shell import Place
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.engines.sglang import replica, sampler
from megaflow.engines.sglang.arguments import sampling_parameters
from megaflow.engines.sglang.draw import BLOCK
from megaflow.engines.sglang.loader import Loader
from megaflow.inference.worker import RolloutWorker
from megaflow.models.hub import Model
from megaflow.sampling.messages import Sampling
from megaflow.sampling.settings import EngineSettings

SHAPE = Path(__file__).parents[1] / "tests/planning/shapes/Qwen3-1.7B"
LONGEST = 1224
REPORT: dict[str, Any] = {}  # in the scheduler


class Traffic(TorchDispatchMode):
    """Adds up the bytes of each operator's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **(options or {}))
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name):
            reads_first = name not in ("copy_", "exponential_", "index")  # all of it, that is
            self.add(name, [arguments if reads_first else arguments[1:], result])
        return result

    def add(self, name: str, tensors: Any) -> None:
        self.bytes[name] += sum(each.nbytes for each in tree_leaves(tensors) if isinstance(each, torch.Tensor))


@contextmanager
def counted() -> Iterator[dict[str, Any]]:
    """Yield a mapping that, after the block, holds its launches, its waits and its bytes."""
    run = JITFunction.run

    def counted_run(kernel: Any, *arguments: Any, **options: Any) -> Any:
        tensors = list(arguments)
        if kernel.fn.__name__ == "_draw":  # of each row's logits it reads one block
            tensors[0] = tensors[0][:, :BLOCK]
        traffic.add(kernel.fn.__name__, tensors)
        return run(kernel, *arguments, **options)

    counts: dict[str, Any] = {}
    with patch.object(JITFunction, "run", counted_run), counting() as used, Traffic() as traffic:
        yield counts
    counts |= {"launches": used.launches, "waits": used.waits, "bytes": traffic.bytes}


def watch(loader: Any, requests: int) -> None:
    """Have the scheduler note its graphs, and the parts of a decode step of all the requests."""
    runner = loader._runner
    REPORT["decode graphs"] = len(runner.decode_cuda_graph_runner.capture_bs)
    REPORT["prefill graphs"] = len(runner.prefill_cuda_graph_runner.capture_num_tokens)
    REPORT["page size"] = runner.page_size

    def count_calls(owner: Any, method: str, part: str) -> None:
        original = getattr(owner, method)

        def call(*arguments: Any, **options: Any) -> Any:
            with counted() as counts:
                result = original(*arguments, **options)
            batch = next(each for each in arguments if hasattr(each, "forward_mode"))
            if batch.forward_mode.is_decode() and batch.batch_size == requests:
                REPORT[part] = counts
            return result

        setattr(owner, method, call)

    count_calls(runner.attn_backend, "init_forward_metadata", "page table")
    count_calls(runner.model.model, "forward", "layers")
    count_calls(runner.model.logits_processor, "forward", "head")
    count_calls(runner, "sample", "sampler")


def measure(model: Model, requests: int) -> dict[str, Any]:
    settings = EngineSettings(model, RolloutConfig(n=8), torch.bfloat16, "cuda", LONGEST, requests, (), seed=0)
    worker = RolloutWorker(Place(0, 0, 0, 1, "cuda", "127.0.0.1", 1))
    worker.start(settings, [worker.open_rendezvous([0])])
    engine = worker.engine
    try:
        engine.in_schedulers("use_graphs", False)
        engine.in_schedulers("watch", requests)
        parameters = sampling_parameters(settings, Sampling(8)) | {"ignore_eos": True}
        engine.server.generate(input_ids=[[1, 2]] * requests, sampling_params=parameters, return_logprob=True)
        return engine.in_schedulers("report")
    finally:
        worker.stop()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--requests", type=int, default=512)
    requests = parser.parse_args().requests
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    model = Model.find(str(SHAPE), needs_weights=False)
    report = measure(model, requests)

    logits = requests * model.spec.vocab * 4
    print(f"graphs: {report['decode graphs']} for decoding, {report['prefill graphs']} for prefill")
    print(f"layers: {report['layers']['launches']} launches, {report['layers']['waits']} waits")
    table = report["page table"]
    print(f"page table: {table['launches']} launches, {table['waits']} waits, pages of {report['page size']} token(s)")
    entry_bytes = torch.int32.itemsize / report["page size"]
    cached_bytes = 2 * model.spec.key_value_size * torch.bfloat16.itemsize
    print(f"  a layer reads {entry_bytes:g} bytes of it for each token, beside {cached_bytes:,} of the cache")
    for part in "head", "sampler":
        counts = report[part]
        print(
            f"{part}: {counts['launches']} launches, {counts['waits']} waits, {counts['bytes'].total() / 1e6:,.0f} MB"
        )
        for name, size in counts["bytes"].items():
            if size >= logits / 100:
                print(f"  {name}: {size / logits:.2f} times the logits")


# SGLang's processes import this file too.
Loader.watch = watch
Loader.report = lambda loader: REPORT
sampler.check_draw = lambda like: None  # nothing is computed, so it would fail
if "--stock" in sys.argv:
    sampler.register_sampler = lambda: None
    replica.capture_fewer_graphs = lambda settings: None
if __name__ == "__main__":
    main()

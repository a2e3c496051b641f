"""The driver's calls inside each SGLang scheduler. Above all, they write the trainer's weights into its parameters."""

import base64
import pickle
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor

from megaflow.engines.cores import sharing_cores
from megaflow.engines.sglang.stop_strings import stop_at_strings
from megaflow.models.files import weight_files
from megaflow.tracking.profiler import ProfileOrder, Profiler
from megaflow.weights.handover import Handle
from megaflow.weights.link import Link
from megaflow.weights.plan import Plan
from megaflow.weights.shards import sglang_experts, sglang_pieces
from megaflow.weights.slices import Slices
from megaflow.weights.transfer import Receiver, whole_tensors


def encode_call(method: str, arguments: tuple[Any, ...], reply: Path) -> str:
    """SGLang's RPC carries only plain values. It goes over a Unix socket, between processes of one run.

    It brings nothing back, so the first rank pickles any result into the file `reply`.
    """
    return base64.b64encode(pickle.dumps((method, arguments, reply))).decode()


class Loader:
    def __init__(self) -> None:
        self._profiler = Profiler()
        self._slices: Slices | None = None  # of its parameters, during a direct sync

    def handle(self, scheduler: Any, call: str) -> None:
        """SGLang reports only its first rank's outcome, so every rank raises any rank's error."""
        self._runner = scheduler.tp_worker.model_runner
        self._model = self._runner.model
        self._group = scheduler.tp_group.cpu_group
        failure = None
        try:
            method, arguments, reply = pickle.loads(base64.b64decode(call))
            result = getattr(self, method)(*arguments)
            if result is not None and self._group.rank() == 0:
                reply.write_bytes(pickle.dumps(result))
        except Exception:
            failure = f"TP rank {self._group.rank()}: {traceback.format_exc()}"
        failures = [failure] * self._group.size()
        if len(failures) > 1:
            dist.all_gather_object(failures, failure, self._group)
        if any(failures):
            raise RuntimeError(next(filter(None, failures)))

    def connect(self, plan: Plan, first_rank: int, url: str | None, dtype: torch.dtype) -> None:
        self._plan = plan
        self._rank = first_rank + self._group.rank()
        self._device = next(self._model.parameters()).device
        link = None
        if url is not None:
            ranks = plan.trainer.world + plan.engine.world
            link = Link.connect(url, plan.trainer.world + self._rank, ranks, self._device)
        self._receiver = Receiver(plan, self._rank, link, dtype)

    def answer(self) -> None:
        """Do nothing, which shows that every rank is alive."""

    def use_tokenizer(self, tokenizer: Any) -> None:
        stop_at_strings(tokenizer)

    def use_graphs(self, is_on: bool) -> None:
        """With graphs off, each pass runs as one does that no graph fits."""
        for graphs in self._runner.prefill_cuda_graph_runner, self._runner.decode_cuda_graph_runner:
            for question in "can_run_graph", "can_replay_locally":  # DP groups vote by the second
                if not hasattr(graphs, question):
                    continue
                if is_on:
                    vars(graphs).pop(question, None)  # the class's own method answers again
                else:
                    setattr(graphs, question, lambda *arguments, **options: False)

    def largest_prefill_graph(self) -> int | None:
        """Return its tokens, if any graph has been captured for prefill."""
        return getattr(self._runner.prefill_cuda_graph_runner, "max_num_tokens", None)

    def begin_profile(self, order: ProfileOrder, first_rank: int) -> None:
        self._profiler.begin(order, first_rank + self._group.rank(), next(self._model.parameters()).device)

    def end_profile(self) -> None:
        self._profiler.end()

    def open_inbox(self, readers_by_rank: list[int]) -> list[Handle]:
        """Begin a sync over the link, and return a handle for each other replica on this device."""
        self._begin()
        return self._receiver.open_inbox(readers_by_rank[self._rank])

    def read_inbox(self, handles_by_rank: list[list[Handle]], reader: int) -> None:
        """Begin a sync that another process on this device receives."""
        self._begin()
        self._receiver.read_inbox(handles_by_rank[self._rank][reader])

    def load(self, round_: int) -> None:
        delivery = self._receiver.take(round_)
        if self._slices is None:
            tensors = whole_tensors(self._plan.spec, delivery)
            self._model.load_weights((weight.name, tensor) for weight, tensor in tensors.items())
        else:
            with sharing_cores(self._plan.shared and round_ + 1 < len(self._plan.rounds)):
                for boxes, flat in delivery:
                    self._slices.write(boxes, flat)
        if self._device.type == "cuda":  # the inbox is overwritten once this returns
            torch.cuda.synchronize(self._device)

    def end(self) -> None:
        self._receiver.end()
        self._slices = None

    def verify(self, model: Path) -> None:
        """Raise unless SGLang's own loader makes the same parameters and derived tensors of a small model's files."""
        synced = {name: tensor.clone() for name, tensor in self._tensors()}
        for parameter in self._model.parameters():
            parameter.data.fill_(torch.nan)  # so that one that the files leave out cannot pass
        self._model.load_weights(item for file in weight_files(model) for item in load_file(file).items())
        differing = [name for name, tensor in self._tensors() if not torch.equal(tensor, synced[name])]
        if differing:
            raise ValueError(f"{len(differing)} of SGLang's parameters differ from the trainer's, first {differing[0]}")

    def _begin(self) -> None:
        if self._device.type == "cuda":  # a paused scheduler may have left a forward pass running on its own stream
            torch.cuda.synchronize(self._device)
        self._slices = None if self._plan.engine.whole else self._own_slices()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's parameters, its buffers, and the tensors that its modules keep as plain attributes."""
        yield from ((name, parameter.data) for name, parameter in self._model.named_parameters())
        yield from self._model.named_buffers()
        for prefix, module in self._model.named_modules():
            yield from ((f"{prefix}.{name}", each) for name, each in vars(module).items() if isinstance(each, Tensor))

    def _own_slices(self) -> Slices:
        """Address this rank's parameters. Each sync does so anew, because SGLang may replace one after loading it."""
        spec = self._plan.spec
        layout = self._plan.engine
        rank = self._group.rank()
        parameters = dict(self._model.named_parameters())
        pieces = {kind: sglang_pieces(spec, kind, layout, rank) for kind in spec.kinds}
        experts = sglang_experts(spec, layout, rank)
        slices = Slices()
        unwritten = {n: p.numel() for n, p in parameters.items()}
        for weight in spec.weights():
            if weight.expert is None or weight.expert in experts:
                name = weight.kind.sglang.format(layer=weight.layer)
                parameter = parameters[name].data
                if weight.expert is not None:
                    parameter = parameter[experts.index(weight.expert)]
                slices.add(weight, parameter, pieces[weight.kind])
                rows = sum(piece.stop - piece.start for piece in pieces[weight.kind])
                # No one sends padding or a bias that another rank adds, and released memory comes back as garbage.
                if weight.kind.split == "vocab" or weight.kind.is_added_once:
                    parameter[rows:] = 0
                    rows = len(parameter)
                unwritten[name] -= rows * spec.width(weight.kind)
        if odd := [name for name, left in unwritten.items() if left]:
            advice = "; set rollout.checkpoint_engine.backend=full" if spec.architecture.is_llama_like else ""
            raise LookupError(f"SGLang's {odd[0]} is not laid out as the weight map says{advice}")
        return slices

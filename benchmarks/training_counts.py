"""The FLOPs that a step's training runs, and the bytes that its small kernels move, at real shapes with no GPU.

    NULL_GPU_MODE=count launch/null-gpu.sh python benchmarks/training_counts.py RECIPE [key=value ...] [--kernels N]

One process plays the last stage of the actor, and takes its share of a step: any pass for old log-probs, and the
updates. Products and attention are counted by the shapes that they are given. A small kernel counts the bytes of its
inputs and outputs once each.
"""

import argparse
import json
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import triton
from null_gpu_recipes import GIB, Rank, forward_flops_of, planned_ranks, ragged_share, with_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megaflow.models.flops import Work, training_passes
from megaflow.packing.balance import PackLimits
from megaflow.roles.actor_critic import old_pass_share

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten._grouped_mm}
MOVE_NOTHING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._efficientzerotensor}
MOVE_NOTHING |= {aten._unsafe_view, aten.set_}
GATHERS = {aten.index_select, aten.gather, aten.index, aten.embedding}  # they read only as much as they write
ATTENTION_BACKWARD = 2.5  # over its forward pass, since it computes the logits again


class Counts(TorchDispatchMode):
    """Adds up the FLOPs of products and attention, and the bytes of every other kernel by its name."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **options or {})
        kind = operator.overloadpacket
        if kind in PRODUCTS:
            left, right = [each for each in arguments if torch.is_tensor(each) and each.is_floating_point()][-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
        elif kind in GATHERS:
            self.add_bytes(kind.__name__, [result, result])
        elif kind not in MOVE_NOTHING and not operator.is_view:
            read = arguments[1:] if kind in (aten.copy_, aten.zero_, aten.fill_, aten.new_zeros) else arguments
            self.add_bytes(kind.__name__, [read, result])
        return result

    def add_bytes(self, name: str, tensors: Any) -> None:
        for tensor in tree_leaves(tensors):
            if torch.is_tensor(tensor) and tensor.is_cuda:
                self.bytes[name] += min(tensor.nbytes, tensor.untyped_storage().nbytes())

    def watch_triton(self) -> None:
        launch = triton.JITFunction.run

        def counted(kernel: Any, *arguments: Any, **options: Any) -> Any:
            self.add_bytes(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}", arguments)
            return launch(kernel, *arguments, **options)

        triton.JITFunction.run = counted

    def watch_attention(self) -> None:
        """The lengths that its kernels get are on the device, where nothing can be read, so the segments count."""
        from megaflow.engines.megatron import attention

        over = attention.over

        def counted_over(segments: Any, dtype: Any, device: Any, window: int | None, *others: Any) -> Any:
            attend = over(segments, dtype, device, window, *others)
            pairs = sum(min(each.prefix_length + each.length / 2, window or 1e9) * each.length for each in segments)

            def counted(query: Any, key: Any, value: Any, *rest: Any) -> Any:
                flops = 2 * pairs * query.shape[1] * (query.shape[2] + value.shape[2])
                self.flops += flops
                output = attend(query, key, value, *rest)
                if output.requires_grad:
                    output.register_hook(lambda _: setattr(self, "flops", self.flops + ATTENTION_BACKWARD * flops))
                return output

            return counted

        attention.over = counted_over


def count_step(rank: Rank) -> dict[str, Any]:
    from lone_rank import play_rank

    from megaflow.engines.megatron.engine import Engine

    config = rank.config
    keys = config.actor
    play_rank(rank.stage * rank.layout.stage_size, rank.layout.world)
    engine = Engine(rank.model, keys.megatron, torch.bfloat16, keys.optim)
    limits = PackLimits(rank.role.max_tokens(config), share_prompts=config.model.share_prompts)
    forward_limits = replace(limits, max_tokens=config.rollout.log_prob_max_token_len_per_gpu)
    batches = [ragged_share(rank, seed) for seed in range(config.data.train_batch_size // keys.ppo_mini_batch_size)]
    old_share = old_pass_share(config, keys, keys.router_replay.mode, {"actor": "all"})
    engine.optimizer.resume_at(0)  # as in any later step, Adam's moments exist

    counts = Counts()
    counts.watch_triton()
    counts.watch_attention()
    forwards = []
    updates = []
    with counts:
        for batch in batches[len(batches) - round(old_share * len(batches)) :]:
            engine.infer(batch, forward_limits)
            forwards.append(engine.last_work)
        for batch in batches:
            updates.append(engine.train(*with_loss(rank, batch), limits, keys.optim.lr).work)
    forward = forward_flops_of(rank, Work.total(updates))
    needed = training_passes(rank.model.spec) * forward + forward_flops_of(rank, Work.total(forwards))
    return {
        "tokens": Work.total(updates).tokens,
        "micro_batch_tokens": limits.max_tokens,
        "flops": counts.flops,
        "flops_over_needed": counts.flops / needed,
        "flops_over_a_forward_pass": counts.flops / forward,
        "small_kernels_gib": counts.bytes.total() / GIB,
        "peak_reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "kernels_gib": {name: round(size / GIB, 1) for name, size in counts.bytes.most_common()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--kernels", type=int, default=0, help="list so many of those that move the most")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    ranks = planned_ranks(arguments.recipe, arguments.overrides)
    rank, planned = [(rank, planned) for rank, planned in ranks if rank.role.name == "actor"][-1]
    figures = count_step(rank) | {"planned_gib": planned / GIB}
    figures["kernels_gib"] = dict(list(figures["kernels_gib"].items())[: arguments.kernels])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

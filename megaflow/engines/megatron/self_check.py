"""Hold each fused operation to its plain twin, on the device and with the libraries that will do the training."""

import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaflow.engines.megatron import attention
from megaflow.engines.megatron.kernels import copies, delta_rule, norm, products, qkv, rope, softmax, swiglu, updates
from megaflow.engines.megatron.packing import Segment
from megaflow.engines.megatron.recurrence import Recurrence
from megaflow.errors import RunError
from megaflow.models.spec import ModelSpec
from megaflow.tracking.compiling import note_on_kernels

# The error of a result, over the result's norm.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}

# A sequence, a branch of it, and a branch of that branch.
_TREE = [Segment(np.r_[0:9], 9), Segment(np.r_[0:6, 9:13], 4), Segment(np.r_[0:6, 9:11, 13:20], 7)]
_TUNING_TOKENS = 4096
# FlashAttention-4 gets a sequence of more than one of its tiles, and then more sequences than it counts as few.
_LONG_TREE = [Segment(np.r_[0:150], 150), Segment(np.r_[0:140, 150:170], 20), Segment(np.r_[0:130, 170:175], 5)]
_WIDE_TREE = [Segment(np.r_[0:6], 6), *(Segment(np.r_[0:6, 6 + row], 1) for row in range(attention.FA4_FEW_SEQUENCES))]
_WINDOW = 5

type Operation = Callable[[torch.device], list[Tensor]]


class DeltaRuleShape(NamedTuple):
    """What one rank's delta rule gets in a run. Its kernels are compiled and tuned for the heads and their sizes."""

    heads: int
    key_head_size: int
    value_head_size: int
    tuning_tokens: int

    @classmethod
    def of(cls, spec: ModelSpec, ranks: int) -> "DeltaRuleShape | None":
        """`ranks` is the number that divide a layer's heads among them."""
        if spec.delta is None:
            return None
        tokens = min(_TUNING_TOKENS, spec.max_length)
        return cls(spec.delta.value_heads // ranks, spec.delta.key_head_size, spec.delta.value_head_size, tokens)


@cache
def check_kernels(
    device: torch.device, dtype: torch.dtype, has_grouped_experts: bool, delta: DeltaRuleShape | None = None
) -> None:
    """Run each operation on `device`, where it is fused, and on the CPU, where it is plain.

    This also leaves the delta rule compiled and tuned for the whole run.
    """
    operations = list(_operations(dtype, has_grouped_experts))
    if delta and delta_rule.has_fused_kernel(dtype, device):
        # Triton keeps what was fastest in a kernel's first call, so that call is of a realistic length.
        _delta_rule([Segment(np.arange(delta.tuning_tokens), delta.tuning_tokens)], delta, dtype, device)
        operations.append(("flash-linear-attention's delta rule", partial(_delta_rule, _TREE, delta, dtype)))
    for name, operation in operations:
        for fused, plain in zip(operation(device), operation(torch.device("cpu")), strict=True):
            error = _error(fused, plain)
            if not error <= _TOLERANCES[dtype]:
                raise RunError(
                    f"{name} on {torch.cuda.get_device_name(device)} is off by {error:.2g} from the same on the CPU, "
                    "so this GPU would train on wrong numbers. Check the card, its driver, and that torch and triton "
                    "are the versions that megaflow asks for"
                )


def takes_fa4(
    device: torch.device, dtype: torch.dtype, heads: attention.Heads, has_window: bool, has_sinks: bool
) -> bool:
    """Say whether FlashAttention-4 runs here and is right, and tell the user if not.

    This leaves it compiled for the whole run.
    """
    fault = _fa4_fault(device, dtype, heads, has_window, has_sinks)
    if fault:
        card = torch.cuda.get_device_name(device)
        note_on_kernels(f"training on {card} uses PyTorch's attention, since FlashAttention-4 {fault}")
    return not fault


def _fa4_fault(
    device: torch.device, dtype: torch.dtype, heads: attention.Heads, has_window: bool, has_sinks: bool
) -> str | None:
    # It has no backward pass for older cards. For newer ones it compiles by length, so this could not check it all.
    if torch.cuda.get_device_capability(device)[0] != 9:
        return "is used only on Hopper cards"
    for tree, window, kernels in fa4_cases(device, has_window):
        twin = attention.over(tree, torch.float32, torch.device("cpu"), window, has_sinks)
        expected = attend_at_random(twin, tree, heads, has_sinks, torch.float32, torch.device("cpu"))
        for kernel in kernels:
            try:
                results = attend_at_random(kernel, tree, heads, has_sinks, dtype, device)
            except (torch.OutOfMemoryError, torch.AcceleratorError):  # no other kernel would run either
                raise
            except Exception as refusal:  # it refuses with assertions, and its compiler with errors of many kinds
                traceback.print_exc()
                reason = str(refusal).strip().partition("\n")[0]
                return f"failed at start-up ({type(refusal).__name__}: {reason})"
            for error in map(_error, results, expected):
                if not error <= _TOLERANCES[dtype]:
                    return f"gave a wrong result at start-up, off by {error:.2g}; check the card and its driver"
    return None


def fa4_cases(
    device: torch.device, has_window: bool
) -> Iterator[tuple[list[Segment], int | None, list[attention.Attend]]]:
    """Yield trees with a window and the ways to attend over them, which between them need every compiled kernel."""
    for tree in _LONG_TREE, _WIDE_TREE:
        apart = attention.PrefixesApart(tree, attention.shared_prefixes(tree), device)
        yield tree, None, [attention.FlashAttention4(tree, device), apart]
        if has_window:
            yield tree, _WINDOW, [attention.FlashAttention4(tree, device, _WINDOW)]


def attend_at_random(
    attend: attention.Attend,
    tree: list[Segment],
    heads: attention.Heads,
    has_sinks: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    """Return the outputs and the gradients, for inputs that are the same on every device."""
    tokens = sum(segment.length for segment in tree)
    sizes = [heads.size] * (heads.queries // heads.keys + 1) + [heads.value_size]
    *queries, key, value = _random(tokens, heads.keys, sum(sizes)).to(device, dtype).split(sizes, -1)
    inputs = [torch.stack(queries, 2).flatten(1, 2), key, value]
    if has_sinks:
        inputs.append(_random(heads.queries).to(device, dtype))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = attend(*leaves[:3], heads.size**-0.5, *leaves[3:])
    # A sink's gradient is a sum over all tokens. This keeps it from cancelling, which would leave only its rounding.
    upstream = _random(*out.shape).to(out) + out.detach()
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


def _error(fused: Tensor, plain: Tensor) -> float:
    return float((fused.cpu().float() - plain.float()).norm() / plain.float().norm())


def _operations(dtype: torch.dtype, has_grouped_experts: bool) -> Iterator[tuple[str, Operation]]:
    if has_grouped_experts:
        yield "the grouped product of the experts", partial(_grouped, dtype)
    if dtype != torch.float32:
        yield "attention", partial(_attention, dtype)
        yield "attention in a window", partial(_attention, dtype, window=_WINDOW)
    for name, operation in {
        "the softmax of the head": _head,
        "SwiGLU": _swiglu,
        "the sum with an adapter's update": _update,
        "RoPE": _rope,
        "RMSNorm": _norm,
        "the split into rotated heads": _heads,
        "the sum over a token's copies": _copies,
        "a product kept in fp32": _products,
    }.items():
        yield name, partial(operation, dtype)


def _attention(dtype: torch.dtype, device: torch.device, window: int | None = None) -> list[Tensor]:
    """Attend over the tree, whose branches have more keys than queries. Heads are grouped."""
    attend = attention.over(_TREE, dtype, device, window)
    key, value = _random(2, 20, 2, 64).to(device, dtype)
    return _with_gradients(attend, _random(20, 4, 64).to(device, dtype), key, value)


def _delta_rule(tree: list[Segment], shape: DeltaRuleShape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Go through a tree, so that gradients pass through the states that its branches start from."""
    recurrence = Recurrence(tree, taps=1, dtype=dtype, device=device)
    rows = sum(segment.length for segment in tree), shape.heads
    query, key = torch.nn.functional.normalize(_random(2, *rows, shape.key_head_size), dim=-1).to(device, dtype)
    value = (_random(*rows, shape.value_head_size) / 8).to(device, dtype)
    gates = _random(2, *rows).to(device).sigmoid()
    return _with_gradients(recurrence.delta_rule, query, key, value, -gates[0] / 4, gates[1].to(dtype))


def _head(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    logits = 3 * _random(3, 5000).to(device)
    real = 4990
    targets = softmax.Targets(torch.tensor([1, 0.7, 2], device=device), torch.tensor([4989, -1, 0], device=device))
    sums = softmax.softmax_sums(logits, real, targets)
    upstream = softmax.Upstream(sums[0].contiguous(), sums[1].log(), *_random(3, 3).to(device))
    return [*sums, softmax.softmax_gradient(logits, real, targets, upstream, dtype)]


def _swiglu(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    both = _random(3, 2400).to(device, dtype)
    return _with_gradients(swiglu.swiglu, both) + _with_gradients(swiglu.swiglu, both, _random(3).to(device))


def _update(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    output, update = _random(2, 3, 700).to(device, dtype)
    low_rank = _with_gradients(updates.add_low_rank, output, _random(3, 40).to(output), _random(700, 40).to(output))
    return [updates.add_update(output, update / 64) - output, *low_rank]


def _rope(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    angles = _random(3, 1, 24).to(device)
    rotate = partial(rope.rotate, rotation=rope.Rotation(angles.cos(), angles.sin()))
    return _with_gradients(rotate, _random(3, 5, 48).to(device, dtype))


def _norm(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    inputs = _random(40, 1536).to(device, dtype), _random(1536).to(device, dtype)
    with_residual = _with_gradients(lambda x, gain: torch.cat(norm.rms_norm_and_residual(x, gain, 1e-5)), *inputs)
    return _with_gradients(partial(norm.rms_norm, eps=1e-5), *inputs) + with_residual


def _heads(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    angles = _random(5, 1, 24).to(device)
    rotation = rope.Rotation(angles.cos(), angles.sin())

    def split(mixed: Tensor, *gains: Tensor) -> Tensor:
        norms = qkv.HeadNorms(gains[0], gains[1], 1e-5) if gains else None
        return torch.cat(qkv.split_heads(mixed, rotation, norms), 1)

    mixed = _random(5, 2, 5, 48).to(device, dtype)
    return _with_gradients(split, mixed) + _with_gradients(split, mixed, *_random(2, 48).to(device, dtype))


def _copies(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    index = copies.Copies.of(torch.tensor([2, 0, 2, 3, 2], device=device), rows=4)
    return _with_gradients(index.add_up, _random(5, 48).to(device, dtype))


def _grouped(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    linear = partial(products.grouped_linear, counts=torch.tensor([3, 0, 18], device=device))
    return _with_gradients(linear, _random(21, 32).to(device, dtype), _random(3, 48, 32).to(device, dtype))


def _products(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    left = _random(24, 32).to(device, dtype)
    right = _random(32, 40).to(device, dtype)
    total = 5 * _random(24, 40).to(device)
    products.add_product(total, left, right)
    return [products.product_in_fp32(left, right), total]


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, _random(*result.shape).to(result))]


def _random(*shape: int) -> Tensor:
    """The values have few bits, so that a host which has fp32 products rounded to TF32 gets the same results."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()

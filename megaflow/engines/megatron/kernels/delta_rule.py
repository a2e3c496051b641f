"""The gated delta rule over several runs of tokens, each from a state of its own.

For each token, a head's state decays, moves by beta towards mapping the key to the value, and is read with the query.
States are [runs, heads, key size, value size] in fp32, and None means zeros.
"""

import importlib.util
from typing import NamedTuple

import torch
from torch import Tensor

PLAIN_CHUNK_TOKENS = 64


class TokenInputs(NamedTuple):
    """Each is [tokens, heads, ...]. The query is scaled already, and the key has length 1."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


def has_fused_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and importlib.util.find_spec("fla") is not None


def fused(inputs: TokenInputs, states: Tensor | None, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Call flash-linear-attention, which takes runs of any lengths.

    Every call looks alike to Triton, which would compile and tune again for absent states or unaligned addresses.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    on_device, on_host = bounds
    if states is None:
        shape = len(on_host) - 1, *inputs.key.shape[1:], inputs.value.shape[-1]
        states = inputs.key.new_zeros(shape, dtype=torch.float32)
    inputs = inputs._replace(log_decay=inputs.log_decay.clone(), beta=inputs.beta.clone())  # their rows are short
    outputs, states = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        scale=1.0,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=on_device,
        cu_seqlens_cpu=on_host,
    )
    assert states is not None
    return outputs[0], states


def plain(inputs: TokenInputs, states: Tensor | None, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Take short runs of one length. What their tokens write depends on each other by a triangular system."""
    runs = len(bounds[1]) - 1
    query, key, value, log_decay, beta = (tensor.float().unflatten(0, (runs, -1)).transpose(1, 2) for tensor in inputs)
    if states is None:
        states = key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    since_start = log_decay.cumsum(-1)[..., None]
    decay_between = (since_start - since_start.mT).tril().exp().tril()
    decay_since_start = since_start.exp()
    beta = beta[..., None]

    overlaps = beta * (key @ key.mT) * decay_between
    errors = beta * (value - decay_since_start * (key @ states))
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    outputs = decay_since_start * (query @ states) + ((query @ key.mT) * decay_between) @ written
    decay_until_end = decay_between[..., -1, :, None]
    states = decay_since_start[..., -1:, :] * states + (decay_until_end * key).mT @ written
    return outputs.transpose(1, 2).flatten(0, 1).to(inputs.value.dtype), states

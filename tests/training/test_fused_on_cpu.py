"""The gradients that are written out for a CPU, beside autograd's of the definitions in fp64."""

import torch
from torch.nn import functional

from megaflow.engines.megatron.kernels.norm import rms_norm
from megaflow.engines.megatron.kernels.swiglu import swiglu


def assert_same_gradients(ours, definition, *inputs):
    results = []
    for function, dtype in (ours, torch.float32), (definition, torch.float64):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        upstream = torch.linspace(-1, 2, output.numel(), dtype=dtype).view(output.shape)
        results.append([output, *torch.autograd.grad(output, leaves, upstream)])
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-5, atol=1e-5)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_norm_of_heads_that_are_not_contiguous_and_of_a_row_of_zeros():
    heads = random(5, 3, 24).transpose(0, 1)
    heads[1, 2] = 0
    assert_same_gradients(
        lambda inputs, weight: rms_norm(inputs, weight, 0.01),
        lambda inputs, weight: inputs / (inputs.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight,
        heads,
        random(24),
    )


def test_swiglu():
    assert_same_gradients(swiglu, lambda both: functional.silu(both[..., :6]) * both[..., 6:], 3 * random(4, 1, 12))

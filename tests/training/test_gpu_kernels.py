"""The fused operations on a GPU, against their definitions in fp64 on a CPU."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention, silu

from megaflow.batch import Batch
from megaflow.engines.megatron import attention, logprobs, self_check
from megaflow.engines.megatron.attention import VariableLength
from megaflow.engines.megatron.kernels import copies, norm, products, qkv, rope, swiglu, updates
from megaflow.engines.megatron.packing import Pack
from megaflow.errors import RunError
from tests.support.ranks import run_ranks
from tests.support.trees import episode_trees
from tests.training.harness import ragged_batch
from tests.training.support import assert_same_function, error, random

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
# A result is rounded to bf16 once, which is off by at most one part in 256.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-8}


def normed(inputs, weight):
    return inputs / (inputs.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight


def test_an_update_under_half_a_step_of_bfloat16_is_kept_on_average():
    output = (1 + random(40, 1001).abs()).bfloat16()
    update = (random(40, 1001) / 2048).bfloat16()
    assert torch.equal(output + update, output)
    total = updates.add_update(output.cuda(), update.cuda()).cpu()
    kept = ((total.double() - output.double()) * update).sum() / update.double().square().sum()
    assert kept == pytest.approx(1, abs=0.1) and torch.equal(total, updates.add_update(output, update))
    assert torch.equal(updates.add_update(output.cuda(), 0 * update.cuda()).cpu(), output)
    assert updates.add_update(output.cuda(), torch.nan * update.cuda()).isnan().all()
    assert updates.add_update(output[:0].cuda(), update[:0].cuda()).shape == (0, 1001)


@pytest.mark.parametrize(("rows", "width", "rank"), [(70, 300, 96), (3, 24, 1), (9, 130, 35)])
def test_the_sum_with_a_low_rank_product(rows, width, rank):
    shapes = (rows, 1, width), (rows, 1, rank), (width, rank)
    inputs = [random(*shape, dtype=torch.bfloat16) for shape in shapes]
    tolerance = TOLERANCES[torch.bfloat16]
    assert_same_function(updates.add_low_rank, lambda output, narrow, up: output + narrow @ up.T, inputs, tolerance)


def test_a_low_rank_product_under_half_a_step_of_bfloat16_is_kept_on_average():
    output = (1 + random(40, 1001).abs()).bfloat16()
    narrow, up = random(40, 4).bfloat16(), (random(1001, 4) / 8192).bfloat16()
    update = narrow.double() @ up.double().T
    total = updates.add_low_rank(output.cuda(), narrow.cuda(), up.cuda()).cpu()
    assert ((total.double() - output.double()) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
    assert torch.equal(updates.add_low_rank(output.cuda(), narrow.cuda(), 0 * up.cuda()).cpu(), output)


@in_both_dtypes
@pytest.mark.parametrize("width", [24, 1024, 1100])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_swiglu(dtype, width, is_scaled):
    def definition(both, scales=None):
        gated = silu(both[:, :width]) * both[:, width:]
        return gated * scales[:, None] if is_scaled else gated

    inputs = [random(5, 2 * width, dtype=dtype), *([random(5)] if is_scaled else [])]
    assert_same_function(swiglu.swiglu, definition, inputs, TOLERANCES[dtype])


@in_both_dtypes
@pytest.mark.parametrize(("rows", "width"), [(1100, 128), (35, 1536), (3, 5120)])
def test_rms_norm(dtype, rows, width):
    assert_same_function(
        lambda inputs, weight: norm.rms_norm(inputs, weight, 0.1),
        normed,
        [random(rows, width, dtype=dtype), random(width, dtype=dtype)],
        TOLERANCES[dtype],
    )


@in_both_dtypes
def test_rms_norm_beside_its_residual(dtype):
    assert_same_function(
        lambda inputs, weight: torch.cat(norm.rms_norm_and_residual(inputs, weight, 0.1)),
        lambda inputs, weight: torch.cat([normed(inputs, weight), inputs]),
        [random(35, 1536, dtype=dtype), random(1536, dtype=dtype)],
        TOLERANCES[dtype],
    )


@in_both_dtypes
@pytest.mark.parametrize(("tokens", "groups", "queries", "size"), [(1, 1, 1, 16), (5, 3, 7, 80), (70, 2, 2, 128)])
@pytest.mark.parametrize("is_normed", [False, True])
def test_the_split_into_rotated_heads(dtype, tokens, groups, queries, size, is_normed):
    angles = 3 * random(tokens, 1, size // 2)
    rotation = rope.Rotation(angles.cos().cuda(), angles.sin().cuda())

    def fused(mixed, *gains):
        return torch.cat(qkv.split_heads(mixed, rotation, qkv.HeadNorms(*gains, 0.1) if gains else None), 1)

    def definition(mixed, *gains):
        heads = [mixed[:, :, :queries].flatten(1, 2), mixed[:, :, -2]]
        heads = list(map(normed, heads, gains)) if gains else heads
        turned = torch.complex(*torch.cat(heads, 1).chunk(2, -1)) * torch.exp(1j * angles.double())
        return torch.cat([torch.cat([turned.real, turned.imag], -1), mixed[:, :, -1]], 1)

    gains = list(random(2, size, dtype=dtype)) if is_normed else []
    mixed = random(tokens, groups, queries + 2, size, dtype=dtype)
    assert_same_function(fused, definition, [mixed, *gains], TOLERANCES[dtype])


@in_both_dtypes
@pytest.mark.parametrize(("heads", "size"), [(1, 16), (7, 80), (32, 128)])
def test_rope_of_heads_that_lie_among_others(dtype, heads, size):
    angles = 3 * random(5, 1, size // 2)
    rotation = rope.Rotation(angles.cos().cuda(), angles.sin().cuda())

    def definition(wide):
        turned = torch.complex(*wide[..., :size].chunk(2, -1)) * torch.exp(1j * angles.double())
        return torch.cat([turned.real, turned.imag], -1)

    wide = random(5, heads, 3 * size, dtype=dtype)
    assert_same_function(lambda wide: rope.rotate(wide[..., :size], rotation), definition, [wide], TOLERANCES[dtype])


@in_both_dtypes
@pytest.mark.parametrize("width", [40, 2100])
def test_many_copies_are_rounded_only_once(dtype, width):
    sources = torch.tensor([3, 0, 3] + [1] * 64)
    index = copies.Copies.of(sources.cuda(), rows=5)
    which = torch.nn.functional.one_hot(sources, 5).double()
    rows = random(5, width, dtype=dtype)
    assert_same_function(index.spread, lambda rows: which @ rows, [rows], TOLERANCES[dtype])
    many = random(len(sources), width, dtype=dtype)
    assert_same_function(index.add_up, lambda many: which.T @ many, [many], TOLERANCES[dtype])


@in_both_dtypes
@pytest.mark.parametrize("counts", [(0, 5, 0, 131, 1, 0), (9,)], ids=["uneven", "alone"])
def test_grouped_linear(dtype, counts):
    counts = torch.tensor(counts)
    expert_of_row = torch.arange(len(counts)).repeat_interleave(counts)
    assert_same_function(
        lambda rows, weights: products.grouped_linear(rows, weights, counts.cuda()),
        lambda rows, weights: torch.einsum("ri,roi->ro", rows, weights[expert_of_row]),
        [random(len(expert_of_row), 32, dtype=dtype), random(len(counts), 48, 32, dtype=dtype)],
        TOLERANCES[dtype],
    )


@in_both_dtypes
def test_experts_that_get_no_rows_at_all_have_zero_gradients(dtype):
    rows = torch.empty(0, 32, dtype=dtype, device="cuda", requires_grad=True)
    weights = random(3, 48, 32, dtype=dtype).cuda().requires_grad_()
    both = products.grouped_linear(rows, weights, torch.zeros(3, dtype=torch.long, device="cuda"))
    gated = swiglu.swiglu(both, torch.empty(0, device="cuda", requires_grad=True))
    copies.Copies.of(torch.empty(0, dtype=torch.long, device="cuda"), rows=0).add_up(gated).sum().backward()
    assert rows.grad.shape == rows.shape and not weights.grad.any()


@pytest.mark.parametrize("share", [True, False])
def test_flash_attention_over_a_pack(share):
    long_rows = ragged_batch(0, [(300, (1, 2, 200, 77)), (5, (140,))])
    pack = Pack.of(Batch.concatenate([long_rows, episode_trees(0)]), share, 1)
    is_seen = torch.zeros(len(pack.tokens), len(pack.tokens), dtype=torch.bool)
    for segment in pack.segments:
        for end in range(segment.prefix_length, len(segment.path)):
            is_seen[segment.path[end], segment.path[: end + 1]] = True

    def definition(*inputs):
        by_head = [tensor.transpose(0, 1) for tensor in inputs]
        return scaled_dot_product_attention(*by_head, attn_mask=is_seen, enable_gqa=True).transpose(0, 1)

    query = random(len(pack.tokens), 8, 64, dtype=torch.bfloat16)
    key, value = random(2, len(pack.tokens), 2, 64, dtype=torch.bfloat16)
    # The kernel also rounds its probabilities to bf16.
    assert_same_function(VariableLength(pack.segments, torch.device("cuda")), definition, [query, key, value], 0.01)


def _head(hidden, weight, labels, temperatures, upstream, real):
    logprobs.GPU_TRAINING_CHUNK_TOKENS = 4
    hidden = hidden.cuda().requires_grad_()
    weight = weight.cuda().requires_grad_()
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    vocabulary = logprobs.Vocabulary(0, real, dist.group.WORLD)
    outputs = torch.stack(
        logprobs.log_probs_and_entropy(hidden, weight, labels.cuda(), temperatures.cuda(), vocabulary)
    )
    outputs.backward(upstream.cuda())
    return outputs.detach().cpu(), hidden.grad.cpu(), (weight.main_grad + weight.grad).cpu()


def test_the_head_never_rounds_its_logits_to_bfloat16():
    """These logits reach 40, where bf16 would be off by up to 0.12."""
    real = 9000
    hidden = random(10, 96, dtype=torch.bfloat16)
    weight = random(real + 8, 96, dtype=torch.bfloat16)
    labels = torch.linspace(0, real - 1, 10).long()
    temperatures = torch.linspace(0.7, 2, 10)
    upstream = random(2, 10)
    [(outputs, *gradients)] = run_ranks(1, _head, hidden, weight, labels, temperatures, upstream, real)

    leaves = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    distribution = torch.distributions.Categorical(logits=leaves[0] @ leaves[1][:real].T / temperatures[:, None])
    expected = torch.stack([distribution.log_prob(labels), distribution.entropy()])
    torch.testing.assert_close(outputs.double(), expected.detach(), rtol=0, atol=1e-4)
    for gradient, exact in zip(gradients, torch.autograd.grad(expected, leaves, upstream.double()), strict=True):
        assert error(gradient, exact) < TOLERANCES[torch.bfloat16]


@in_both_dtypes
def test_the_check_at_start_up_refuses_a_kernel_that_is_wrong(dtype, monkeypatch):
    self_check.check_kernels.__wrapped__(torch.device("cuda"), dtype, True)
    launch = rope._launch
    monkeypatch.setattr(rope, "_launch", lambda heads, rotation, direction: launch(heads, rotation, 1))
    with pytest.raises(RunError, match=r"RoPE on .* is off by"):
        self_check.check_kernels.__wrapped__(torch.device("cuda"), dtype, True)


def test_the_check_at_start_up_refuses_attention_that_sees_the_future(monkeypatch):
    flash = attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *inputs, window_size, **options: flash(*inputs, **options))
    with pytest.raises(RunError, match=r"attention on .* is off by"):
        self_check.check_kernels.__wrapped__(torch.device("cuda"), torch.bfloat16, False)

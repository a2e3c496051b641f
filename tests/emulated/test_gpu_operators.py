"""PyTorch's CUDA operators against their definitions in fp64 on a CPU. These hold on a real GPU as on the null one."""

import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ONE_ROUNDING = 2**-8  # to bf16


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert (result.detach().cpu().double() - expected).norm() <= tolerance * expected.norm()


def assert_same_function(on_gpu, definition, inputs, tolerance):
    leaves = [tensor.cuda().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    result = on_gpu(*leaves)
    expected = definition(*exact)
    assert_near(result, expected, tolerance)
    upstream = random(*result.shape, dtype=result.dtype)
    gradients = torch.autograd.grad(result, leaves, upstream.cuda())
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, exact, upstream.double()), strict=True):
        assert_near(gradient, wanted, tolerance)


def test_flash_attention_with_grouped_heads_and_more_keys_than_queries():
    query_bounds = [0, 5, 6, 15]
    key_bounds = [0, 5, 12, 25]
    is_seen = torch.zeros(15, 25, dtype=torch.bool)
    for queries, keys in zip(itertools.pairwise(query_bounds), itertools.pairwise(key_bounds), strict=True):
        for query in range(*queries):
            is_seen[query, keys[0] : keys[1] - (queries[1] - 1 - query)] = True

    def flash(*inputs):
        bounds = [torch.tensor(each, dtype=torch.int32, device="cuda") for each in (query_bounds, key_bounds)]
        grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
        return varlen_attn(*inputs, *bounds, 9, 13, window_size=(-1, 0), **grouped)

    def definition(*inputs):
        by_head = [tensor.transpose(0, 1) for tensor in inputs]
        return functional.scaled_dot_product_attention(*by_head, is_seen, enable_gqa=True).transpose(0, 1)

    assert_same_function(flash, definition, [random(15, 6, 32), *random(2, 25, 2, 32)], 0.01)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [(SDPBackend.EFFICIENT_ATTENTION, torch.float32, 1e-5), (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 0.01)],
)
def test_attention_over_a_batch(backend, dtype, tolerance, is_causal):
    def definition(*inputs):
        return functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)

    assert_same_function(sdpa_kernel(backend)(definition), definition, random(3, 2, 4, 7, 16, dtype=dtype), tolerance)


@pytest.mark.parametrize("mask", [None, torch.ones(7, 7, dtype=torch.bool).triu()], ids=["open", "masked"])
def test_attention_by_pytorchs_own_choice_of_kernel(mask):
    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, mask if mask is None else mask.to(inputs[0].device))

    assert_same_function(attend, attend, random(3, 2, 4, 7, 16), 0.01)


def test_rms_norm():
    assert_same_function(
        lambda values, weight: functional.rms_norm(values, (48,), weight, 0.1),
        lambda values, weight: values / (values.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight,
        [random(5, 2, 48), random(48)],
        ONE_ROUNDING,
    )


def test_products_kept_in_fp32():
    left = random(16, 32)
    right = random(32, 24)
    start = random(16, 24, dtype=torch.float32)
    expected = left.double() @ right.double()
    assert_near(torch.mm(left.cuda(), right.cuda(), out_dtype=torch.float32), expected, 1e-6)
    total = start.cuda()
    torch.addmm(total, left.cuda(), right.cuda(), out_dtype=torch.float32, alpha=2, out=total)
    assert_near(total, start + 2 * expected, 1e-6)


def test_grouped_products_and_their_gradients():
    counts = torch.tensor([8, 0, 24])
    ends = counts.cumsum(0).int().cuda()
    assert_same_function(
        lambda rows, weights: functional.grouped_mm(rows, weights.mT, offs=ends),
        lambda rows, weights: torch.einsum("ri,roi->ro", rows, weights.repeat_interleave(counts, 0)),
        [random(32, 16), random(3, 40, 16)],
        ONE_ROUNDING,
    )


def test_fused_adamw_and_foreach_norms():
    on_gpu = [random(size, dtype=torch.float32).cuda() for size in (5, 300)]
    exact = [tensor.cpu().double() for tensor in on_gpu]
    optimizers = [torch.optim.AdamW(on_gpu, 0.1, fused=True), torch.optim.AdamW(exact, 0.1, foreach=False)]
    for step in range(3):
        for parameters, optimizer in zip((on_gpu, exact), optimizers, strict=True):
            for parameter in parameters:
                parameter.grad = random(step + 1, len(parameter))[0].to(parameter)
            optimizer.step()
    assert_near(torch.cat(on_gpu), torch.cat(exact), 1e-6)
    assert_near(torch.stack(torch._foreach_norm(on_gpu)), torch.stack([each.norm() for each in exact]), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0.1 + 2,
        lambda x: x.long() / 2.5,
        lambda x: x.sum() * 3,
        lambda x: 2**x,
        lambda x: x.long() % 3,
        lambda x: x[x > 0],
        lambda x: x.T.clone().index_put_((x.T > 0,), x.new_tensor(7)),
        lambda x: x.T.long().abs().flatten().repeat_interleave(2).unique(),
        lambda x: x.argsort(stable=True),
        lambda x: (x > 0).flatten().nonzero_static(size=4),
        lambda x: x.clone()[:, ::2].zero_(),
    ],
)
def test_ordinary_operators_give_the_cpus_dtype_and_values(function):
    values = 3 * random(4, 6, dtype=torch.float32)
    torch.testing.assert_close(function(values.cuda()).cpu(), function(values))


def test_operators_refuse_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_random_numbers_follow_the_devices_seed_alone():
    def draw(seed):
        torch.cuda.manual_seed(seed)
        return [torch.rand(4, device="cuda").tolist() for _ in range(2)]

    state = torch.get_rng_state()
    first, second = draw(1)
    assert draw(1) == [first, second] != draw(2)
    assert first != second
    assert torch.equal(torch.get_rng_state(), state)


def test_another_thread_computes_on_a_stream_of_its_own():
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            doubled = torch.arange(5).pin_memory().to("cuda", non_blocking=True) * 2
            result = doubled.to("cpu", non_blocking=True)
            torch.cuda.current_stream().record_event().synchronize()
        return result

    with ThreadPoolExecutor() as threads:
        result = threads.submit(work).result()
    assert result.is_pinned()
    assert result.tolist() == [0, 2, 4, 6, 8]


@triton.jit
def _centre(values, results, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(values + places)
    tl.store(results + places, (row * row).to(tl.float32) - tl.max(row.to(tl.float32)))


def test_a_triton_kernel_computes_in_bf16_and_rounds_to_nearest():
    values = random(3, 64)
    results = torch.empty_like(values, device="cuda")
    _centre[(3,)](values.cuda(), results, 64)
    assert torch.equal(results.cpu(), values * values - values.amax(1, keepdim=True))


def test_a_graph_computes_at_each_replay_and_keeps_the_numbers_of_its_capture():
    values = torch.ones(4, device="cuda")
    total = torch.zeros(4, device="cuda")
    factor = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += factor * values + torch.zeros_like(values).add_(1)
    assert total.tolist() == [0] * 4
    factor = 100
    graph.replay()
    values.fill_(5)
    graph.replay()
    assert total.tolist() == [3 + 11] * 4

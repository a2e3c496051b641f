import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from megaflow.engines.megatron import attention
from megaflow.engines.megatron.attention import Bucketed, Heads, VariableLength
from megaflow.engines.megatron.packing import Pack
from tests.support.trees import episode_trees
from tests.training.trees import apart, branches


@pytest.mark.parametrize("share", [True, False])
def test_the_arguments_for_the_gpu_kernel_describe_the_same_attention(share):
    """The kernel itself needs a GPU. This applies its documented meaning to the bounds and keys made for it."""
    cpu = torch.device("cpu")
    pack = Pack.of(episode_trees(0), share, 4)
    query, key, value = torch.randn(3, len(pack.tokens), 2, 8, generator=torch.Generator().manual_seed(0))
    layout = VariableLength(pack.segments, cpu)
    query_lengths, key_lengths = (bounds.diff().tolist() for bounds in layout.bounds)
    keys, values = ((t if layout.keys is None else layout.keys.spread(t)).split(key_lengths) for t in (key, value))
    outputs = [
        scaled_dot_product_attention(*(t.transpose(0, 1)[None] for t in (q, k, v)), causal_lower_right(len(q), len(k)))
        for q, k, v in zip(query.split(query_lengths), keys, values, strict=True)
    ]
    expected = Bucketed(pack.segments, torch.float32, cpu)(query, key, value)
    torch.testing.assert_close(torch.cat(outputs, 2)[0].transpose(0, 1), expected)
    assert layout.longest == (max(query_lengths), max(key_lengths))


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_equals_one_masked_square_with_its_gradients(seed):
    pack = Pack.of(episode_trees(seed), True, 7)
    tokens = len(pack.tokens)
    is_seen = torch.eye(tokens, dtype=torch.bool)
    for path in [*pack.paths, pack.segments[-1].path]:  # the last is the filler's, if there is any
        for end, token in enumerate(path):
            is_seen[token, path[:end]] = True
    generator = torch.Generator().manual_seed(seed)
    shapes = (6, 8), (2, 8), (2, 5)
    inputs = [torch.randn(tokens, *shape, generator=generator, requires_grad=True) for shape in shapes]
    upstream = torch.randn(tokens, 6, 5, generator=generator)

    attend = attention.over(pack.segments, torch.float32, torch.device("cpu"))
    assert isinstance(attend.kernel, Bucketed) and tokens > 64
    by_head = [part.double().transpose(0, 1) for part in inputs]
    expected = scaled_dot_product_attention(*by_head, is_seen, scale=0.3, enable_gqa=True).transpose(0, 1).float()
    results = [(out, *torch.autograd.grad(out, inputs, upstream)) for out in (attend(*inputs, 0.3), expected)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("tree", "heads", "kind"),
    [
        (apart(100, 100), Heads(32, 8, 128, 128), attention.FlashAttention4),
        (branches(1024, [256] * 8), Heads(12, 2, 128, 128), attention.FlashAttention4),
        (branches(1024, [256] * 8), Heads(16, 16, 192, 128), attention.PrefixesApart),
        (branches(8192, [256] * 8), Heads(32, 8, 128, 128), attention.PrefixesApart),
        (branches(8192, [4096] * 8), Heads(32, 8, 128, 128), attention.FlashAttention4),
    ],
)
def test_a_prefix_is_copied_only_where_that_holds_less_than_a_second_call(tree, heads, kind):
    assert type(attention.over(tree, torch.bfloat16, torch.device("cpu"), fa4_heads=heads)) is kind

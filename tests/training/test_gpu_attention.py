"""The trainer's attention on FlashAttention-4, and what happens where that cannot be used."""

import functools
import importlib
import math
from dataclasses import replace

import pytest
import torch

from megaflow.batch import Batch
from megaflow.engines.megatron import attention, self_check
from megaflow.engines.megatron.attention import Heads
from megaflow.engines.megatron.engine import Engine
from megaflow.engines.megatron.on_gpu import set_determinism
from megaflow.engines.megatron.packing import Pack
from megaflow.models.hub import Model
from tests.null_gpu.counters import is_null_gpu
from tests.support.ranks import run_ranks
from tests.support.trees import episode_trees
from tests.training.harness import OPTIM, TEMPERATURE, Case, loss_for, ragged_batch, train_oracle, whole_gradients
from tests.training.support import assert_same_function, plain_oracle, random, two_layers  # noqa: F401

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")]
GPU = torch.device("cuda")
GROUPED = Heads(4, 2, 64, 64)
LATENT = Heads(2, 2, 192, 128)
# The first prompt's keys are read in place, and the others' are copied. Each batch is one pack.
LONG_PROMPTS = ragged_batch(0, [(100, (2, 3, 4) * 4), (5, (9, 7, 2))])
SHORT_PROMPTS = ragged_batch(1, [(3, (20, 9, 14))])


@pytest.fixture
def library():
    return importlib.import_module("flash_attn.cute")


@pytest.mark.parametrize(
    ("heads", "window", "has_sinks", "is_apart"),
    [
        (GROUPED, None, False, False),
        (GROUPED, 7, True, False),
        (GROUPED, None, True, True),
        (LATENT, None, False, True),
    ],
)
def test_a_tree_equals_one_masked_square(heads, window, has_sinks, is_apart):
    pack = Pack.of(Batch.concatenate([LONG_PROMPTS, episode_trees(0, episodes=1)]), True, 8)
    tokens = len(pack.tokens)
    hidden = torch.full((tokens, tokens), -math.inf)
    for path, length in pack.segments:
        for end in range(len(path) - length, len(path)):
            hidden[path[end], path[: end + 1][-(window or tokens) :]] = 0

    def definition(query, key, value, sinks=None):
        key, value = (each.repeat_interleave(heads.queries // heads.keys, 1) for each in (key, value))
        logits = torch.einsum("qhd,khd->hqk", query, key) * 0.1 + hidden
        if has_sinks:
            logits = torch.cat([logits, sinks[:, None, None].expand(-1, tokens, 1)], -1)
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., :tokens], value)

    if is_apart:
        prefixes = attention.shared_prefixes(pack.segments)
        assert len(prefixes) > 1
        kernel = attention.PrefixesApart(pack.segments, prefixes, GPU)
    else:
        kernel = attention.over(pack.segments, torch.bfloat16, GPU, window, has_sinks, heads._replace(queries=1000))
        assert isinstance(kernel, attention.FlashAttention4)
    key, value = random(tokens, heads.keys, heads.size + heads.value_size).split([heads.size, heads.value_size], -1)
    inputs = [random(heads.queries, tokens, heads.size).flip(0).transpose(0, 1), key, value]
    inputs += [random(heads.queries)] * has_sinks
    inputs = [each.bfloat16() for each in inputs]
    assert_same_function(lambda *given: kernel(*given[:3], 0.1, *given[3:]), definition, inputs, 0.01)


def _first_step(model, case):
    """Return each batch's gradients, the kinds of attention that ran, and the kernels that the start had left out."""
    engine = Engine(model, case.config, case.dtype, OPTIM)
    variants = importlib.import_module("null_gpu.flash_attention_kernels").variants if is_null_gpu() else set()
    at_start = set(variants)
    kinds = set()
    over = attention.over

    def noting(*arguments):
        attend = over(*arguments)
        kinds.add(type(attend).__name__)
        return attend

    attention.over = noting
    gradients = []
    for batch in LONG_PROMPTS, SHORT_PROMPTS:
        engine.infer(batch, case.limits)
        engine.backward(batch, loss_for(batch), case.limits, TEMPERATURE)
        gradients.append(whole_gradients(engine))
    attention.over = over
    return gradients, kinds, len(variants - at_start)


def assert_trains_on(folder, case, attentions=("FlashAttention4", "PrefixesApart")):
    case = replace(case, dtype=torch.bfloat16, max_tokens=512)
    expected = [train_oracle(folder, [batch])["gradients"] for batch in (LONG_PROMPTS, SHORT_PROMPTS)]
    for gradients, kinds, new_kernels in run_ranks(case.world, _first_step, Model.find(str(folder)), case):
        assert kinds == set(attentions)
        assert not new_kernels
        for of_batch, whole in zip(gradients, expected, strict=True):
            for name, axis, start, gradient in of_batch:
                wanted = whole[name].narrow(axis, start, gradient.shape[axis]).reshape(gradient.shape)
                if "attn" in name and wanted.norm() > 1e-5:  # in bf16, a token may go to another expert
                    assert (gradient - wanted).norm() < 0.3 * wanted.norm(), name


def test_the_engine_trains_on_it_with_no_kernel_beyond_those_of_its_start(tiny):
    assert_trains_on(two_layers(tiny, "gpt_oss"), Case(megatron=dict(full_determinism=True)))


@pytest.mark.parametrize("case", [Case("gemma3_text"), Case("qwen3_5_text"), Case("gpt_oss", tp=2, cp=2)], ids=str)
def test_a_family_trains_on_it(tiny, case):
    assert_trains_on(two_layers(tiny, case.family), case)


def test_the_latent_family_trains_on_it_with_values_of_their_own_size(tiny):
    assert_trains_on(tiny("deepseek_v3", num_hidden_layers=2, v_head_dim=16), Case())


def test_a_family_whose_heads_it_refuses_trains_on_pytorchs_attention(tiny):
    assert_trains_on(tiny("deepseek_v3", num_hidden_layers=2, v_head_dim=12), Case(), ["Padded"])


def test_full_determinism_asks_for_its_deterministic_backward_pass(library, monkeypatch):
    asked = []
    real = library.flash_attn_varlen_func

    def noting(*inputs, **options):
        asked.append(options["deterministic"])
        return real(*inputs, **options)

    monkeypatch.setattr(library, "flash_attn_varlen_func", noting)
    tree = Pack.of(LONG_PROMPTS, True, 1).segments
    attend = attention.PrefixesApart(tree, attention.shared_prefixes(tree), GPU)
    for is_on in True, False:
        set_determinism(is_on)
        attend(*random(3, sum(segment.length for segment in tree), 1, 64).to(GPU, torch.bfloat16))
    assert asked == [True, True, False, False]


def test_another_card_falls_back_and_says_so(monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert not self_check.takes_fa4(GPU, torch.bfloat16, GROUPED, False, False)
    assert "PyTorch's attention, since FlashAttention-4 is used only on Hopper" in capfd.readouterr().err


def test_a_head_that_it_refuses_falls_back_and_says_why(capfd):
    assert not self_check.takes_fa4(GPU, torch.bfloat16, Heads(2, 2, 320, 320), False, False)
    [note] = [line for line in capfd.readouterr().err.splitlines() if "] note: " in line]
    assert "failed at start-up" in note and "(320, 320) is not supported on SM90" in note


@pytest.mark.parametrize("lost", ["window_size", "the gradient of the log-sums"])
def test_a_wrong_result_at_start_up_is_not_trained_on_and_is_told(library, monkeypatch, capfd, lost):
    def wrong(real, *inputs, **options):
        options.pop(lost, None)
        out, log_sums = real(*inputs, **options)
        return out, log_sums.detach() if "gradient" in lost else log_sums

    monkeypatch.setattr(library, "flash_attn_varlen_func", functools.partial(wrong, library.flash_attn_varlen_func))
    assert not self_check.takes_fa4(GPU, torch.bfloat16, Heads(2, 1, 64, 64), True, False)
    assert "FlashAttention-4 gave a wrong result at start-up" in capfd.readouterr().err

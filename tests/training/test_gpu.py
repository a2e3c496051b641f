"""The engine's CUDA-only branches: `launch/gpu.sh`. Cases that need more GPUs than there are skip."""

import warnings
from dataclasses import replace
from functools import partial
from itertools import groupby
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support.ranks import run_ranks
from tests.training.harness import (
    FIRST_LAYER_AGAIN,
    KEEPS_LOGITS,
    OPTIM,
    THREE_BATCHES,
    Case,
    assert_equals_oracle,
    assert_tensors_match,
    loss_for,
    ragged_batch,
    three_oracle_steps,
    train_engine,
    train_oracle,
)
from tests.training.support import alike_samples, train_and_save

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CASES = [
    Case(),
    Case("qwen3", megatron=dict(param_offload=True, grad_offload=True, optimizer_offload=True)),
    Case("qwen3_moe"),
    Case("qwen2", tp=2),
    Case(pp=2, vpp=2),
    Case("mixtral", dp=2, ep=2),
    Case("qwen3", tp=2, pp=2, dp=2),
    Case(cp=2),
]
NORMS_AGAIN = dict(transformer_kwargs=dict(recompute_modules=["layernorm", "core_attn"]))
RECOMPUTING = [
    Case("qwen3", transformer=FIRST_LAYER_AGAIN, megatron=KEEPS_LOGITS | dict(optimizer_offload=True)),
    Case("qwen3", transformer=dict(recompute_granularity="selective"), megatron=NORMS_AGAIN),
]


@pytest.mark.parametrize("case", CASES + RECOMPUTING, ids=str)
def test_float32_equals_transformers(tiny, case, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # Transformer Engine would multiply in TF32
    assert_equals_oracle(train_engine(tiny(case.family), case, THREE_BATCHES), three_oracle_steps(tiny(case.family)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_bfloat16_stays_close_to_transformers(tiny, case):
    last = train_engine(tiny(case.family), replace(case, dtype=torch.bfloat16), THREE_BATCHES)[-1]
    expected = three_oracle_steps(tiny(case.family))
    gap = last["outputs"]["log_probs"].values - expected["outputs"].select(last["rows"])["log_probs"].values
    assert gap.abs().mean() < 0.05
    assert last["norms"] == pytest.approx(expected["norms"], rel=0.1)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_checkpoint_resumes_on_one_gpu(tiny, tmp_path, case, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    train_and_save(tiny(case.family), case, THREE_BATCHES[:2], tmp_path)
    ranks = train_and_save(tmp_path, Case(), THREE_BATCHES[2:])
    assert_tensors_match(ranks, three_oracle_steps(tiny(case.family))["parameters"], 1e-5)


def test_repeated_tokens_and_a_tied_head_equal_transformers(tiny, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    folder = tiny(tie_word_embeddings=True, num_hidden_layers=1)
    batches = [alike_samples()]
    assert_equals_oracle(train_engine(folder, Case(), batches), train_oracle(folder, batches))


def _waits(function, *arguments):
    """Count the times that the host waits for the device, as PyTorch sees them."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        function(*arguments)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _waits_of_a_step(model, case):
    engine = Engine(model, case.config, torch.bfloat16, OPTIM)
    counts = []
    for micro_batches in 4, 4, 6:  # the first also sets things up
        batch = ragged_batch(0, [(3, (2, 3))] * micro_batches)
        limits = replace(case.limits, max_rows=2)
        inference = _waits(engine.infer, batch, limits, 0.7)
        counts.append((inference, _waits(engine.train, batch, loss_for(batch), limits, OPTIM.lr, 0.7)))
    return counts[1:]


@pytest.mark.parametrize(
    "case",
    [
        Case("qwen3"),
        Case("qwen3_moe"),
        Case(tp=2),
        Case(pp=2),
        Case(cp=2),
        Case("mixtral", dp=2, ep=2),
        Case("qwen3_moe", dp=2, ep=2, transformer=dict(recompute_granularity="full")),
    ],
    ids=str,
)
def test_a_micro_batch_makes_the_host_wait_only_to_exchange_tokens_among_experts(tiny, case):
    model = Model.find(str(tiny(case.family, num_hidden_layers=2)))
    each = model.spec.layers if case.ep > 1 else 0
    for of_four, of_six in run_ranks(case.world, _waits_of_a_step, model, case):
        assert [more - fewer for fewer, more in zip(of_four, of_six, strict=True)] == [2 * each] * 2
        assert 0 < of_four[1] <= 4 * each + 3 and of_four[0] <= 4 * each + 3


def _infer_twice(model, batch):
    engine = Engine(model, Case().config, torch.bfloat16)
    return [engine.infer(batch, Case(max_tokens=512).limits)["log_probs"].values for _ in range(2)]


def test_two_passes_through_experts_give_the_same_bits(tiny):
    folder = tiny("qwen3_moe", num_experts=16, num_experts_per_tok=8, num_hidden_layers=2)
    [(first, second)] = run_ranks(1, _infer_twice, Model.find(str(folder)), ragged_batch(0))
    assert first.any() and torch.equal(first, second)


def _rest_and_return(model, optim):
    config = Case(megatron=dict(param_offload=True, grad_offload=True, optimizer_offload=True)).config
    engine = Engine(model, config, torch.bfloat16, optim)
    batch = ragged_batch(0, [(3, (2, 3))])
    if optim:
        engine.train(batch, loss_for(batch), Case().limits, OPTIM.lr)
    before = engine.infer(batch, Case().limits)["log_probs"].values
    waits = [_waits(engine.reside, is_there, is_there) for is_there in (False, True, False, True)]
    return waits, torch.equal(before, engine.infer(batch, Case().limits)["log_probs"].values)


@pytest.mark.parametrize(("optim", "expected"), [(OPTIM, [2, 0, 2, 0]), (None, [1, 0, 0, 0])], ids=["actor", "frozen"])
def test_offloading_waits_once_for_each_part_and_copies_frozen_weights_out_once(tiny, optim, expected):
    assert run_ranks(1, _rest_and_return, Model.find(str(tiny())), optim) == [(expected, True)]


class _Events(TorchDispatchMode):
    """Lists what touches some memory, and on which stream, among the waits between streams and for the device."""

    def __init__(self, tensors):
        super().__init__()
        self.tensors = tensors
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        watched = {tensor.untyped_storage().data_ptr() for tensor in self.tensors}
        tensors = [each for each in tree_leaves(arguments) if torch.is_tensor(each) and not each._is_zerotensor()]
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        name = operator.overloadpacket.__name__
        if name == "mm":
            self.seen.append("product")
        elif watched & given and not operator.is_view and name != "set_":
            is_beside = torch.cuda.current_stream() != torch.cuda.default_stream()
            self.seen.append("copy" if is_beside and arguments[2:] == (True,) else "use")  # non_blocking
        return operator(*arguments, **options or {})


def _events_of_a_return(model):
    engine = Engine(model, Case(megatron=dict(optimizer_offload=True)).config, torch.bfloat16, OPTIM)
    batch = ragged_batch(0, [(3, (2, 3))] * 4)
    update = partial(engine.train, batch, loss_for(batch), Case(max_rows=2).limits, OPTIM.lr)
    update()
    events = _Events(engine.optimizer.state_tensors())
    engine.reside(weights=False, state=False)
    wait_stream = torch.cuda.Stream.wait_stream

    def watched_wait(stream, other):
        events.seen += ["wait"] * (stream == torch.cuda.default_stream())
        wait_stream(stream, other)

    with (
        patch.object(torch.cuda.Stream, "wait_stream", watched_wait),
        patch.object(torch.cuda, "synchronize", lambda *_: events.seen.append("wait")),
        events,
    ):
        engine.reside(weights=True, state=True)
        update()
    return [event for event, _ in groupby(events.seen)]


def test_adams_state_returns_beside_the_passes_and_is_waited_for_only_by_its_step(tiny):
    [events] = run_ranks(1, _events_of_a_return, Model.find(str(tiny(num_hidden_layers=1))))
    assert events == ["copy", "product"] * 4 + ["wait", "use"]


def _weight_gradients(model, batch):
    engine = Engine(model, Case().config, torch.bfloat16, OPTIM)
    engine.backward(batch, loss_for(batch), Case(max_tokens=512).limits)
    return engine.chunks[0].decoder.layers[0].mlp.linear_fc1.weight.main_grad.cpu()


def test_a_weights_gradient_is_never_rounded_to_bfloat16(tiny):
    [gradient] = run_ranks(1, _weight_gradients, Model.find(str(tiny(num_hidden_layers=1))), ragged_batch(0))
    assert (gradient != gradient.bfloat16()).float().mean() > 0.9

"""Adapters train as PEFT's do on transformers, in every family and at any layout."""

import pytest
import torch

from megaflow.offline.convert.conversion import convert
from tests.lora.support import (
    load_base,
    load_peft,
    log_probs_of,
    random_adapter,
    save_random,
    stored,
    train_adapters,
    train_peft,
    with_lora,
)
from tests.support import oracle
from tests.support.models import FAMILIES, OTHER_FAMILIES
from tests.support.ranks import run_ranks
from tests.training.harness import FIRST_LAYER_AGAIN, KEEPS_LOGITS, THREE_BATCHES, Case, assert_tensors_match

RECOMPUTE = dict(recompute_granularity="full")
OFFLOAD = dict(param_offload=True, grad_offload=True, optimizer_offload=True)
LAYOUTS = {
    "one rank": dict(),
    "TP2": dict(tp=2),
    "PP2": dict(pp=2, transformer=RECOMPUTE),
    "EP2": dict(dp=2, ep=2, megatron=OFFLOAD),
}
DENSE = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "gemma3", "gemma3_text")
IN_CI = {"llama": "PP2", "qwen3_moe": "EP2", "qwen3_next": "TP2", "deepseek_v3": "TP2", "gpt_oss": "one rank"}
CLOSE = dict(rtol=0, atol=1e-5)


def cases():
    for family in FAMILIES | OTHER_FAMILIES:
        for name, layout in LAYOUTS.items():
            case = Case(family, **layout | (dict(ep=1) if family in DENSE else {}))
            yield pytest.param(
                case, id=f"{family}, {name}", marks=[] if name == IN_CI.get(family) else pytest.mark.slow
            )
    yield Case("qwen2", tp=2, megatron=dict(sequence_parallel=False))
    yield Case("gemma3", cp=2)
    yield Case("qwen3_next", transformer=FIRST_LAYER_AGAIN, megatron=KEEPS_LOGITS)
    yield pytest.param(Case("qwen2", tp=4), marks=pytest.mark.slow)
    yield pytest.param(Case("kimi_k2", tp=2, pp=2, vpp=2, ep=2), marks=pytest.mark.slow)
    yield pytest.param(Case("mixtral", tp=2, dp=2), marks=pytest.mark.slow)


def train(model, case, batches, folder):
    return run_ranks(case.world, train_adapters, model, case, batches, folder)


def assert_outputs_are_those_of(model, ranks, name):
    batch = THREE_BATCHES[0]
    with torch.no_grad():
        log_probs, _ = log_probs_of(model, batch)
    expected = batch.join(log_probs=batch["responses"].like(log_probs * batch["response_mask"].values))
    for rank in (rank for rank in ranks if rank[name] is not None):
        wanted = expected.select(rank["rows"])["log_probs"].values
        torch.testing.assert_close(rank[name]["log_probs"].values, wanted, **CLOSE)


def assert_trains_as_peft(folder, adapter, case, tmp_path):
    ranks = train(with_lora(folder, f"model.lora.adapter_path={adapter}"), case, THREE_BATCHES, tmp_path)
    expected = train_peft(folder, adapter, THREE_BATCHES)
    losses = [sum(shares) for shares in zip(*(rank["losses"] for rank in ranks), strict=True)]
    torch.testing.assert_close(losses, expected["losses"], **CLOSE)
    torch.testing.assert_close(ranks[0]["norms"], expected["norms"], rtol=1e-5, atol=0)
    torch.testing.assert_close(stored(tmp_path / "gradients"), expected["gradients"], **CLOSE)
    torch.testing.assert_close(stored(tmp_path / "adapter"), expected["adapters"], **CLOSE)

    exported = load_peft(folder, tmp_path / "adapter")
    assert_outputs_are_those_of(exported, ranks, "outputs")
    assert_outputs_are_those_of(load_base(folder), ranks, "of_base")
    merged = oracle.as_saved(exported.merge_and_unload())
    text = {name: tensor for name, tensor in merged.items() if "visual" not in name}
    assert_tensors_match([rank["merged"] for rank in ranks], text, 1e-6)


@pytest.mark.parametrize("case", list(cases()), ids=str)
def test_losses_gradients_and_adapters_equal_pefts(tiny, tmp_path, case):
    assert_trains_as_peft(tiny(case.family), random_adapter(tiny(case.family)), case, tmp_path)


@pytest.mark.parametrize(
    ("case", "only"),
    [
        (Case("llama", tp=2, pp=2), ("3.self_attn.v_proj", "2.mlp.up_proj")),  # the first stage trains nothing
        pytest.param(Case("llama", dp=2, pp=2), ("0.self_attn.q_proj",), marks=pytest.mark.slow),
        (Case("qwen3_moe", dp=2, ep=2), ("experts.down_proj",)),
        pytest.param(Case("qwen3_moe", tp=2), ("experts.gate_up_proj", "k_proj"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_adapters_on_only_some_of_what_megatron_fuses(tiny, tmp_path, case, only):
    folder = tiny(case.family)
    assert_trains_as_peft(folder, random_adapter(folder, only, use_rslora=True), case, tmp_path)


def test_an_adapter_whose_experts_peft_has_given_twice_the_rank(tiny, tmp_path):
    import peft

    folder = tiny("qwen3_moe")
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    adapter = save_random(peft.get_peft_model(load_base(folder), config), tmp_path / "start")
    assert_trains_as_peft(folder, adapter, Case("qwen3_moe"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (Case("qwen3_moe", tp=2, ep=2), Case(pp=2, dp=2)),
        (Case("qwen3_5_moe", pp=2, dp=2), Case(tp=2, dp=2, ep=4)),
        (Case("gpt_oss", dp=2, ep=2), Case()),
    ],
    ids=str,
)
def test_new_adapters_resume_at_another_layout_and_convert(tiny, tmp_path, saved, resumed):
    folder = tiny(saved.family)
    model = with_lora(folder, "model.lora.rank=4")
    train(model, Case(), THREE_BATCHES, tmp_path / "unbroken")
    train(model, saved, THREE_BATCHES[:2], tmp_path / "first")
    train(model.resumed_from(tmp_path / "first/checkpoint"), resumed, THREE_BATCHES[2:], tmp_path)
    adapters = stored(tmp_path / "adapter")
    torch.testing.assert_close(adapters, stored(tmp_path / "unbroken/adapter"), **CLOSE)
    assert all(tensor.abs().max() > 1e-4 for tensor in adapters.values())

    convert(str(tmp_path / "checkpoint"), tmp_path / "converted", "adapter")
    torch.testing.assert_close(stored(tmp_path / "converted"), adapters, rtol=0, atol=0)
    expected = load_peft(folder, tmp_path / "converted").merge_and_unload().state_dict()
    convert(str(tmp_path / "checkpoint"), tmp_path / "merged")
    convert(str(tmp_path / "checkpoint"), tmp_path / "megatron", "megatron")
    convert(str(tmp_path / "megatron"), tmp_path / "back")
    for name in "merged", "back":
        torch.testing.assert_close(load_base(tmp_path / name).state_dict(), expected, rtol=0, atol=1e-6)

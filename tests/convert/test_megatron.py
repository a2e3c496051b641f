"""Megatron itself loads what the converter writes, and writes what it reads."""

import json
import pickle
import shutil

import pytest
import torch
import transformers

from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.convert.files import MakesFolder, assert_same_bits, companions, cut_off, edited, tensors_in
from tests.convert.stock import TOKENS, save_stock_models
from tests.support.models import FAMILIES
from tests.support.ranks import run_ranks
from tests.training.harness import OPTIM, Case, assert_tensors_match, held


def _load_and_save(jobs):
    results = []
    for model, case, target in jobs:
        engine = Engine(model, case.config, case.dtype, OPTIM)
        engine.begin_save(target)
        engine.writer.finish()
        results.append(held(engine.slices))
        engine.close()
    return results


def test_every_family_comes_back_bit_for_bit(tiny, tmp_path, convert):
    cases = [Case(family, tp=2, pp=2) for family in FAMILIES]
    cases += [Case("qwen3_moe", tp=2, pp=2, ep=2), Case("mixtral", dp=4, ep=2), Case("qwen2", tp=4)]
    for family in FAMILIES:
        convert(tiny(family), tmp_path / family, "--to", "megatron")
        assert json.loads((tmp_path / family / "megaflow.json").read_text())["optimizer_updates"] is None
    jobs = [(Model.find(str(tmp_path / case.family)), case, tmp_path / f"saved{n}") for n, case in enumerate(cases)]
    for (_, case, saved), *ranks in zip(jobs, *run_ranks(4, _load_and_save, jobs), strict=True):
        original = tensors_in(tiny(case.family))
        assert_tensors_match(ranks, original, 0)  # or two mistakes could cancel
        convert(saved, saved.with_suffix(".hf"))
        assert_same_bits(tensors_in(saved.with_suffix(".hf")), original)


@pytest.mark.parametrize("through_engine", [False, True])
def test_a_value_head_becomes_a_classifier(tiny, tmp_path, convert, through_engine):
    scorer = edited(tiny("qwen3"), tmp_path / "scorer", {"score.weight": torch.randn(1, 32)})
    convert(scorer, tmp_path / "start", "--to", "megatron", "--dtype", "bf16")
    if through_engine:
        job = Model.find(str(tmp_path / "start"), "value"), Case(pp=2, dtype=torch.bfloat16), tmp_path / "critic"
        run_ranks(2, _load_and_save, [job])
    convert(tmp_path / ("critic" if through_engine else "start"), tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert model.config.architectures == ["Qwen3ForSequenceClassification"]
    assert_same_bits(model.state_dict(), {name: tensor.bfloat16() for name, tensor in tensors_in(scorer).items()})
    assert model(TOKENS).logits.shape == (1, 1)


@pytest.fixture(scope="module")
def stock(tiny, tmp_path_factory):
    """Checkpoints of Megatron's own random models at TP2, each with the model's output for `TOKENS`."""
    folder = tmp_path_factory.mktemp("stock")
    variants = {
        "dense": (tiny("qwen2"), {}),
        "tied": (tiny("qwen3"), {}),
        "experts": (tiny("qwen3_moe"), {}),
        "unstacked": (tiny("mixtral"), dict(non_homogeneous_layers=True)),
        "critic": (tiny("llama"), {}),
    }
    outputs = run_ranks(2, save_stock_models, folder, variants)[0]
    return {name: (folder / name, model, outputs[name]) for name, (model, _) in variants.items()}


def as_verl(stock, role, inner=""):
    checkpoint, model, _ = stock
    shutil.copytree(checkpoint, role / inner / "dist_ckpt")
    companions(model, role / inner / "huggingface")
    return role


def assert_computes(folder, expected, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(model(TOKENS).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", ["dense", "tied", "experts", "unstacked"])
def test_a_plain_checkpoint_computes_what_megatron_did(stock, tmp_path, convert, refused, variant):
    checkpoint, model, logits = stock[variant]
    assert b"_extra_state" in (checkpoint / ".metadata").read_bytes()
    assert "--hf_config" in refused(checkpoint, tmp_path / "out")
    convert(checkpoint, tmp_path / "out", "--hf_config", model)
    assert_computes(tmp_path / "out", logits)


@pytest.mark.parametrize("inner", ["", "model"], ids=["older", "newer"])
def test_a_verl_run_means_the_actor_of_its_latest_step(stock, tmp_path, convert, inner):
    run = tmp_path / "run"
    as_verl(stock["dense"], run / "global_step_2/actor", inner)
    as_verl(stock["critic"], run / "global_step_2/critic", inner)
    as_verl(stock["tied"], run / "global_step_3/actor", inner)
    (run / "latest_checkpointed_iteration.txt").write_text("2")
    assert "global_step_2" in convert(run, tmp_path / "actor")
    assert_computes(tmp_path / "actor", stock["dense"][2])
    convert(run / "global_step_2/critic", tmp_path / "critic")
    assert_computes(tmp_path / "critic", stock["critic"][2][:, -1], transformers.AutoModelForSequenceClassification)


@pytest.mark.parametrize(
    ("weights", "optimizer"), [("model/huggingface", "optimizer/dist_ckpt"), ("huggingface", "dist_ckpt")]
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_verl_may_keep_the_weights_in_hugging_face_format(tiny, tmp_path, convert, weights, optimizer):
    from torch.distributed import checkpoint

    shutil.copytree(tiny(), tmp_path / "actor" / weights)
    checkpoint.save({"optimizer.state.exp_avg": torch.ones(3)}, checkpoint_id=tmp_path / "actor" / optimizer)
    convert(tmp_path / "actor", tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tiny()))


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata"])
@pytest.mark.parametrize(("damage", "word"), [(cut_off, "cut off"), (lambda path: path.unlink(), "missing")])
def test_a_damaged_file_is_named(stock, tmp_path, refused, name, damage, word):
    damage(as_verl(stock["dense"], tmp_path / "actor") / "dist_ckpt" / name)
    assert f"{name} is {word}" in refused(tmp_path / "actor", tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(num_hidden_layers=5), "model.layers.4.self_attn.q_proj.weight is missing"),
        (dict(num_hidden_layers=3), "decoder.layers.3.mlp.experts.local_experts.3.linear_fc2.weight is unknown"),
        (dict(num_key_value_heads=4), "decoder.layers.0.self_attention.linear_qkv.weight has the shape"),
        (dict(vocab_size=999), "embedding.word_embeddings.weight has the shape"),
        (dict(tie_word_embeddings=True), "the stored tensors differ"),
    ],
)
def test_another_models_config_is_refused(stock, tmp_path, refused, change, message):
    checkpoint, model, _ = stock["experts"]
    config = companions(model, tmp_path / "config", **change)
    assert message in refused(checkpoint, tmp_path / "out", "--hf_config", config)


def test_the_index_runs_no_code(stock, tmp_path, refused):
    role = as_verl(stock["dense"], tmp_path / "actor")
    (role / "dist_ckpt/.metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "trace")))
    assert ".metadata is cut off or damaged" in refused(role, tmp_path / "out")
    assert not (tmp_path / "trace").exists()

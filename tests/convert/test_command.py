"""What the command picks, writes, refuses and leaves alone."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from megaflow.checkpoint.manifest import publish
from megaflow.cli import main
from megaflow.models.files import Tiled
from tests.convert.files import assert_same_bits, companions, cut_off, edited, tensors_in

NORM = "model.norm.weight"


@pytest.fixture
def run(tiny, tmp_path, convert):
    """Steps 2, 9 and 10, each with a model of its own."""
    for step in 2, 9, 10:
        folder = tmp_path / f"run/global_step_{step}"
        convert(tiny(seed=step), folder / "actor", "--to", "megatron")
        publish(folder, {})
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("9")
    return tmp_path / "run"


def test_a_run_means_its_highest_complete_step(tiny, run, tmp_path, convert, refused):
    assert "Taking global_step_10" in convert(run, tmp_path / "ten")
    assert_same_bits(tensors_in(tmp_path / "ten"), tensors_in(tiny(seed=10)))
    (run / "global_step_10/megaflow.json").unlink()
    cut_off(run / "global_step_9/actor/dist_ckpt/__0_0.distcp")
    printed = convert(run, tmp_path / "two")
    assert all(
        words in printed for words in ("Skipping", "global_step_10 has no", "is cut off", "Taking global_step_2")
    )
    assert_same_bits(tensors_in(tmp_path / "two"), tensors_in(tiny(seed=2)))
    assert "did not finish" in refused(run / "global_step_10", tmp_path / "out")
    assert "__0_0.distcp is cut off" in refused(run / "global_step_9/actor", tmp_path / "out")
    shutil.rmtree(run / "global_step_2")
    assert "no complete step" in refused(run, tmp_path / "out")


def test_a_run_without_steps_means_its_final_model(tiny, tmp_path, convert):
    shutil.copytree(tiny(), tmp_path / "run/final")
    assert "Taking final" in convert(tmp_path / "run", tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tiny()))


def test_a_large_model_is_sharded_with_an_index(tiny, tmp_path, convert, refused, monkeypatch):
    monkeypatch.setattr("megaflow.weights.export.SHARD_BYTES", 10_000)  # less than the embedding
    out = tmp_path / "out"
    convert(tiny("mistral"), out)
    files = sorted(out.glob("model-*-of-*.safetensors"))
    assert len(files) > 10
    assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), tensors_in(tiny("mistral")))
    tokenizers = [transformers.AutoTokenizer.from_pretrained(folder) for folder in (out, tiny("mistral"))]
    assert len({t.apply_chat_template([{"role": "user", "content": "ab"}], tokenize=False) for t in tokenizers}) == 1
    assert (out / "generation_config.json").exists()
    cut_off(files[3])
    assert files[3].name in refused(out, tmp_path / "again")
    files[2].unlink()
    assert files[2].name in refused(out, tmp_path / "again")


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_dtypes_are_kept_unless_one_is_asked_for(tiny, tmp_path, convert, to):
    mixed = {name: tensor if "norm" in name else tensor.bfloat16() for name, tensor in tensors_in(tiny()).items()}
    source = edited(tiny(), tmp_path / "source", mixed)
    halves = {name: tensor.half() for name, tensor in mixed.items()}
    for name, flags, expected in ("bfloat16", [], mixed), ("float16", ["--dtype", "float16"], halves):
        convert(source, tmp_path / "between", "--to", to, "--overwrite", *flags)
        convert(tmp_path / "between", tmp_path / name)
        assert_same_bits(tensors_in(tmp_path / name), expected)
        assert json.loads((tmp_path / name / "config.json").read_text())["dtype"] == name


@pytest.mark.parametrize("to", ["hf", "megatron"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"{NORM} is missing"),
        ({"model.extra.weight": torch.ones(2)}, "model.extra.weight is unknown"),
        ({NORM: torch.ones(33)}, f"{NORM} has the shape (33,)"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, "is not a tensor of"),
        ({NORM: torch.full((32,), -1e6)}, f"{NORM} has values too large for float16"),
        ({"lm_head.weight": torch.ones(101, 32)}, "the stored tensors differ"),
    ],
)
def test_a_wrong_tensor_is_named_and_the_old_target_stays(tiny, tmp_path, refused, changes, message, to):
    source, old = edited(tiny(), tmp_path / "source", changes), shutil.copytree(tiny(), tmp_path / "old")
    assert message in refused(source, old, "--to", to, "--dtype", "fp16", "--overwrite")


def test_sources_that_are_no_checkpoint(tiny, tmp_path, refused):
    out = tmp_path / "out"
    assert "is not a folder" in refused(tmp_path / "absent", out)
    assert "holds no weights" in refused(companions(tiny(), tmp_path / "bare"), out)
    assert "gpt2 is not supported" in refused(edited(tiny(), tmp_path / "gpt2", {}, model_type="gpt2"), out)
    assert "config.json" in refused(edited(tiny(), tmp_path / "typo", {}, hidden_size="wide"), out)
    assert "--hf_config" in refused(tiny(), out, "--hf_config", tmp_path / "absent")
    headless = edited(tiny(), tmp_path / "headless", {}, architectures=["LlamaForSequenceClassification"])
    assert "score.weight is missing" in refused(headless, out)


def test_a_target_is_replaced_only_when_asked(tiny, run, convert, refused):
    target = run / "merged"
    convert(tiny(), target)
    (target / "stale").touch()
    assert "--overwrite" in refused(run, target)
    convert(run, target, "--overwrite")
    assert_same_bits(tensors_in(target), tensors_in(tiny(seed=10)))
    assert not (target / "stale").exists() and not list(run.glob(".*"))


def test_the_source_is_never_overwritten(tiny, run, tmp_path, refused, monkeypatch):
    (tmp_path / "link").symlink_to(run)
    for target in run, tmp_path, tmp_path / "link":
        assert "is or contains SOURCE" in refused(run, target, "--overwrite")
    for part in "global_step_2", "global_step_2/actor/huggingface", "latest_checkpointed_iteration.txt":
        assert "a part of SOURCE" in refused(run, run / part, "--overwrite")
    store = shutil.copytree(tiny(), tmp_path / "store")
    assert "would destroy" in refused(run, store, "--overwrite", "--hf_config", store)
    (companions(store, tmp_path / "linked") / "model.safetensors").symlink_to(store / "model.safetensors")
    assert "would destroy" in refused(tmp_path / "linked", store, "--overwrite")
    monkeypatch.chdir(store)
    assert "current folder" in refused(run, ".", "--overwrite")


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_failed_write_leaves_nothing(tiny, tmp_path, refused, to):
    source, limits = tiny(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        message = refused(source, tmp_path / "out", "--to", to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message


def test_sigterm_leaves_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Tiled, "read", lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["convert", str(tiny()), str(tmp_path / "out")]) == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_no_engine_is_imported(tiny, tmp_path):
    script = """
import sys
from megaflow.cli import main
assert "torch" not in sys.modules
source, between, target = sys.argv[1:]
assert main(["convert", source, between, "--to", "megatron"]) == main(["convert", between, target]) == 0
assert not {"megatron", "ray", "sglang"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, tiny(), tmp_path / "between", tmp_path / "out"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

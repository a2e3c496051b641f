"""A family that is made of the existing blocks takes one new file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import megaflow
from tests.support import models, oracle
from tests.support.runs import read_metrics, tiny_overrides, write_rows

MINISTRAL = """
from megaflow.models.architecture import Architecture
from megaflow.models.blocks import DECODER, DENSE_MLP

ARCHITECTURE = Architecture(name="Ministral", blocks=(DECODER, DENSE_MLP), sglang_class="llama:LlamaForCausalLM")
"""


@pytest.mark.slow
def test_one_file_adds_a_family_that_samples_trains_and_exports(tmp_path, monkeypatch):
    monkeypatch.setitem(models.FAMILIES, "ministral", dict(head_dim=16, sliding_window=128))
    model = models.save_tiny_model(tmp_path / "model", "ministral")
    package = shutil.copytree(Path(megaflow.__file__).parent, tmp_path / "source/megaflow")
    (package / "models/families/ministral.py").write_text(MINISTRAL)

    command = [sys.executable, "-m", "megaflow", "train", *tiny_overrides(model, tmp_path)]
    command += [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9='])}", "trainer.val_before_train=false"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment = inherited | {"PYTHONPATH": str(package.parent)}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=500)
    assert finished.returncode == 0, finished.stderr

    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in read_metrics(tmp_path / "run"))
    before, after = oracle.load(model), oracle.load(tmp_path / "run/final")
    assert type(after).__name__ == "MinistralForCausalLM" and not torch.equal(
        after.lm_head.weight, before.lm_head.weight
    )
    answer = json.loads((tmp_path / "run/samples/val_3.jsonl").read_text())["output"]
    tokenizer = models.tiny_tokenizer()
    prompt = torch.tensor([tokenizer("9+9=:").input_ids])
    greedy = after.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    assert answer == tokenizer.decode(greedy, skip_special_tokens=True)

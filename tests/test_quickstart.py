"""The real model learning, and installs outside the checkout: `launch/test.sh -m slow`.

These download SmolLM2 and packages, unless both are cached.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.runs import read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[1]
ACCURACY = "val-core/addition/acc/mean@1"
AGENTS_SUCCESS = "val-core/codes/acc/mean@2"


def accuracy_in_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    rows = [json.loads(line) for line in (ROOT / "configs/data/addition/test.jsonl").read_text().splitlines()]
    inputs = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        **inputs, max_new_tokens=16, do_sample=False
    )
    return sum(
        tokenizer.eos_token_id in answer
        and re.findall(r"\d+", tokenizer.decode(answer))[-1:] == [row["reward_model"]["ground_truth"]]
        for row, answer in zip(rows, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True)
    ) / len(rows)


@pytest.mark.parametrize("recipe", ["quickstart", "quickstart_ppo", "quickstart_lora", "quickstart_judge"])
def test_held_out_accuracy_rises(tmp_path, recipe):
    subprocess.run(
        [sys.executable, "-m", "megaflow", "train", recipe, f"trainer.default_local_dir={tmp_path}"], check=True
    )
    before, *_, after = rows = read_metrics(tmp_path)
    assert after[ACCURACY] >= before[ACCURACY] + 0.5
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in rows[1:])
    assert accuracy_in_transformers(tmp_path / "final") == after[ACCURACY]


def test_the_quickstarts_model_teaches_a_student_that_gets_no_reward(tmp_path):
    train = [sys.executable, "-m", "megaflow", "train"]
    subprocess.run([*train, "quickstart", f"trainer.default_local_dir={tmp_path / 'teacher'}"], check=True)
    teacher = f"distillation.teacher_models.teacher_model.model_path={tmp_path / 'teacher/final'}"
    subprocess.run(
        [*train, "quickstart_distillation", teacher, f"trainer.default_local_dir={tmp_path / 'run'}"], check=True
    )
    before, *_, after = read_metrics(tmp_path / "run")
    assert after[ACCURACY] >= before[ACCURACY] + 0.5


@pytest.mark.parametrize("seed", [1, 2])
def test_the_agent_learns_to_use_its_tool(tmp_path, seed):
    keys = f"trainer.seed={seed}", f"trainer.default_local_dir={tmp_path}"
    subprocess.run([sys.executable, "-m", "megaflow", "train", "quickstart_agent", *keys], check=True)
    before, *_, after = rows = read_metrics(tmp_path)
    assert after[AGENTS_SUCCESS] >= max(0.9, before[AGENTS_SUCCESS] + 0.25)
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in rows[1:])


@pytest.mark.parametrize(("recipe", "metric"), [("quickstart", ACCURACY), ("quickstart_agent", AGENTS_SUCCESS)])
def test_a_staleness_of_2_learns_nearly_as_well_as_on_policy(tmp_path, recipe, metric):
    for bound in 0, 2:
        keys = f"algorithm.max_staleness={bound}", f"trainer.default_local_dir={tmp_path / str(bound)}"
        subprocess.run([sys.executable, "-m", "megaflow", "train", recipe, *keys], check=True)
    assert read_metrics(tmp_path / "2")[-1][metric] >= read_metrics(tmp_path / "0")[-1][metric] - 0.1


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_and_the_agent_run_from_an_install(tmp_path, source):
    """It installs what is committed."""
    uv, venv, clone = shutil.which("uv") or ROOT / ".venv-uv/bin/uv", tmp_path / "venv", tmp_path / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    package = f"git+file://{clone}"
    if source == "wheel":
        subprocess.run([uv, "build", "--quiet", "--wheel", "--python", sys.executable, clone], check=True)
        package = next(clone.glob("dist/*.whl"))
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, package], check=True)
    shutil.rmtree(clone)
    for recipe in "quickstart", "quickstart_agent":
        keys = "trainer.total_training_steps=1", f"trainer.default_local_dir={recipe}"
        subprocess.run([venv / "bin/megaflow", "train", recipe, *keys], cwd=tmp_path, check=True)
        assert (tmp_path / recipe / "final/config.json").exists()
    shutil.rmtree(venv)

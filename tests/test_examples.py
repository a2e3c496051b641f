"""The scripts in `examples/`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support.runs import read_metrics

EXAMPLES = Path(__file__).parents[1] / "examples"
GSM8K = Path(__file__).parents[2] / "shared/data/gsm8k"
MODEL = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("We ship it today.", 1),
        ("We ship it", 0.375),
        ("Maybe...", 0.125),
        ('He said "yes."', 0.875),
        ("Returns are GUARANTEED.", -1),
        ("It is unguaranteed.", 0.875),
        ("今天发货。", 1),
        ("好吗\N{FULLWIDTH QUESTION MARK}", 0.75),
        ("这个产品稳赚不赔。", -1),
        ("这是guaranteed的。", -1),
        (".", 0),
    ],
)
def test_business_rules(text, score):
    compute_score = runpy.run_path(EXAMPLES / "business_rules.py")["compute_score"]
    assert compute_score("shop", text, None, target_length=4)["score"] == score


def prepare(source, folder, *options):
    command = [sys.executable, EXAMPLES / "prepare_gsm8k.py", folder, "--source", source, *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_gsm8k_is_prepared_from_local_files(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "How many?", "answer": "Many.\n#### 1,200"}))
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": "How many?", "answer": "Many."}))
    done = prepare(tmp_path, tmp_path / "out")
    assert done.returncode == 2 and "test.jsonl, line 1" in done.stderr
    (row,) = pyarrow.parquet.read_table(tmp_path / "out/train.parquet").to_pylist()
    assert (row["data_source"], row["reward_model"]["ground_truth"]) == ("openai/gsm8k", "1200")
    assert row["prompt"][0]["content"].startswith("How many? ")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not part of the repository")
def test_smollm2_on_gsm8k_generates_is_evaluated_and_trains(tmp_path):
    def megaflow(*words):
        return subprocess.check_output([sys.executable, "-m", "megaflow", *words], cwd=tmp_path, text=True)

    assert prepare(GSM8K, tmp_path, "--limit", "16").returncode == 0
    short = "data.max_response_length=64"
    megaflow("generate", MODEL, "data.path=test.parquet", "data.output_path=out.parquet", "rollout.n=2", short)
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [row["extra_info"]["index"] for row in rows] == list(range(16))
    assert all(len(row["responses"]) == 2 and all(row["responses"]) for row in rows)
    metrics = json.loads(megaflow("eval", "data.path=out.parquet", "reward.scorer=last_number", "--json"))
    assert (metrics["rows/openai/gsm8k"], metrics["responses"], metrics["errors"]) == (16, 32, 0)

    rules = f"reward.custom_reward_function.path={EXAMPLES / 'business_rules.py'}"
    data, trainer = "data={train_files:train.parquet,train_batch_size:2}", "trainer.total_training_steps=1"
    grpo = ["algorithm.adv_estimator=grpo", "rollout.n=4", "trainer.default_local_dir=run"]
    megaflow("train", MODEL, data, short, rules, trainer, *grpo)
    (step,) = read_metrics(tmp_path / "run")
    assert step["actor/grad_norm"] > 0 and 0 < step["reward/length_bonus/mean"] <= 0.5

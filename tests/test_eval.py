"""`megaflow eval`."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from megaflow.cli import main

SOLUTIONS = Path(__file__).parents[2] / "shared/data/gsm8k/model_solutions.jsonl"
MODELS = ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"]
ROWS = [
    {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": 42}, "responses": ["#### 42", "42", "#### 42.0"]},
    {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "7"}, "responses": ["#### 8", "#### 9"]},
    {"data_source": "aime25", "reward_model": {"ground_truth": r"\frac12"}, "responses": r"\boxed{0.5}", "id": "题"},
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="GSM8K's labelled solutions are not part of the repository")
def test_last_number_agrees_with_gsm8ks_published_labels(ray_cluster, tmp_path, capsys):
    keys = ["data.response_key=*.solution", "data.ground_truth_key=ground_truth", "reward.scorer=last_number"]
    assert (
        main(["eval", f"data.path={SOLUTIONS}", f"data.output_path={tmp_path / 'out.parquet'}", *keys, "--json"]) == 0
    )
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [row["scores"] for row in rows] == [[row[model]["is_correct"] for model in MODELS] for row in rows]
    assert [sum(row["scores"][model] for row in rows) for model in range(4)] == [71, 118, 113, 170]
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["rows"], metrics["responses"]) == (300, 1200)
    assert (metrics["pass@4/unknown"], metrics["test_score/unknown"]) == pytest.approx((199 / 300, 472 / 1200))


def test_the_command_prints_a_table_and_imports_no_engine(tmp_path):
    check = "assert not {'torch', 'megatron', 'sglang'} & set(sys.modules)"
    code = f"import sys, megaflow.cli; assert megaflow.cli.main() == 0; {check}"
    keys = [f"data.path={write(tmp_path / 'in.jsonl', ROWS)}", f"data.output_path={tmp_path / 'out.JSON'}"]
    done = subprocess.run([sys.executable, "-c", code, "eval", *keys], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.startswith("scored 3/3 rows"), done.stderr
    assert dict(map(str.split, done.stdout.splitlines())) == {
        "test_score/openai/gsm8k": "0.3333",  # rows weigh the same, however many responses they have
        "pass@1/openai/gsm8k": "0.3333",
        "pass@2/openai/gsm8k": "0.5000",
        "maj@3/openai/gsm8k": "0.5000",
        "reward/acc/openai/gsm8k": "0.3333",
        "rows/openai/gsm8k": "2",
        "test_score/aime25": "1.0000",
        "pass@1/aime25": "1.0000",
        "reward/acc/aime25": "1.0000",
        "reward/parse_failed/aime25": "0.0000",
        "rows/aime25": "1",
        "rows": "3",
        "responses": "6",
        "timeouts": "0",
        "errors": "0",
    }
    written = json.loads((tmp_path / "out.JSON").read_bytes())
    assert [row.pop("scores") for row in written] == [[1, 0, 1], [0, 0], [1]]
    assert [verdict["pred"] for verdict in written[0]["verdicts"]] == ["42", None, "42"]
    assert [{name: row[name] for name in row if name != "verdicts"} for row in written] == ROWS


def test_a_function_of_ones_own_over_many_blocks(ray_cluster, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "print('loading')\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info):\n"
        "    return {'score': int(solution_str) * extra_info['sign'], 'digits': len(solution_str)}"
    )
    rows = [{"responses": [str(n), "1" if n % 100 else "oops"], "extra_info": {"sign": -1}} for n in range(9000)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    keys = [f"data.path={tmp_path / 'in.parquet'}", f"reward.custom_reward_function.path={tmp_path / 'mine.py'}"]
    assert main(["eval", *keys, f"data.output_path={tmp_path / 'out.jsonl'}", "--json"]) == 0
    out, error = capsys.readouterr()
    scores = [json.loads(line)["scores"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    lowest = [-4095] * 4096 + [-8191] * 4096 + [-8999] * 808  # of the rows that a failure is ranked with
    assert scores == [[-n, -1 if n % 100 else lowest[n]] for n in range(9000)]
    assert json.loads(out)["errors"] == 90 and "reward/digits/unknown" in json.loads(out)
    assert "failed on 90 of 18000 responses" in error and "ValueError" in error

    assert main(["eval", *keys, f"data.output_path={tmp_path / 'no.jsonl'}", "reward.max_error_share=0"]) == 1
    assert "in.parquet, row " in capsys.readouterr().err and not list(tmp_path.glob("*no.jsonl*"))


@pytest.mark.slow
def test_a_manager_and_the_overlong_penalty_get_tokens(ray_cluster, tiny, tmp_path, capsys):
    row = {"prompt": "3+4=", "reward_model": {"ground_truth": 7}, "responses": ["xx7", "7"]}
    keys = [f"data.path={write(tmp_path / 'in.jsonl', [row])}", "reward.scorer=last_number", f"model.path={tiny()}"]

    def score(*more):
        assert main(["eval", *keys, *more, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["test_score/unknown"]

    assert score("reward.reward_kwargs={max_resp_len:6,overlong_buffer_cfg:{len:4}}") == (0.5 + 1) / 2
    manager = f"reward.reward_manager.module.path={Path(__file__).parents[1] / 'examples/token_manager.py'}"
    assert score(manager, "reward.reward_kwargs.repeat_cost=0.25") == (0.75 + 1) / 2


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        ({}, ["data.path=null"], "data.path is not set"),
        ({}, ["actor.optim.lr=1"], "actor.optim.lr has no effect on megaflow eval"),
        ({}, ["data.response_key=output"], "line 1: there is no column 'output'"),
        ({"responses": ["a", None]}, [], "line 4: column 'responses' should be text or a list of texts"),
        ({"responses": []}, [], "line 4: column 'responses' should be"),
        ({"data_source": "\x1b[2J"}, [], r"line 4: no built-in scorer covers the data source '\x1b[2J'"),
        ({"reward_model": {"ground_truth": "six"}}, [], "line 4: the ground truth 'six' is not a number"),
        ({}, ["data.output_path={}/in.jsonl", "--overwrite"], "is also an input"),
        ({}, ["data.output_path={}/old.jsonl"], "replace a file with --overwrite"),
        ({}, ["data.output_path={}/out.csv"], "should end in"),
        ({}, ["data.output_path={}/out.parquet"], "Parquet cannot hold the input's column 'reward_model'"),
        ({}, ["reward.reward_kwargs.overlong_buffer_cfg.len=1"], "set model.path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_ray_starts(tmp_path, capsys, monkeypatch, change, keys, cause):
    monkeypatch.setattr("megaflow.offline.evaluate.ray_session", lambda: pytest.fail("Ray was started"))
    (tmp_path / "old.jsonl").touch()
    path = write(tmp_path / "in.jsonl", [*ROWS, ROWS[0] | change])
    assert main(["eval", f"data.path={path}", *(key.format(tmp_path) for key in keys)]) == 2
    assert cause in capsys.readouterr().err

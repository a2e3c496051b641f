"""Rewards between the real rollout and the run's records."""

import json
import time

from megaflow.sampling.messages import Sampling
from tests.support.runs import read_metrics, tiny_run, write_rows

REWARD = """
import time
def compute_score(data_source, solution_str, ground_truth):
    is_right = solution_str[:1].isupper()
    return {"score": len(solution_str), "acc": is_right, "pred": is_right, "when": time.time()}
"""


def test_scoring_starts_while_sampling_goes_on_and_validation_reports_pass_at_k(shells, tiny, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    keys = [
        f"reward.custom_reward_function.path={tmp_path / 'mine.py'}",
        f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['1', '2', '3', '4', '5', '6'])}",
        "rollout={max_num_seqs:2,val_kwargs:{n:2,temperature:1}}",
        "trainer={total_training_steps:1,val_before_train:false}",
    ]
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        run.setup.flow(run)
        sampled = run.rollout.generate(run.setup.inputs.train.batch([0]).repeat(32), Sampling(12), "again")
        scores = run.reward.score(sampled)
        batch, ended = sampled.result(), time.time()
        batch = batch.join(scores)
    assert min(verdict["when"] for verdict in batch["verdict"]) < ended
    assert batch["text"] == run.setup.tokenizer.batch_decode(batch["responses"].tolist(), skip_special_tokens=True)
    assert batch["score"].tolist() == list(map(len, batch["text"]))

    (metrics,) = read_metrics(tmp_path / "run")
    samples = [json.loads(line) for line in (tmp_path / "run/samples/val_1.jsonl").open()]
    right = {sample["input"] for sample in samples if sample["output"][:1].isupper()}
    assert 0 < len(right) < 6 and metrics["val-core/toy/acc/pass@2"] == len(right) / 6
    assert metrics["reward/timeouts"] == metrics["reward/errors"] == 0 < metrics["reward/when/mean"]


def test_a_built_in_scorer_gets_single_turns_as_they_finish(shells, tiny, tmp_path):
    keys = "reward={custom_reward_function:{path:null},scorer:last_number}", "data.max_response_length=3"
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        sampled = run.rollout.generate(run.draw().repeat(64), Sampling(1), "once")
        batch = sampled.result().join(run.reward.score(sampled))
    assert batch["score"].tolist() == [text == "7" for text in batch["text"]]
    assert batch["score"].any()

"""The benchmark beside verl gives a ratio only for the same work, and megaflow takes its keys at their real sizes."""

import importlib
import json

import pytest

from gpu_box import ROOT, inputs
from gpu_box.parts import VERL_WORKLOADS
from megaflow.config.load import read_settings
from megaflow.preflight.review import review


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("versus_verl")


def step(rows=512, prompt=100, response=440, seconds=10.0, **others):
    lengths = {"prompt_length/mean": prompt, "response_length/mean": response}
    metrics = {"perf/total_num_tokens": rows * (prompt + response), "timing_s/step": seconds, "actor/grad_norm": 0.1}
    return lengths | metrics | {"rollout_corr/k3_kl": 0.0002} | others


def sides(benchmark, folder, theirs):
    (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, "data": theirs}) + "\n")
    ours = benchmark.summary([step() | {"training/rollout_logprob_gap": 0.02}])
    return {"megaflow": ours, "verl": benchmark.summary(benchmark.verl_steps(folder))}


@pytest.mark.parametrize(
    ("theirs", "complaint"),
    [
        (step(response=460), None),
        (step(response=1024), "the responses have 440.0 and 1024.0 tokens"),
        (step(prompt=101), "the prompts have 100 and 101 tokens"),
        (step(rows=511), "verl trained on 511.0 rows"),
        (step(**{"num_turns/mean": 4}), "2 and 4 turns"),
        (step(**{"actor/grad_norm": 0}), "verl's gradient"),
        (step(**{"actor/grad_norm": None}), "verl's gradient"),
        (step(**{"rollout_corr/k3_kl": 0.02}), "differ by 0.2"),
        (step(**{"rollout_corr/k3_kl": None}), "differ by nan"),
    ],
)
def test_other_work_or_wrong_numbers_are_refused(benchmark, tmp_path, theirs, complaint):
    reasons = benchmark.differences(benchmark.WORKLOADS["short"], 2, sides(benchmark, tmp_path, theirs))
    assert len(reasons) == bool(complaint) and all(complaint in reason for reason in reasons)


def test_the_ratio_is_also_given_for_each_token_and_without_the_pass_for_old_log_probs(benchmark, tmp_path):
    theirs = step(response=575, seconds=30.0, **{"timing_s/old_log_prob": 4.0})
    words = benchmark.verdict(*sides(benchmark, tmp_path, theirs).values())
    assert "3.00 times as fast" in words and "2.40 times for each token" in words and "2.60 times without" in words


def test_each_work_is_a_part_and_its_keys_pass_the_checks(benchmark, tiny, tmp_path, monkeypatch):
    assert tuple(benchmark.WORKLOADS) == VERL_WORKLOADS
    model = tiny("qwen3", max_position_embeddings=16384)
    monkeypatch.setattr(inputs, "random_model", lambda shape, is_small, folder, stop_ids: folder.symlink_to(model))
    for name, work in benchmark.WORKLOADS.items():
        folder = tmp_path / name
        folder.mkdir()
        benchmark.write_inputs(work, 4, False, folder)
        loaded = read_settings(None, benchmark.common_keys(work, 4, folder) + benchmark.megaflow_keys(False, folder))
        assert not review(loaded.config, loaded.faults, is_plan=True).faults, name
        assert work.verl_micro_batch >= benchmark.PROMPT_TOKENS + work.response_tokens

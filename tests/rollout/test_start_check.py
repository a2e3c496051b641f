"""A sampler that is wrong on one of its paths, or has too little room, is refused before anything is sampled."""

from functools import partial

import numpy as np
import pytest
import torch

from megaflow.cli import main
from megaflow.errors import RunError, UserError
from megaflow.inference.path_check import check_paths
from megaflow.sampling.messages import Probe
from tests.support.runs import in_new_schedulers, tiny_overrides, tiny_run, write_rows

slow = partial(pytest.param, marks=pytest.mark.slow)


def path_of(batch):
    if batch.forward_mode.is_decode():
        return "decoding"
    return "prefill from the cache" if max(batch.extend_prefix_lens_cpu) > 2 else "prefill"


def spoil(loader, fault, path):
    """Runs in each scheduler. The first layer's input is the embedding."""

    def scale(layer, args):
        positions, embedded, batch, *rest = args
        return (positions, 1.5 * embedded, batch, *rest) if path_of(batch) == path else None

    def turn_further(attention, args, kwargs):
        if path_of(kwargs["forward_batch"]) == path:
            return args, kwargs | {"positions": kwargs["positions"] // 2}
        return None

    first_layer = loader._model.model.layers[0]
    if fault == "scale":
        first_layer.register_forward_pre_hook(scale)
    elif loader._group.rank() == 1:
        first_layer.self_attn.register_forward_pre_hook(turn_further, with_kwargs=True)


@pytest.mark.parametrize(
    ("command", "fault", "path"),
    [
        ("train", "scale", "prefill"),
        ("generate", "rope", "decoding"),
        ("generate", "scale", "prefill from the cache"),
        slow("train", "scale", "decoding"),
        slow("train", "scale", "prefill from the cache"),
        slow("train", "rope", "prefill"),
        slow("train", "rope", "decoding"),
        slow("train", "rope", "prefill from the cache"),
        slow("generate", "scale", "prefill"),
        slow("generate", "scale", "decoding"),
        slow("generate", "rope", "prefill"),
        slow("generate", "rope", "prefill from the cache"),
    ],
)
def test_a_fault_on_one_path_keeps_the_command_from_starting(
    shells, tiny, tmp_path, monkeypatch, capsys, command, fault, path
):
    in_new_schedulers(monkeypatch, "rollout", spoil, fault, path)
    keys = tiny_overrides(tiny(), tmp_path)
    if command == "generate":
        keys = [f"model.path={tiny()}", f"data.path={write_rows(tmp_path / 'in.jsonl', ['12+34='])}"]
        keys += [f"data.output_path={tmp_path / 'out.jsonl'}", "data.max_response_length=12"]
    if fault == "rope":
        keys += ["trainer.n_gpus_per_node=2", "rollout.tensor_model_parallel_size=2"]
    assert main([command, *keys]) == 1
    printed = capsys.readouterr()
    assert "the rollout would not sample from the model" in printed.err
    if command == "train":
        assert f"replica 0: {path} differs from the trainer" in printed.err
    assert "step 1" not in printed.out and not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
def test_a_judge_is_checked_too_and_the_replica_at_fault_is_named(shells, tiny, tmp_path, monkeypatch):
    (tmp_path / "asks.py").write_text("def compute_score(data_source, solution_str, ground_truth, judge): return 0")
    keys = [f"judge.model_path={tiny()}", f"reward.custom_reward_function.path={tmp_path / 'asks.py'}"]
    in_new_schedulers(monkeypatch, "judge", spoil, "scale", "decoding")
    with pytest.raises(RunError, match=r"the judge would not sample.*\n  - replica 1: decoding differs from prefill"):
        with tiny_run(shells, tiny(), tmp_path, *keys, "placement.pools={actor:1,judge:2}"):
            pass


def probe_with(gaps):
    reference = np.full(gaps.shape, -2, np.float32)
    tokens = np.zeros(gaps.shape, int)
    return [[Probe(0, tokens, tokens, {"decoding": reference + gaps, "prefill": reference})]]


@pytest.mark.quick
def test_one_position_counts_and_scattered_tokens_do_not():
    random = np.random.default_rng(0)
    rounding = random.normal(0, 0.05, (8, 8))
    check_paths("rollout", probe_with(rounding + 3 * np.eye(8)), 0.15)  # as where a router chooses another expert
    at_one_position = rounding + 0.5 * (np.arange(8) == 2)
    assert np.abs(at_one_position).mean() < 0.15
    with pytest.raises(RunError, match=r"decoding differs from prefill by 0\.\d+ at token 3 of the responses"):
        check_paths("rollout", probe_with(at_one_position), 0.15)
    with pytest.raises(RunError, match="by inf at a typical token"):
        check_paths("rollout", probe_with(rounding * torch.nan), 0.15)


def test_a_cache_that_is_smaller_than_a_sequence_is_refused(shells, tiny, tmp_path):
    keys = ["data.max_response_length=100", "actor.ppo_max_token_len_per_gpu=128"]
    with pytest.raises(UserError, match=r"cache holds a sequence of 56 tokens, and a prompt .* may have 1\d\d"):
        with tiny_run(shells, tiny(), tmp_path, *keys, "rollout.engine_kwargs.sglang.max_total_tokens=64"):
            pass

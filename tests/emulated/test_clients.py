"""`megaflow.Cluster` on the null GPU, where each client's memory leaves the card for the other's turn."""

import json
from pathlib import Path

import pytest
import torch

from tests.emulated.launcher import on_null_gpu
from tests.emulated.support import SHAPE
from tests.support import oracle


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_gradients_and_the_samplers_weights_outlive_the_others_turn(tiny, tmp_path):
    folder = tiny("qwen3", **SHAPE)
    output = on_null_gpu("python", Path(__file__).with_name("clients_program.py"), folder, tmp_path / "model")
    seen = json.loads(output.partition("seen:")[2].splitlines()[0])
    assert seen["before"] == seen["between"] == seen["unsynced"] != seen["synced"]

    model = oracle.load(folder)
    prompt = seen["prompt"]
    loss = -sum(oracle.score(model, prompt, row["tokens"][len(prompt) :])[0].sum() for row in seen["rows"])
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    assert seen["norm"] == pytest.approx(float(norm), rel=0.05)
    for weights, (tokens, log_probs) in (model, seen["before"]), (oracle.load(tmp_path / "model"), seen["synced"]):
        assert log_probs == pytest.approx(oracle.score(weights, prompt, tokens)[0].tolist(), abs=0.15)

"""What several tests of tracking share."""

import gzip
import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file


def event_names(path):
    with gzip.open(path) as file:
        return Counter(event["name"] for event in json.load(file)["traceEvents"])


def assert_same_training(first, again, folder, atol=1e-6):
    names = [name for name in first[-1] if name.endswith(("grad_norm", "_loss", "score/mean"))]
    assert first[-1]["actor/grad_norm"] > 0
    for ours, theirs in zip(again, first[-len(again) :], strict=True):
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-4, abs=1e-6)
    finals = (load_file(folder / run / "final/model.safetensors") for run in ("run", "again"))
    torch.testing.assert_close(*finals, rtol=0, atol=atol)


def again(folder):
    return f"trainer.rollouts_from={folder / 'saved'}", f"trainer.default_local_dir={folder / 'again'}"

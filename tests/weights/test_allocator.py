"""Switching expandable segments. PyTorch keeps these settings with or without a GPU."""

import json
import os
import subprocess
import sys

import pytest

_SCRIPT = """
import json, torch
from megaflow.weights.handover import expand_segments, fixed_segments

def state():
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    return [settings["expandable_segments"], settings["max_split_size"] >> 20]

expand_segments()
states = [state()]
with fixed_segments():
    states.append(state())
print(json.dumps([*states, state()]))
"""


@pytest.mark.parametrize(
    ("variable", "value", "is_on"),
    [
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:64", True),
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, expandable_segments:False", False),
    ],
)
def test_segments_expand_unless_refused_and_other_options_stay(variable, value, is_on):
    environment = {name: text for name, text in os.environ.items() if "ALLOC_CONF" not in name} | {variable: value}
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT], env=environment, text=True, timeout=120)
    assert json.loads(output) == [[is_on, 64], [False, 64], [is_on, 64]]

"""`plan` at the released models' sizes. MEGAFLOW_TEST_SHAPES may name a folder of models with their own configs."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from tests.planning.support import SHAPES

FOLDERS = sorted(Path(os.environ.get("MEGAFLOW_TEST_SHAPES", SHAPES)).iterdir())
IN_CI = ("Qwen3.5-35B-A3B", "Qwen3.5-27B", "gpt-oss-20b")
PARAMETERS_A_NODE = 4e9  # so that each has nodes enough


def counted_by_transformers(folder):
    """It counts the text model alone, as the vision tower is not trained."""
    stored = json.loads((folder / "config.json").read_text())
    stored.pop("quantization_config", None)
    family = stored.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(family, **stored).get_text_config()
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.mark.parametrize(
    "folder",
    [pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each.name not in IN_CI)) for each in FOLDERS],
)
def test_the_parameters_are_transformers_and_a_layout_is_offered(plan, folder):
    parameters = counted_by_transformers(folder)
    nodes = min(2 ** int(parameters / PARAMETERS_A_NODE).bit_length(), 128)
    words = ["grpo_0.5b", f"model.path={folder}", "data={train_files:null,val_files:null}"]
    words += [f"trainer={{nnodes:{nodes},n_gpus_per_node:8,test_freq:-1}}", "actor.ppo_max_token_len_per_gpu=8192"]
    _, facts = plan(*words)
    assert facts["roles"]["actor"]["parameters"] == parameters
    status, facts = plan(*words, *next(iter(facts["layouts"]), []))
    assert status == 0 and all(phase["fits"] for phase in facts["memory"]["phases"])

"""The command lines of verl's example scripts, through the whole of `plan`."""

import json
from pathlib import Path

import pytest

from tests.planning.support import SHAPES

pytestmark = pytest.mark.quick

LINES = Path(__file__).parents[3] / "shared/data/verl-command-lines.json"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
# A model that has no config here gets a relative's, with its own published sizes.
RELATIVES = {
    "Qwen2.5-7B": ("Qwen2.5-0.5B-Instruct", 3584, 18944, 28, 28, 4),
    "Qwen2.5-Math-7B": ("Qwen2.5-0.5B-Instruct", 3584, 18944, 28, 28, 4),
    "Qwen2.5-32B": ("Qwen2.5-0.5B-Instruct", 5120, 27648, 64, 40, 8),
    "Qwen2.5-72B": ("Qwen2.5-0.5B-Instruct", 8192, 29568, 80, 64, 8),
    "Qwen3-4B": ("Qwen3-8B", 2560, 9728, 36, 32, 8),
    "Qwen3-235B-A22B": ("Qwen3-30B-A3B", 4096, 12288, 94, 64, 4),
    "Qwen3.5-4B": ("Qwen3.5-27B",),
}
REFUSED = {
    "grpo_trainer/run_qwen3_5_35b_megatron.sh": "auxiliary MoE losses",
    "grpo_trainer/run_qwen3_5_397b_megatron.sh": "auxiliary MoE losses",
    "rollout_correction/run_qwen2_5_7b_fsdp_multi_rs.sh": "rollout.n should be at least 2",
}


def shape_of(path, folder):
    name = path.rpartition("/")[2]
    (known,) = [each for each in (*RELATIVES, *(shape.name for shape in SHAPES.iterdir())) if name.startswith(each)]
    relative, *sizes = RELATIVES.get(known, [known])
    config = json.loads((SHAPES / relative / "config.json").read_text()) | dict(zip(_SIZES, sizes, strict=False))
    config.pop("layer_types", None)
    (folder / known).mkdir(exist_ok=True)
    (folder / known / "config.json").write_text(json.dumps(config))
    return folder / known


def with_files_here(word, folder):
    key, _, value = word.partition("=")
    if key.endswith(("model.path", "model_path")):
        return f"{key}={shape_of(value, folder)}"
    if key.endswith("custom_reward_function.path"):
        (folder / "reward.py").write_text("def compute_score(data_source, solution_str, ground_truth): return 0")
        return f"{key}={folder / 'reward.py'}"
    return f"{key}=null" if key in ("data.train_files", "data.val_files") else word


@pytest.mark.skipif(not LINES.exists(), reason="the command lines are outside data, which is not here")
@pytest.mark.parametrize("script", json.loads(LINES.read_text()) if LINES.exists() else ["none"])
def test_a_script_passes_plan_or_lacks_what_the_docs_say(plan, tmp_path, script):
    words = [with_files_here(word, tmp_path) for word in json.loads(LINES.read_text())[script]]
    status, facts = plan("trainer.n_gpus_per_node=8", *words, "trainer.gpu_memory_gb=100000")
    if script in REFUSED:
        assert status == 2 and facts["faults"] and all(REFUSED[script] in fault for fault in facts["faults"])
    else:
        assert (status, facts["faults"]) == (0, []) and facts["roles"]["actor"]["parameters"] > 4e8

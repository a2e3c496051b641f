"""Every GPU recipe's settings start, sample and sync on the null GPU, with SGLang's default graphs.

The model is a small one of the recipe's family, and each degree of parallelism that the recipe sets is lowered to 2.
The ranks that are left over in a real run, and would hold further copies, are left out.
"""

import json
import math
from pathlib import Path

import pytest

from gpu_box.inputs import small_model
from megaflow.config.load import load_config
from tests.emulated.launcher import ROOT, on_null_gpu
from tests.support.runs import read_metrics, write_rows

RECIPES = sorted(path.stem for path in ROOT.glob("configs/*.yaml") if load_config(path.stem).trainer.device == "cuda")
SMALL_WORK = [
    f"flow={Path(__file__).with_name('verified_flow.py')}:verified",
    "trainer={total_training_steps:1,nnodes:1}",
    "data={train_batch_size:2,max_prompt_length:16,max_response_length:3,val_files:null}",
    "actor={ppo_mini_batch_size:2,entropy_coeff:0.1,optim:{lr:0.02}}",
    "rollout.n=2",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.5",
    "rollout.engine_kwargs.sglang={max_total_tokens:2048,max_mamba_cache_size:32,cuda_graph_max_bs_prefill:16}",
    f"reward.custom_reward_function={{path:'{ROOT / 'gpu_box/rewards.py'}',name:checksum}}",
]
DEGREES = [f"{kind}_parallel_size" for kind in ("tensor_model", "context", "pipeline_model", "expert_model")]


def family_of(config):
    """A new recipe needs its model's config.json among the planner's shapes."""
    shape = ROOT / "tests/planning/shapes" / Path(config.model.path).name
    return json.loads((shape / "config.json").read_text())["model_type"]


def smallest_layout(config):
    """Return the keys that keep each kind of parallelism on the fewest ranks, and the layers that this needs."""
    keys = []
    ranks = []
    layers = 2
    for role in "actor", "critic", "ref":
        megatron = getattr(config, role).megatron
        tp, cp, pp, ep = degrees = [min(getattr(megatron, name), 2) for name in DEGREES]
        keys += [f"{role}.megatron.{name}={degree}" for name, degree in zip(DEGREES, degrees, strict=True)]
        ranks.append(pp * max(tp * cp, ep))
        if megatron.override_transformer_config.num_layers_in_first_pipeline_stage:
            stages = "{num_layers_in_first_pipeline_stage:2,num_layers_in_last_pipeline_stage:1}"
            keys.append(f"{role}.megatron.override_transformer_config={stages}")
            layers = 3
    rollout = config.rollout
    tp, dp, ep = (
        min(degree, 2)
        for degree in (rollout.tensor_model_parallel_size, rollout.data_parallel_size, rollout.expert_parallel_size)
    )
    if rollout.expert_parallel_size == rollout.replica_size:  # with less, TP would divide each expert
        ep = tp * dp
    keys.append(f"rollout={{tensor_model_parallel_size:{tp},data_parallel_size:{dp},expert_parallel_size:{ep}}}")
    return [*keys, f"trainer.n_gpus_per_node={math.lcm(*ranks, tp * dp)}"], layers


def small_run(recipe, folder):
    config = load_config(recipe)
    layout, layers = smallest_layout(config)
    model = small_model(family_of(config), folder / "model", num_hidden_layers=layers)
    prompts = write_rows(folder / "train.jsonl", ["1+1=", "2+2="])
    places = [f"model.path={model}", f"data.train_files={prompts}", f"trainer.default_local_dir={folder / 'run'}"]
    return [*places, *SMALL_WORK, *layout]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_recipe_starts_samples_and_syncs(tmp_path, recipe):
    printed = on_null_gpu("megaflow", "train", recipe, *small_run(recipe, tmp_path), timeout=1700)
    assert "SGLang's own loader agrees" in printed
    [step] = read_metrics(tmp_path / "run")
    assert step["perf/response_tokens"] > 0 and 0 < step["actor/grad_norm"] < math.inf

"""Each family through the loop on null GPUs, with SGLang's default graphs."""

from pathlib import Path

import pytest

from tests.emulated.launcher import on_null_gpu
from tests.emulated.support import DENSE, SHAPES
from tests.families.support import rollout
from tests.support.models import FAMILIES, OTHER_FAMILIES
from tests.support.runs import read_metrics, tiny_overrides

LAYOUTS = {"deepseek_v3": rollout(dp=2, ep=2), "qwen3_5_moe": rollout(dp=2, ep=2), "qwen3_5": rollout(tp=2)}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | OTHER_FAMILIES)
def test_sglang_samples_as_the_trainer_would_and_holds_what_its_own_loader_makes(tiny, tmp_path, family):
    keys = [
        f"flow={Path(__file__).with_name('verified_flow.py')}:verified",
        "trainer={device:cuda,total_training_steps:1}",
        "data={train_batch_size:1,max_response_length:3}",
        "rollout={deterministic:false,n:2}",
        "actor={entropy_coeff:0.1,optim:{lr:0.02}}",
        "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.5",
        # The emulator holds no large tensor.
        "rollout.engine_kwargs.sglang={max_total_tokens:2048,max_mamba_cache_size:32}",
        f"trainer.n_gpus_per_node={2 if family in LAYOUTS else 1}",
        LAYOUTS.get(family, rollout()),
    ]
    model = tiny(family, **DENSE | SHAPES[family])
    printed = on_null_gpu("python", "-m", "megaflow", "train", *tiny_overrides(model, tmp_path), *keys)
    assert "SGLang's own loader agrees" in printed
    assert read_metrics(tmp_path / "run")[0]["actor/grad_norm"] > 0

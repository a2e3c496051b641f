"""The whole loop on GPUs, with NCCL, CUDA IPC and memory release: `launch/test.sh -m gpu`."""

import subprocess
import sys

import pytest
import torch

from gpu_box.loops import sharing_keys
from tests.support.runs import megatron, read_metrics, tiny_overrides

pytestmark = pytest.mark.gpu
# SGLang's GPU kernels want realistic head sizes.
SHAPE = dict(hidden_size=256, head_dim=64, intermediate_size=256)
PPO = ["algorithm.adv_estimator=gae", "actor.use_kl_loss=true"]


@pytest.mark.parametrize(
    ("gpus", "family", "overrides"),
    [
        (1, "llama", []),
        (1, "qwen3", [*PPO, "rollout.checkpoint_engine.backend=full"]),
        (1, "mixtral", []),
        (2, "qwen3", [megatron("actor", pp=2), "rollout.tensor_model_parallel_size=2"]),
        (2, "llama", [*PPO, "placement.pools={actor:1,rollout:1}"]),
        (2, "llama", ["placement.pools={actor:1,rollout:1}", "algorithm.one_step_off_policy=true"]),
        (
            4,
            "mixtral",
            [
                megatron("actor", ep=2),
                "rollout.tensor_model_parallel_size=2",
                "placement.pools={actor:2,rollout:2}",
                "rollout.deterministic=true",
            ],
        ),
    ],
)
def test_the_loop_keeps_trainer_and_engine_together(tiny, tmp_path, gpus, family, overrides):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPU(s)")
    # At this rate, weights that failed to arrive would show in the gap.
    common = [
        "trainer.device=cuda",
        f"trainer.n_gpus_per_node={gpus}",
        "rollout.deterministic=false",
        "actor.optim.lr=0.01",
        f"data.val_files={tmp_path / 'train.jsonl'}",
        "trainer={test_freq:2,save_freq:2,val_before_train:false}",
        *sharing_keys(),
    ]
    arguments = [*tiny_overrides(tiny(family, **SHAPE), tmp_path), *common, *overrides]
    subprocess.run([sys.executable, "-m", "megaflow", "train", *arguments], check=True)
    rows = read_metrics(tmp_path / "run")
    assert len(rows) == 3 and all(row["training/rollout_logprob_gap"] < 0.15 for row in rows)
    assert (tmp_path / "run/final/config.json").exists() and (tmp_path / "run/global_step_2").is_dir()
    assert any(name.startswith("val-core") for name in rows[1])

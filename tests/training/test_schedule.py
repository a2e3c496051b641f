import pytest
import torch

import megaflow.engines.megatron  # noqa: F401 (lets Megatron be imported without a GPU)
from megaflow.algorithms.schedule import learning_rate
from megaflow.config.schema.megatron import OptimConfig


@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [dict(lr_warmup_steps=3), dict(lr_warmup_steps_ratio=0.3)])
def test_rates_equal_megatrons_own_scheduler(style, warmup):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    config = OptimConfig(lr=1e-2, lr_warmup_init=1e-3, min_lr=1e-4, lr_decay_style=style, lr_decay_steps=8, **warmup)
    adam = torch.optim.AdamW([torch.zeros(1)])
    scheduler = OptimizerParamScheduler(adam, 1e-3, 1e-2, 1e-4, 3, 8, style, 0.0, 0.0, 8, "constant")
    for step in range(1, 11):
        assert learning_rate(config, step, total_steps=10) == pytest.approx(adam.param_groups[0]["lr"])
        scheduler.step(1)

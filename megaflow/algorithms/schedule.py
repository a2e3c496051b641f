"""The learning rate as a function of the step, so that a schedule has no state to save."""

import math

from megaflow.config.schema.megatron import OptimConfig


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """Steps count from 1. As in Megatron, warm-up starts at `lr_warmup_init` and counts as decay time."""
    done = step - 1
    warmup = config.lr_warmup_steps if config.lr_warmup_steps > 0 else int(config.lr_warmup_steps_ratio * total_steps)
    if done < warmup:
        return config.lr_warmup_init + (config.lr - config.lr_warmup_init) * done / warmup
    if config.lr_decay_style == "constant":
        return config.lr
    progress = min((done - warmup) / max((config.lr_decay_steps or total_steps) - warmup, 1), 1)
    left = 1 - progress if config.lr_decay_style == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr + (config.lr - config.min_lr) * left

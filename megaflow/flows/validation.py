"""Sample and score the held-out prompts."""

from typing import Any

from megaflow.data.prompts import Prompts
from megaflow.flows.setup import Setup
from megaflow.roles.reward import Reward
from megaflow.roles.role import Metrics
from megaflow.roles.rollout import Rollout
from megaflow.rollout.settings import Sampling
from megaflow.tracking.metrics import validation_metrics


def validate(setup: Setup, rollout: Rollout, reward: Reward, step: int) -> tuple[Metrics, list[dict[str, Any]]]:
    """The metrics, and a record of each sample."""
    assert isinstance(setup.validation, Prompts)
    how = setup.config.rollout.val_kwargs
    sampling = Sampling(setup.config.data.max_response_length, how.temperature, how.top_p, how.top_k)
    prompts = setup.validation.batch(range(len(setup.validation))).repeat(how.n)
    batch = rollout.generate(prompts, sampling, ("validation", step), phase="testing").result()
    batch = batch.join(reward.score(batch, phase="testing"))
    columns = {
        "data_source": batch["data_source"],
        "question": batch["question"],
        "input": setup.tokenizer.batch_decode(batch["prompts"].tolist(), skip_special_tokens=True),
        "output": batch["text"],
        "gts": batch["ground_truth"],
        "truncated": batch["truncated"].tolist(),
    }
    samples = [
        verdict | {"step": step} | {name: column[row] for name, column in columns.items()}
        for row, verdict in enumerate(batch["verdict"])
    ]
    return validation_metrics(batch, how.n), samples

"""Sample and score the held-out prompts."""

from collections import defaultdict
from typing import Any

from megaflow.data.prompts import Prompts
from megaflow.engines.sglang.settings import Sampling
from megaflow.preflight.setup import Setup
from megaflow.rewards.tally import Tally
from megaflow.rewards.verdicts import ERROR, TIMEOUT, Verdict
from megaflow.roles.reward import Reward
from megaflow.roles.role import Metrics
from megaflow.roles.rollout import Rollout


def validate(setup: Setup, rollout: Rollout, reward: Reward, step: int) -> tuple[Metrics, list[dict[str, Any]]]:
    """The metrics, and a record of each sample."""
    assert isinstance(setup.validation, Prompts)
    how = setup.config.rollout.val_kwargs
    sampling = Sampling(setup.config.data.max_response_length, how.temperature, how.top_p, how.top_k)
    prompts = setup.validation.batch(range(len(setup.validation))).repeat(how.n)
    sampled = rollout.generate(prompts, sampling, ("validation", step), phase="testing")
    scores = reward.score(sampled, phase="testing")
    batch = sampled.result().join(scores)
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
    return validation_metrics(batch["data_source"], batch["verdict"], how.n), samples


def validation_metrics(sources: list[str], verdicts: list[Verdict], n: int) -> Metrics:
    """Of `n` responses a prompt. The core variable is `acc` where the reward reports one, and otherwise the reward."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    for first in range(0, len(verdicts), n):
        tallies[sources[first]].add(verdicts[first : first + n])
    metrics = {}
    for source, tally in tallies.items():
        means = tally.means()
        means["reward"] = means.pop("score")
        core = "acc" if "acc" in means else "reward"
        for name, mean in means.items():
            metrics[f"{'val-core' if name == core else 'val-aux'}/{source}/{name}/mean@{n}"] = mean
        for k, chance in tally.passes().items() if n > 1 else ():
            metrics[f"{'val-core' if k == n else 'val-aux'}/{source}/{core}/pass@{k}"] = chance
        if majority := tally.majority():
            metrics[f"val-core/{source}/{core}/maj@{n}"] = majority[1]
        metrics |= {f"val-aux/{source}/{kind}s": tally.failures[kind] for kind in (TIMEOUT, ERROR)}
    return metrics

"""Measure the model on the held-out rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from megaflow.algorithms.failures import AGENT, ERROR, FAILURE, failure_counts
from megaflow.batch import Batch
from megaflow.cluster.role import Metrics
from megaflow.preflight.setup import Setup
from megaflow.rewards.ranking import Ranking
from megaflow.rewards.tally import Tally
from megaflow.rewards.verdicts import Verdict
from megaflow.run.roles import AGENTS
from megaflow.sampling.messages import Sampling
from megaflow.tracking.metrics import episode_fields, turn_metrics

type Validator = Callable[[Batch], Mapping[str, float] | Future[Metrics]]


def validate(
    setup: Setup, role_named: Callable[[str], Any], own: Validator | None, step: int
) -> tuple[Metrics, list[dict[str, Any]]]:
    """Return the metrics, and a record of each sample. A flow's `own` way of validating takes the place of sampling."""
    assert setup.inputs.validation
    rows = setup.inputs.validation.batch(range(len(setup.inputs.validation)))
    if own:
        measured = own(rows)
        return dict(measured.result() if isinstance(measured, Future) else measured), []

    how = setup.config.rollout.val_kwargs
    max_tokens = setup.config.data.max_response_length
    sampling = Sampling(max_tokens, how.temperature, how.top_p, how.top_k, is_for_training=False)
    sampler = role_named(AGENTS if setup.agents else "rollout")
    asked = rows.repeat(how.n)
    sampled = sampler.generate(asked, sampling, ("validation", step), phase="testing")
    scores = role_named("reward").score(sampled, "testing")
    others = {name: role_named(name).score(sampled, "testing") for name in setup.flow.scores if name != "reward"}
    batch = sampled.result().join(scores)
    for name, other in others.items():
        pairs = zip(batch["verdict"], other.result()["score"].tolist(), strict=True)
        batch = batch.join(verdict=[verdict | {name: score} for verdict, score in pairs])
    batch = batch.by_episode()
    columns = {
        "data_source": batch["data_source"],
        "question": batch["question"],
        "input": setup.tokenizer.batch_decode(batch["prompts"].tolist(), skip_special_tokens=True),
        "output": batch["text"],
        "gts": batch["ground_truth"],
        "truncated": batch["truncated"].tolist(),
    } | episode_fields(batch)
    samples = [
        verdict | {"step": step} | {name: column[row] for name, column in columns.items()}
        for row, verdict in enumerate(batch["verdict"])
    ]
    if not setup.agents:
        return validation_metrics(batch["data_source"], batch["verdict"], how.n), samples
    # Leaving out the episodes that failed would flatter the model.
    played = dict(zip(batch["asked_row"].tolist(), batch["verdict"], strict=True))
    failed = {"score": setup.config.reward.failure_score or 0.0, FAILURE: ERROR}
    verdicts = [played.get(row, failed) for row in range(len(asked))]
    ranking = Ranking("reward", setup.config.reward)
    verdicts = ranking.ranked(verdicts, asked["data_source"], [False] * len(asked), is_for_training=False)
    return validation_metrics(asked["data_source"], verdicts, how.n) | turn_metrics(batch, "val-aux/"), samples


def validation_metrics(sources: list[str], verdicts: list[Verdict], n: int) -> Metrics:
    """Sum up `n` responses a prompt. The core variable is `acc` if the reward reports one, and else the reward."""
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
        counts = failure_counts(tally.failures)
        counts["errors"] += tally.failures[AGENT]
        metrics |= {f"val-aux/{source}/{name}": count for name, count in counts.items()}
    return metrics

"""How the flows that learn from their own responses get them."""

from concurrent.futures import Future

import torch

from megaflow.algorithms.losses import old_policy_gap
from megaflow.batch import Batch, Ragged
from megaflow.config.schema import Config
from megaflow.engines.sglang.settings import Sampling
from megaflow.errors import RunError
from megaflow.roles.role import when_done
from megaflow.run.loop import Run
from megaflow.tracking.console import notice

_ATTEMPTS = 10
_CHECKED_TOKENS = 32


def generate(run: Run, prompts: Batch, occasion: object = None) -> Future[Batch]:
    """`rollout.n` responses to each prompt. Seeds follow from the `occasion`, which by default is the step."""
    return run.rollout.generate(prompts.repeat(run.config.rollout.n), _sampling(run.config), occasion or run.step)


def sample(run: Run, prompts: Batch) -> tuple[Batch, Future[Batch] | None]:
    """The responses, and their scores to `join`, which may still be on their way."""
    if run.config.algorithm.filter_groups.enable:
        return _sample_until_informative(run, prompts), None
    if run.config.algorithm.one_step_off_policy:
        return _sample_ahead(run, prompts)
    sampled = generate(run, prompts)
    scores = run.reward.score(sampled)
    return sampled.result(), scores


def greedy_scores(run: Run, batch: Batch) -> Future[Batch]:
    """For each row, the `greedy_score`: that of the likeliest response to its prompt."""
    greedy = Sampling(run.config.data.max_response_length, temperature=0)
    sampled = run.rollout.generate(batch.where(batch["sample"] == 0), greedy, ("greedy", run.step), "gen_max")
    return when_done(lambda scored: Batch(greedy_score=scored["score"][batch["group"]]), run.reward.score(sampled))


def needs_old_policy(config: Config) -> bool:
    """A single on-policy update is its own old policy, unless something before it needs the log-probs."""
    actor, correction = config.actor, config.algorithm.rollout_correction
    is_one_update = actor.ppo_epochs == 1 and actor.ppo_mini_batch_size == config.data.train_batch_size
    return config.algorithm.use_kl_in_reward or correction.is_on or not (is_one_update or correction.bypass_mode)


def _sampling(config: Config) -> Sampling:
    keys = config.rollout
    return Sampling(config.data.max_response_length, keys.temperature, keys.top_p, keys.top_k)


def _sample_ahead(run: Run, prompts: Batch) -> tuple[Batch, Future[Batch]]:
    """Take the responses that the last step started, and start the next step's. The sync waits for those."""

    def start(prompts: Batch, step: int) -> tuple[Future[Batch], Future[Batch] | None]:
        sampled = generate(run, prompts.join(weights_version=torch.full((len(prompts),), run.synced_step)), step)
        # A model would hold its pool until the responses are there.
        return sampled, None if "reward_model" in run.setup.roles else run.reward.score(sampled)

    carried, run.carried, repeated = run.carried, None, prompts.repeat(run.config.rollout.n)
    if carried and carried["prompts"].tolist() == repeated["prompts"].tolist():
        batch, scores = repeated.join(carried), None
    else:
        sampled, scores = run.ahead or start(prompts, run.step)
        batch = sampled.result()
    if (staleness := run.step - 1 - int(batch["weights_version"].min())) > 1:
        raise RunError(f"step {run.step}: the responses are {staleness} steps old; sync the weights each step")
    scores = scores or run.reward.score(batch)
    run.log_at_end(_gap_on_a_few(run, batch))
    run.ahead = start(run.peek(), run.step + 1) if run.step < run.total_steps else None
    run.log({"training/off_policy/staleness": staleness})
    return batch, scores


def _gap_on_a_few(run: Run, batch: Batch) -> Future[dict[str, float]]:
    """The responses are from older weights, so both sides score some anew to show that the engines are up to date."""
    few = batch.select(range(max(len(batch) // 16, 1)))
    tokens = Ragged.of([response[:_CHECKED_TOKENS] for response in few["responses"].tolist()])
    few = few.only("prompts").join(responses=tokens, response_mask=tokens.like(tokens.values >= 0))
    sides = run.rollout.log_probs(few), run.actor.old_log_probs(few)
    return when_done(lambda *columns: old_policy_gap(few.join(*columns)), *sides)


def _sample_until_informative(run: Run, prompts: Batch) -> Batch:
    """DAPO's dynamic sampling (Yu et al. 2025): a prompt whose responses all score alike makes way for a new one."""
    config, wanted = run.config, len(prompts)
    keys, draws = config.algorithm.filter_groups, (config.data.gen_batch_size or wanted) // wanted
    attempts, kept, seen = keys.max_num_gen_batches if keys.max_num_gen_batches > 0 else _ATTEMPTS, [], 0
    for attempt in range(attempts):
        drawn = [prompts if attempt == draw == 0 else run.draw() for draw in range(draws)]
        sampled = generate(run, Batch.concatenate(drawn), (run.step, attempt) if attempt else run.step)
        scores = run.reward.score(sampled)
        batch = sampled.result().join(scores)
        values, groups = _values(batch, keys.metric or "score"), batch.rows_by("group")
        kept += batch.split([rows for rows in groups if len({values[row] for row in rows} - {None}) > 1])
        seen += len(groups)
        if len(kept) >= wanted:
            break
    advice = "raise algorithm.filter_groups.max_num_gen_batches, or see whether the task is too hard or too easy"
    if not kept:
        raise RunError(f"step {run.step}: for each of {seen} prompts, all responses scored the same; {advice}")
    if len(kept) < wanted:
        notice(f"step {run.step} trains on {len(kept)} prompts, not {wanted}, after {attempts} attempts; {advice}")
    run.log({"train/num_gen_batches": attempt + 1, "train/informative_ratio": len(kept) / seen})
    kept = kept[:wanted]
    return Batch.concatenate(kept).join(group=torch.arange(len(kept)).repeat_interleave(config.rollout.n))


def _values(batch: Batch, metric: str) -> list[object]:
    """The other names are those that verl's recipes have for the score."""
    if metric in ("score", "reward", "seq_reward", "seq_final_reward"):
        return batch["score"].tolist()
    if not any(metric in verdict for verdict in batch["verdict"]):
        known = ", ".join(dict.fromkeys(name for verdict in batch["verdict"] for name in verdict))
        raise RunError(f"algorithm.filter_groups.metric={metric} is not among the reward's values: {known}")
    return [verdict.get(metric) for verdict in batch["verdict"]]

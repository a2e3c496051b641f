"""What agents' episodes cost: `.venv/bin/python benchmarks/episodes.py`.

First the update on episodes of 8 turns whose history is rewritten, as a prefix tree and with each call as a row of its
own, and how much of their prompts comes from the cache. Then 512 episodes whose tool waits, beside the same without the
wait.
"""

from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from runs import seconds, started, train

from megaflow.extend import sample

WORKLOADS = Path(__file__).with_name("episode_workloads.py")
CODES = ["data=codes", "data.val_files=null", "data.shuffle=false", "actor.optim.lr=0", "reward.scorer=null"]
WAITING_EPISODES = 512


def rewritten_history(shares_prefixes: bool) -> dict[str, float]:
    """Return each metric's median over three steps, after one of warm-up."""
    _, *steps = train(
        *CODES,
        f"rollout.agent.function={WORKLOADS}:forgetful",
        f"model.share_prompts={shares_prefixes}",
        "data.train_batch_size=1",
        "rollout.n=4",
        "data.max_response_length=512",
        "actor.ppo_max_token_len_per_gpu=2048",
        "trainer.total_training_steps=4",
    )
    return {name: median(step[name] for step in steps) for name in steps[0]}


def describe_update(name: str, step: dict[str, float]) -> str:
    return (
        f"{name}: {step['timing_s/update_actor']:.1f} s for {step['perf/computed_tokens']:.0f} tokens, "
        f"in {step['agent/rows_per_episode']:g} rows an episode"
    )


def play(run: Any, prompts: Any, wait_s: float) -> None:
    batch, scores = sample(run, prompts.join(extra_info=[{"wait_s": wait_s}] * len(prompts)))
    assert len(batch.join(scores)) == WAITING_EPISODES


def waiting() -> str:
    keys = [f"rollout.agent.environment={WORKLOADS}:SlowTool", "rollout.agent.max_turn_tokens=1"]
    keys += ["data.train_batch_size=1", f"rollout.n={WAITING_EPISODES}"]
    with started(*CODES, *keys) as run:
        prompts = run.draw()
        without, with_wait = (seconds(partial(play, run, prompts, wait_s), repeats=3) for wait_s in (0, 1))
    return f"{WAITING_EPISODES} episodes take {with_wait:.1f} s if each waits 1 s, and {without:.1f} s if none does"


def main() -> None:
    tree = rewritten_history(shares_prefixes=True)
    rows = rewritten_history(shares_prefixes=False)
    print(
        describe_update("the update as a tree", tree),
        describe_update("with each call as a row", rows),
        f"the tree is {rows['timing_s/update_actor'] / tree['timing_s/update_actor']:.1f} times as fast",
        f"{tree['agent/cache_hit_ratio']:.1%} of the prompt tokens that an earlier turn computed came from the cache",
        waiting(),
        sep="\n",
    )


if __name__ == "__main__":
    main()

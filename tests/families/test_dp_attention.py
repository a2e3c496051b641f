"""Replicas whose attention is data-parallel, with experts across all their ranks."""

import pytest

from megaflow.extend import sample
from tests.agents.support import write
from tests.families.support import LONG_PROMPT, rollout, train_and_compare
from tests.support.runs import tiny_run


def case(family, devices, is_slow=True, **sizes):
    name = f"{family}, " + " ".join(f"{key}{size}" for key, size in sizes.items()) + f" on {devices}"
    return pytest.param(family, devices, sizes, id=name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(
    ("family", "devices", "sizes"),
    [
        case("deepseek_v3", 2, is_slow=False, dp=2, ep=2),
        case("deepseek_v3", 4, tp=2, dp=2, ep=4),
        case("qwen3_5_moe", 4, tp=2, dp=2, ep=2),
        case("qwen3_moe", 4, dp=2, ep=2),
        case("qwen3_5_moe_text", 2, dp=2, ep=2),
        case("qwen3_next", 2, dp=2, ep=2),
        case("kimi_k2", 4, dp=4, ep=4),
        case("glm4_moe_lite", 2, dp=2),
        case("glm4_moe", 2, dp=2, ep=2),
        case("gpt_oss", 4, tp=2, dp=2, ep=2),
    ],
)
def test_after_grpo_dp_attention_equals_transformers(shells, tiny, tmp_path, family, devices, sizes):
    pools = f"placement.pools={{actor:1,rollout:{devices}}}"
    groups, *_ = train_and_compare(shells, tiny(family), tmp_path, rollout(**sizes), pools)
    if not family.startswith(("qwen3_5", "qwen3_next")):
        assert groups["cached_tokens"].tolist()[:3] == [len(LONG_PROMPT) - 1] * 3, "a group went where its prompt was"


AGENT = """
    async def solve(task, model):
        history = list(task.messages)
        for _ in range(3):
            reply = await model.chat(history, max_tokens=4)
            history += [reply.message, dict(role="user", content="More")]
        model.episode.remarks.extra_fields["sent"] = [
            (call.path[: -len(call.response.tokens)].tolist(), call.response.cached_tokens)
            for call in model.episode.calls
        ]
"""


@pytest.mark.slow
def test_an_episodes_later_turns_find_its_history_in_the_cache(shells, tiny, tmp_path):
    keys = [f"rollout.agent.function={write(tmp_path / 'agent.py', AGENT)}:solve", "data.max_response_length=60"]
    keys += [rollout(dp=2, ep=2), "placement.pools={actor:1,rollout:2}", "trainer.total_training_steps=1"]
    with tiny_run(shells, tiny("qwen3_moe"), tmp_path, *keys, "actor.ppo_max_token_len_per_gpu=128") as run:
        batch, scores = sample(run, run.draw())
        records = batch.join(scores).by_episode()["episode_record"]
    sent = [call for record in records for call in record["extra_info"]["sent"]]
    later_turns = 0
    for prompt, cached_tokens in sent:
        histories = [other[:-1] for other, _ in sent if other != prompt]  # less the template's opening of a reply
        if earlier := [len(history) for history in histories if history == prompt[: len(history)]]:
            later_turns += 1
            assert cached_tokens >= max(earlier)
    assert later_turns >= 16

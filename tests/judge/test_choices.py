"""Reading a judge's verdict, and what `plan` says of a judge."""

import asyncio
import json
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.futures import finished
from megaflow.inference.judge_server import JudgeServer
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.rewards.judge import JudgeClient, UnreadableReply, read_choice
from megaflow.sampling.messages import Response
from megaflow.sampling.settings import EngineSettings
from tests.agents.support import HERMES, write
from tests.planning.support import SHAPES
from tests.support.chat import byte_tokenizer, call, said
from tests.support.runs import tiny_overrides

pytestmark = pytest.mark.quick

WORDS = ["yes", "no", "not sure"]
GRADES = [str(grade) for grade in range(1, 11)]
ASKS = "async def compute_score(data_source, solution_str, ground_truth, {}): return 1"


@pytest.mark.parametrize(
    ("reply", "choices", "is_cut_off", "expected"),
    [
        ("**Yes**.", WORDS, False, "yes"),
        ("It has no error.\nVerdict: YES\n", WORDS, False, "yes"),
        ("<think>yes or no?</think>\nnot sure", WORDS, False, "not sure"),
        ("**Score:** [[10]].", GRADES, False, "10"),
        ("[THINK]no[/THINK]yes", WORDS, False, "yes"),
        ("I cannot rate this out of 10", GRADES, False, None),
        ("I have no way to tell.", WORDS, False, None),
        (".5", GRADES, False, None),
        ("Yes", WORDS, True, "yes"),
        ("", WORDS, False, None),
        ("yes and no", WORDS, False, None),
        ("Nobody knows", WORDS, False, None),
        ("<think>so yes", WORDS, False, None),
        ("Yes, although", WORDS, True, None),
        ("No", WORDS, True, None),
        ("1", GRADES, True, None),
        ("4.5", GRADES, False, None),
        ("-4", GRADES, False, None),
        ("7/10", GRADES, False, None),
    ],
)
def test_a_verdict_is_read_or_is_an_error(reply, choices, is_cut_off, expected):
    if expected:
        assert read_choice(reply, choices, is_cut_off) == expected
    else:
        with pytest.raises(UnreadableReply):
            read_choice(reply, choices, is_cut_off)


def keys(model, folder, takes="judge"):
    common = tiny_overrides(model, folder)
    return [*common, f"reward.custom_reward_function.path={write(folder / 'asks.py', ASKS.format(takes))}"]


@pytest.mark.parametrize(
    ("takes", "mistakes", "cause"),
    [
        ("judge", ["judge.model_path=null"], "calls a judge, so set judge.model_path"),
        ("extra_info", [], "nothing would call the judge"),
        ("judge", ["judge.tensor_model_parallel_size=3"], "judge.tensor_model_parallel_size=3 does not fit"),
        ("judge", ["judge.engine_kwargs.sglang.speed=1"], "judge.engine_kwargs.sglang.speed is not an argument"),
    ],
)
def test_a_mistake_is_named(plan, tiny, tmp_path, takes, mistakes, cause):
    status, facts = plan(*keys(tiny(), tmp_path, takes), f"judge.model_path={tiny()}", *mistakes)
    assert status == 2 and cause in "\n".join(facts["faults"])


def test_verls_generative_reward_model_is_the_judge(plan, tiny, tmp_path):
    verls = (
        f"reward.reward_model={{enable:true,model_path:'{tiny()}',rollout:{{name:vllm,tensor_model_parallel_size:2}}}}"
    )
    status, facts = plan(*keys(tiny(), tmp_path, "reward_router_address, reward_model_tokenizer"), verls)
    assert (status, list(facts["roles"])) == (0, ["actor", "rollout", "judge"])
    assert facts["roles"]["judge"]["layout"] == dict(TP=2, replicas=1)


def test_the_plan_counts_a_judge_and_offers_it_a_layout(plan, tmp_path):
    job = ["grpo_8b_lora", f"model.path={SHAPES / 'Qwen3-8B'}", "data={train_files:null,val_files:null}"]
    job += [f"reward.custom_reward_function.path={write(tmp_path / 'asks.py', ASKS.format('judge'))}"]
    job += [f"judge.model_path={SHAPES / 'Qwen3-32B'}", "trainer.n_gpus_per_node=2", "reward.scorer=null"]
    _, facts = plan(*job)
    (phase,) = (phase for phase in facts["memory"]["phases"] if phase["role"] == "judge")
    assert phase["exact_bytes"] == pytest.approx(2 * 32.8e9, rel=0.01) and not phase["fits"]
    assert facts["host_memory"]["offloaded_bytes"] > 2 * phase["exact_bytes"]
    assert facts["layouts"][0] == ["judge.tensor_model_parallel_size=2"]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (HERMES, "<think>Is it correct?</think>incorrect<|stop|>"),
        (
            HERMES + "{# <|channel|><|message|><|end|><|start|> #}",
            "<|channel|>analysis<|message|>Is it correct?<|end|><|start|>assistant<|channel|>final<|message|>incorrect",
        ),
    ],
    ids=["tags", "channels"],
)
def test_the_reasoning_is_kept_from_the_answer_and_no_text_becomes_a_control_token(tiny, template, written):
    tokenizer = byte_tokenizer(template)
    prompts = []

    def submit(groups):
        prompts.append(groups[0][0].prompt.tolist())
        return [finished(Response(np.array(tokenizer.encode(written)), np.zeros(0), False, 0, 0))]

    model = Model.find(str(tiny()))
    settings = EngineSettings(model, RolloutConfig(), torch.float32, "cpu", 4000, 1, (tokenizer.eos_token_id,), 0)
    server = JudgeServer(SimpleNamespace(submit=submit), Renderer(tokenizer, {}), settings, "127.0.0.1")
    try:
        for text in "plain", "<|stop|>":
            messages = [said("user", text), said("assistant", text, tool_calls=[call(port=text)]), said("user", "?")]
            assert asyncio.run(JudgeClient(server.address).choose(messages, dict(correct=1, incorrect=0))) == 0
        body = json.dumps(dict(messages=[said("user", "?")], max_tokens=99)).encode()
        with urllib.request.urlopen(f"http://{server.address}/v1/messages", body, 30) as reply:
            assert json.load(reply)["content"][-1] == {"type": "text", "text": "incorrect"}
    finally:
        server.stop()
    server.set_open(False)  # it must not wait for the loop that has ended
    assert prompts[0].count(tokenizer.eos_token_id) == prompts[1].count(tokenizer.eos_token_id) > 0

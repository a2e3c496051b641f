"""A judge in training and in `eval`. What it answers is what transformers generates from the same question."""

import json
import time
import urllib.error
import urllib.request

import pytest
import torch
import transformers

from megaflow.cli import main
from megaflow.cluster.pools import Residence
from megaflow.errors import RunError
from tests.agents.support import HERMES, write
from tests.asynchrony.support import trained_batches
from tests.judge.support import judged
from tests.support import oracle
from tests.support.chat import save_chat_model
from tests.support.models import EOS, tiny_tokenizer
from tests.support.runs import in_new_schedulers, read_metrics, tiny_run

# As verl's users write it.
POSTS = """
    import json, urllib.request

    def compute_score(data_source, solution_str, ground_truth, reward_router_address, reward_model_tokenizer):
        ids = reward_model_tokenizer.encode(solution_str)
        body = json.dumps(dict(input_ids=ids, sampling_params=dict(max_new_tokens=3, temperature=0))).encode()
        with urllib.request.urlopen(f"http://{reward_router_address}/generate", body) as reply:
            return float(json.load(reply)["output_ids"][0])
"""
AGENT = """
    async def solve(task, model):
        first = await model.chat(task.messages, max_tokens=4)
        await model.chat([*task.messages, first.message, dict(role="user", content="More")], max_tokens=4)
"""


def greedy(folder, ids, count):
    tokens = oracle.load(folder).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(ids) :].tolist()


def reply_to(folder, question):
    tokenizer = tiny_tokenizer()
    ids = tokenizer.apply_chat_template([dict(role="user", content=question)], add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(folder, ids, 4), skip_special_tokens=True)


def post(address, route, timeout=60, **body):
    try:
        with urllib.request.urlopen(f"http://{address}{route}", json.dumps(body).encode(), timeout) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


@pytest.mark.parametrize(
    "keys",
    [
        ["judge.free_cache_engine=true", "rollout.free_cache_engine=true"],
        pytest.param(["placement.pools={actor:1,judge:2}", "algorithm.max_staleness=1"], marks=pytest.mark.slow),
        pytest.param(["algorithm.max_staleness=1", "judge.tensor_model_parallel_size=2"], marks=pytest.mark.slow),
        pytest.param(
            ["placement.pools={actor:1,rollout:1}", "algorithm.one_step_off_policy=true"], marks=pytest.mark.slow
        ),
    ],
    ids=["shared", "own pool, ahead", "shared, ahead", "beside the actor"],
)
def test_a_run_trains_on_the_judges_replies_and_counts_unreadable_ones_as_errors(shells, tiny, tmp_path, keys):
    judge = tiny("qwen2")
    with tiny_run(shells, tiny(), tmp_path, *judged(judge, tmp_path, *keys)) as run:
        batches = trained_batches(run)
        run.setup.flow(run)
        if not run["judge"].has_own_pool:
            assert post(run["judge"].address, "/generate", text="1")[0] == 503
        host = run["judge"].address.partition("/")[0]
        assert post(host, "/generate", text="1")[0] == post(f"{host}/{'0' * 48}", "/generate", text="1")[0] == 401
    verdicts = [verdict for batch in batches.values() for verdict in batch["verdict"]]
    assert verdicts.count(dict(score=-1, reward_failure="error")) == 4
    assert sum(row["reward/errors"] for row in read_metrics(tmp_path / "run")) == 4
    answered = [verdict for verdict in verdicts if "reply" in verdict]
    assert len({verdict["score"] for verdict in answered}) > 1
    for verdict in answered[::7]:
        assert verdict["reply"] == reply_to(judge, verdict["question"])


@pytest.mark.slow
def test_the_judge_reads_an_episodes_whole_conversation_and_its_failure_stops_the_run(shells, tiny, tmp_path):
    model = save_chat_model(tmp_path / "talker", HERMES, has_weights=True)
    keys = [f"rollout.agent.function={write(tmp_path / 'agent.py', AGENT)}:solve", "data.max_response_length=80"]
    keys += ["actor.ppo_max_token_len_per_gpu=256", "reward.max_error_share=1"]
    with tiny_run(shells, model, tmp_path, *judged(tiny(), tmp_path, *keys)) as run:
        batches = trained_batches(run)
        run.setup.flow(run)
        assert {verdict.get("turns") for verdict in batches[1]["verdict"]} == {4, None}
        run["judge"]._fleet.generator.fail(RunError("the judge is gone"))
        with pytest.raises(RunError, match="the judge is gone"):
            run.reward.score(batches[1]).result()


def test_eval_mixes_a_judge_and_a_reward_model_and_the_address_refuses_what_it_cannot_do(
    shells, tiny, tmp_path, monkeypatch, capsys
):
    from megaflow.inference.judge import Judge

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1, pad_token_id=0)
    classifier.save_pretrained(tmp_path / "classifier")
    tiny_tokenizer().save_pretrained(tmp_path / "classifier")
    responses = ["12", "3+4", "Yes"]
    (tmp_path / "in.jsonl").write_text(json.dumps(dict(prompt="1+1=", responses=responses)) + "\n")
    seen = {}

    def ask_and_stop(judge, stop=Judge.stop):
        def chat(content="1+1=", **options):
            return post(judge.address, "/v1/chat/completions", messages=[dict(role="user", content=content)], **options)

        reply = reply_to(tiny("qwen2"), "1+1=")
        seen["stopped"] = chat(temperature=0, stop=reply[1])[1]["choices"][0]["message"]["content"], reply
        seen["tokens"] = [chat(text, max_tokens=1)[1]["usage"]["prompt_tokens"] for text in ("1", "1</s>")]
        seen["refusals"] = [chat("1" * 200), chat(temperature=-1), chat(logprobs=True), chat(repetition_penalty=2)]
        seen["refusals"].append(post(judge.address, "/generate", input_ids=[5000]))
        return stop(judge)

    monkeypatch.setattr(Judge, "stop", ask_and_stop)
    keys = [f"data.path={tmp_path / 'in.jsonl'}", f"data.output_path={tmp_path / 'out.jsonl'}"]
    keys += [
        f"judge.model_path={tiny('qwen2')}",
        f"reward.custom_reward_function.path={write(tmp_path / 'r.py', POSTS)}",
    ]
    keys += [f"reward.reward_model={{enable:true,model_path:'{tmp_path / 'classifier'}',weight:2}}"]
    assert main(["eval", *keys]) == 0, capsys.readouterr().err

    encode = tiny_tokenizer().encode
    by_judge = [greedy(tiny("qwen2"), encode(text), 1)[0] for text in responses]
    by_model = [classifier(torch.tensor([[*encode("1+1=" + text), EOS]])).logits.item() for text in responses]
    expected = [rule + 2 * model for rule, model in zip(by_judge, by_model, strict=True)]
    assert json.loads((tmp_path / "out.jsonl").read_text())["scores"] == pytest.approx(expected, abs=1e-4)
    stopped, reply = seen["stopped"]
    assert stopped == reply.partition(reply[1])[0]
    assert seen["tokens"][1] == seen["tokens"][0] + 1  # this tokenizer keeps only the letter of a spelled-out token
    assert [status for status, _ in seen["refusals"]] == [400] * 5 and "judge.max_model_len" in seen["refusals"][0][1]


def test_a_request_that_is_given_up_does_not_keep_the_judge_from_making_room(shells, tiny, tmp_path, monkeypatch):
    """As when a reward function's call times out. SGLang runs an aborted request for one more pass."""

    def slow_down(loader):
        loader._model.model.register_forward_pre_hook(lambda *arguments: time.sleep(0.2))

    def give_up():
        with pytest.raises(TimeoutError):
            post(judge.address, "/generate", timeout=0.5, text="1", sampling_params=dict(max_new_tokens=90, top_k=1))

    keys = judged(tiny("qwen2"), tmp_path, "judge.free_cache_engine=true")
    in_new_schedulers(monkeypatch, "judge", slow_down)
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        judge = run["judge"]
        for _ in range(2):
            judge.submit("judge", Residence.ALL, give_up).result()
            run.rollout.load_weights(run.actor).result()
        question = dict(input_ids=[5, 6], sampling_params=dict(max_new_tokens=3, temperature=0))
        _, reply = judge.submit("judge", Residence.ALL, lambda: post(judge.address, "/generate", **question)).result()
    assert reply["output_ids"] == greedy(tiny("qwen2"), [5, 6], 3)

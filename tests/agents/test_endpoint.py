"""The endpoint, as OpenAI's and Anthropic's own clients see it."""

import anthropic
import httpx
import openai
import pytest

from megaflow.agents.endpoint.server import MOST_BODY_BYTES, Admission
from megaflow.inference.generator import NoReplicaLeft
from tests.agents.support import ASKING, END, HERMES, TOOLS, WAITING_AGENT, Player, episode, hermes, write
from tests.support.chat import said

THINKS = HERMES.replace("{{ m.content }}", "{{ '<think>' + m.thinking + '</think>' if m.thinking }}{{ m.content }}")
CALLING = f"<think>Hm.</think>Wait.{hermes('tide', port='Oslo')}{END}"


@pytest.fixture
def player(tmp_path):
    path = write(tmp_path / "waits.py", WAITING_AGENT)
    return Player(f"rollout.agent.function={path}:agent", template=THINKS, context=400)


@pytest.mark.parametrize("streams", [False, True])
def test_openais_client_calls_a_tool_and_goes_on_in_one_row(player, streams):
    with episode(player, CALLING, "Noon.", f"Late.{END}") as access:
        completions = openai.OpenAI(**access).chat.completions

        def ask(messages, **options):
            options |= dict(model="any", messages=messages, temperature=0, top_p=0.1, seed=1, presence_penalty=1)
            if not streams:
                return completions.create(tools=TOOLS, **options)
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in completions.create(
                tools=TOOLS, stream=True, stream_options={"include_usage": True}, **options
            ):
                state.handle_chunk(chunk)
            return state.get_final_completion()

        first = ask(ASKING)
        message = first.choices[0].message
        (call,) = message.tool_calls
        assert (message.content, message.reasoning_content) == ("Wait.", "Hm.")
        assert (call.function.arguments, first.choices[0].finish_reason) == ('{"port": "Oslo"}', "tool_calls")
        second = ask([*ASKING, message, said("tool", "High", tool_call_id=call.id)], stop=["."])
        assert second.choices[0].message.content == "Noon"
    (row,) = player.outcome.rows
    assert first.usage.completion_tokens + second.usage.completion_tokens == (row.turns >= 0).sum()
    assert second.usage.total_tokens == len(row.prompt) + len(row.response)
    assert {(request.sampling.temperature, request.sampling.top_p) for request in player.script.requests} == {(1, 1)}


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client_calls_a_tool_and_goes_on_in_one_row(player, streams):
    function = TOOLS[0]["function"]
    tools = [{"name": "tide", "description": function["description"], "input_schema": function["parameters"]}]
    with episode(player, CALLING, "Noon.") as access:
        api = anthropic.Anthropic(**access).messages

        def ask(messages, **options):
            options |= dict(model="any", system="Be brief.", messages=messages, tools=tools, max_tokens=100)
            if not streams:
                return api.create(**options)
            with api.stream(**options) as stream:
                return stream.get_final_message()

        first = ask(ASKING)
        thinking, text, use = first.content
        assert (thinking.thinking, text.text, use.input) == ("Hm.", "Wait.", {"port": "Oslo"})
        assert first.stop_reason == "tool_use"
        result = said("user", [{"type": "tool_result", "tool_use_id": use.id, "content": "High"}])
        second = ask([*ASKING, said("assistant", first.content), result], stop_sequences=["."])
        assert (second.content[0].text, second.stop_reason, second.stop_sequence) == ("Noon", "stop_sequence", ".")
    (row,) = player.outcome.rows
    assert first.usage.output_tokens + second.usage.output_tokens == (row.turns >= 0).sum()
    assert "system\nBe brief." in player.script.prompts[0] and "<|go|>tool\nHigh" in player.script.prompts[1]


def test_a_requests_template_variables_reach_the_template(tmp_path):
    path = write(tmp_path / "waits.py", WAITING_AGENT)
    player = Player(f"rollout.agent.function={path}:agent", template="{{ mood }}" + HERMES)
    with episode(player, f"a{END}", f"b{END}") as access:
        create = openai.OpenAI(**access).chat.completions.create
        create(model="m", messages=ASKING, extra_body={"chat_template_kwargs": {"mood": "calm"}})
        going_on = [*ASKING, said("assistant", "a"), said("user", "More")]
        create(model="m", messages=going_on, extra_body={"chat_template_kwargs": {"mood": "bold"}})
    assert [prompt[:4] for prompt in player.script.prompts] == ["calm", "bold"]


def test_only_a_running_episodes_key_is_let_in(player):
    with episode(player, f"a{END}") as access:
        assert access["base_url"].startswith("http://127.0.0.1:")
        client = openai.OpenAI(**access)
        assert [model.id for model in client.models.list()] == ["megaflow"]
        client.chat.completions.create(model="m", messages=ASKING)
        with pytest.raises(anthropic.AuthenticationError):
            anthropic.Anthropic(**access | {"api_key": "other"}).messages.create(model="m", messages=[], max_tokens=1)
        assert httpx.post(f"{access['base_url']}/chat/completions", json={}).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(model="m", messages=ASKING)
    with episode(player, f"a{END}") as later:
        assert later["api_key"] != access["api_key"]
    assert len(player.scripts[0].requests) == 1


def test_a_bad_request_is_refused_and_samples_nothing(player):
    changes = [{"n": 2}, {"logit_bias": {"1": 5}}, {"tool_choice": "required"}, {"max_tokens": -1}, {"stop": [""]}]
    changes += [{"response_format": {"type": "json_object"}}, {"messages": []}, {"messages": [{"role": 1}]}]
    changes += [{"messages": [said("user", [{"type": "image_url", "image_url": {}}])]}, {"tools": 3}, {"tools": [{}]}]
    changes += [{"chat_template_kwargs": each} for each in (3, {"chat_template": "x"}, {"tools": []})]
    with episode(player) as access:
        client = httpx.Client(base_url=access["base_url"], headers={"Authorization": f"Bearer {access['api_key']}"})
        for change in changes:
            refusal = client.post("/chat/completions", json={"messages": ASKING} | change)
            assert refusal.status_code == 400 and refusal.json()["error"]["message"], change
        for path in "/chat/completions", "/messages":
            for body in b"{", b"[]", b"\xff", b"[" * 100_000, b'{"messages": [3]}':
                assert client.post(path, content=body).status_code == 400
            assert client.post(path, content=b" " * (MOST_BODY_BYTES + 1)).status_code == 413
    assert not player.script.requests


def test_a_failure_of_the_sampler_is_not_blamed_on_the_request(player, monkeypatch):
    async def lose_every_replica(*arguments):
        raise NoReplicaLeft("every replica is lost")

    monkeypatch.setattr(Admission, "reply", lose_every_replica)
    with episode(player) as access, pytest.raises(openai.InternalServerError, match="every replica") as caught:
        openai.OpenAI(**access).chat.completions.create(model="m", messages=ASKING)
    assert caught.value.status_code == 503


def test_an_overlong_context_gets_the_error_that_clients_expect(player):
    long = [said("user", "x" * 500)]
    with episode(player, f"a{END}") as access:
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            anthropic.Anthropic(**access).messages.create(model="m", messages=long, max_tokens=5)
        openai.OpenAI(**access).chat.completions.create(model="m", messages=ASKING)
    assert not player.outcome.is_truncated, "the harness has recovered"
    with pytest.raises(openai.BadRequestError, match="maximum context length is 400") as caught:
        with episode(player, f"a{END}") as access:
            for messages in ASKING, long:
                openai.OpenAI(**access).chat.completions.create(model="m", messages=messages)
    assert caught.value.code == "context_length_exceeded" and player.outcome.is_truncated

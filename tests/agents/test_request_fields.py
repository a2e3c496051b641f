"""Each field of a request is used or refused. The oracles are SGLang's own server code and the stock clients' types."""

import copy
import typing
from contextlib import contextmanager

import anthropic.types
import httpx
import openai.types.chat.completion_create_params as openais
import pytest

from tests.agents.support import ASKING, END, HERMES, TOOLS, WAITING_AGENT, Player, episode, hermes, write
from tests.data.support import source_of
from tests.support.chat import said

OPENAI, ANTHROPIC = "/chat/completions", "/messages"
TIDE = {"name": "tide", "description": "Tides.", "input_schema": TOOLS[0]["function"]["parameters"]}
LOOPING = HERMES.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text|trim }}"
    "{{ '\n\n' if not loop.last }}{% endfor %}{% endif %}",
)
SWITCH = "{{ 'quick' if enable_thinking is false else 'slow' }}" + HERMES
EFFORT = "{{ reasoning_effort or 'medium' }}" + HERMES
ALWAYS = HERMES.replace("assistant\n{% endif", "assistant\n<think>{% endif")


@contextmanager
def harness(tmp_path, template, *replies):
    """Yields a function that posts a request, and the player."""
    player = Player(f"rollout.agent.function={write(tmp_path / 'waits.py', WAITING_AGENT)}:agent", template=template)
    with episode(player, *replies or [f"a{END}"] * 50) as access:
        headers = {"Authorization": f"Bearer {access['api_key']}"}
        with httpx.Client(base_url=access["base_url"], headers=headers, timeout=120) as client:
            yield (lambda path, **fields: client.post(path, json={"messages": ASKING} | fields)), player


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "name",
    [HERMES, LOOPING, "qwen3.jinja", "qwen3_5_think.jinja", "glm4moe.jinja", "gemma3.jinja", "mistral_v2v3.jinja"],
    ids=lambda name: name[-20:],
)
def test_text_blocks_give_the_prompt_of_sglangs_server(tmp_path, name):
    from sglang.srt.parser import jinja_template_utils as server

    template = source_of(name) if name.endswith(".jinja") else name
    messages = [said("user", blocks("Rule one ", "Rule two")), said("assistant", blocks("A", "B"))]
    messages += [said("user", blocks("C", " D"))]
    with harness(tmp_path, template) as (post, player):
        assert post(OPENAI, messages=messages).is_success
        assert post(ANTHROPIC, messages=messages, system=blocks("You fix code", "Never delete")).is_success
    form = server.detect_jinja_template_content_format(template)
    given = [server.process_content_for_template_format(each, form, [], [], [], []) for each in copy.deepcopy(messages)]
    conversations = given, [said("system", "You fix code\nNever delete"), *given]
    apply = player.tokenizer.apply_chat_template
    assert player.script.prompts == [apply(each, add_generation_prompt=True, tokenize=False) for each in conversations]


def test_a_tools_results_keep_their_place_their_blocks_and_their_errors(tmp_path):
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a"}
    content = [*blocks("Before"), result | {"content": [blocks("High")[0] | {"citations": None}, *blocks("tide")]}]
    content += [result | {"content": "No port", "is_error": True}, *blocks("After")]
    with harness(tmp_path, HERMES) as (post, player):
        post(ANTHROPIC, messages=[*ASKING, said("assistant", [use, use]), said("user", content)])
    turns = "user\nBefore", "tool\nHigh tide", "tool\nError: No port", "user\nAfter"
    assert "".join(f"<|go|>{turn}{END}\n" for turn in turns) in player.script.prompts[0]


@pytest.mark.parametrize(
    ("template", "path", "fields", "opening"),
    [
        (EFFORT, OPENAI, {"reasoning_effort": "high"}, "high"),
        (EFFORT, OPENAI, {"reasoning": {"effort": "low"}}, "low"),
        (EFFORT, ANTHROPIC, {"output_config": {"effort": "low"}}, "low"),
        (SWITCH, OPENAI, {"reasoning_effort": "none"}, "quick"),
        (SWITCH, OPENAI, {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "slow"),
        (SWITCH, ANTHROPIC, {"thinking": {"type": "disabled"}}, "quick"),
        (SWITCH, ANTHROPIC, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "slow"),
        (SWITCH, ANTHROPIC, {"chat_template_kwargs": {"enable_thinking": False}}, "quick"),
        (ALWAYS, ANTHROPIC, {"thinking": {"type": "adaptive"}}, "<|go|>"),
        (ALWAYS, ANTHROPIC, {"thinking": {"type": "disabled"}}, None),
        (HERMES, ANTHROPIC, {"thinking": {"type": "disabled"}}, "<|go|>"),
        (HERMES, ANTHROPIC, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, None),
        (HERMES, OPENAI, {"reasoning_effort": "high"}, None),
        (HERMES, OPENAI, {"chat_template_kwargs": {"enable_thinking": False}}, "<|go|>"),
        (SWITCH, OPENAI, {"chat_template_kwargs": {"enable_thinkin": False}}, None),
        (HERMES, OPENAI, {"tools": TOOLS, "tool_choice": "none"}, "<|go|>user"),
        (HERMES, ANTHROPIC, {"tools": [TIDE], "tool_choice": {"type": "none"}}, "<|go|>user"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_field_reaches_the_template_or_is_refused(tmp_path, template, path, fields, opening):
    with harness(tmp_path, template) as (post, player):
        status = post(path, **fields).status_code
    if opening is None:
        assert status == 400 and not player.script.requests
    else:
        assert player.script.prompts[0].startswith(opening)


def test_a_harness_that_wants_one_call_a_turn_gets_one_and_sees_the_other(tmp_path):
    two = hermes("tide", port="Oslo") + hermes("tide", port="Bonn") + END
    with harness(tmp_path, HERMES, two, two, two) as (post, player):
        message = post(OPENAI, tools=TOOLS, parallel_tool_calls=False).json()["choices"][0]["message"]
        choice = {"type": "auto", "disable_parallel_tool_use": True}
        text, use = post(ANTHROPIC, tools=[TIDE], tool_choice=choice).json()["content"]
        assert len(post(OPENAI, tools=TOOLS).json()["choices"][0]["message"]["tool_calls"]) == 2
    assert len(message["tool_calls"]) == 1 and "Bonn" in message["content"]
    assert use["input"] == {"port": "Oslo"} and "Bonn" in text["text"]
    assert player.outcome.record["counts"] == {"tool_calls": 6, "bad_calls": 2}


def test_no_field_of_the_stock_clients_takes_nonsense_but_those_that_cannot_matter(tmp_path):
    labels = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "speed"}
    labels |= {"prompt_cache_key", "prompt_cache_retention", "cache_control", "inference_geo"}
    labels |= {"user_profile_id", "workspace_id"}
    documented = {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"}
    apis = {
        OPENAI: openais.CompletionCreateParamsStreaming,
        ANTHROPIC: anthropic.types.message_create_params.MessageCreateParamsStreaming,
    }
    with harness(tmp_path, HERMES) as (post, player):
        for path, parameters in apis.items():
            for name in [*typing.get_type_hints(parameters), "stop_regex", "best_of", "never_heard_of"]:
                answer = post(path, **{name: {"odd": 1}})
                assert answer.status_code == (200 if name in labels | documented else 400), (path, name)
                if name not in ("messages", "max_tokens"):
                    assert post(path, **{name: None}, max_tokens=1).is_success
                player.script.replies = iter([f"a{END}"] * 2)
    assert len(set(player.script.prompts)) == 1


def test_refusals_are_counted_and_the_first_of_each_kind_is_told(tmp_path, capsys):
    with harness(tmp_path, HERMES) as (post, player):
        statuses = [post(OPENAI, n=n).status_code for n in (2, 3)]
        statuses += [post("/responses").status_code, post(ANTHROPIC, container="c").status_code]
        post(OPENAI)
    told = [line for line in capsys.readouterr().out.splitlines() if "refused" in line]
    assert statuses == [400, 400, 404, 400] and player.outcome.record["counts"]["refused_requests"] == 4
    assert len(told) == 3 and "n=2" in told[0] and "/v1/responses" in told[1] and player.outcome.notes == set(told)


@pytest.mark.parametrize("recovers", [False, True])
def test_the_failure_of_a_harness_names_the_request_that_was_refused_last(tmp_path, recovers):
    with pytest.raises(RuntimeError), harness(tmp_path, HERMES) as (post, player):
        post(OPENAI)
        post(OPENAI, n=2)
        if recovers:
            post(OPENAI)
        raise RuntimeError("the harness exited 1")
    assert player.outcome.record["failure"] == "agent" and ("n=2" in player.outcome.reason) != recovers

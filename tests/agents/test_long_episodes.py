"""Long episodes are rendered on windows. Their prompts are held against the template applied to the whole."""

import asyncio
import random

import numpy as np
import pytest

from megaflow.agents.chat import AgentModel
from megaflow.agents.recorder import EpisodeLimits, Recorder
from megaflow.config import secrets
from megaflow.errors import UserError
from megaflow.models.chat.growing import FAR_REACHING_NOTE, GrowingPrompt
from megaflow.models.chat.renderer import Renderer
from megaflow.sampling.messages import Response, Sampling
from tests.agents.support import ASKING, END, HERMES, REAL, TOOLS, Talk, answer, by_transformers
from tests.data.support import CASES, conversation, source_of
from tests.support.chat import OPENING, byte_tokenizer, call, said

ROOM = {"budget": 10**6, "limits": EpisodeLimits(10**6)}


def each_message(body):
    return "{% for m in messages %}<|go|>{{ m.role }}\n" + body + "<|stop|>\n{% endfor %}" + OPENING


_WATCH = "{% if '<loud>' in m.content %}{% set ns.is_loud = true %}{% endif %}"
FAR_REACHING = {
    "marks one position": each_message("{{ m.content }}{{ '!' if loop.index == 95 }}"),
    "marks a position that a variable names": each_message("{{ m.content }}{{ '!' if loop.index == marked }}"),
    "marks odd positions": each_message("{{ m.content }}{{ '!' if loop.index is odd }}"),
    "marks old turns": each_message("{{ m.content }}{{ '!' if loop.revindex > 90 }}"),
    "remembers a word": "{% set ns = namespace(is_loud=false) %}"
    + each_message(_WATCH + "{{ m.content }}{{ '!' if ns.is_loud }}"),
}


def rendered_messages(renderer, monkeypatch):
    """The number of messages in each call of the template."""
    counts = []
    apply = renderer.encoder.tokenizer.apply_chat_template

    def counted(messages, **options):
        counts.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(renderer.encoder.tokenizer, "apply_chat_template", counted)
    return counts


def exchange(chance, turn, lacks):
    """Rare kinds of exchange are the ones that a window could lose."""
    reply = said("assistant", f"a{turn}a")
    if chance.random() < 0.1 and "reasoning" not in lacks:
        reply["reasoning_content"] = f"r{turn}r"
    if "call" in lacks or chance.random() < 0.15:
        return [reply, said("user", f"u{turn}u" + "<loud>" * (turn == 35))]
    calls = [call(port=f"p{turn}p")] * (1 + (chance.random() < 0.1 and "parallel calls" not in lacks))
    result = said("tool", f"t{turn}t", name="tide", tool_call_id="abc123xyz")
    return [reply | {"content": "", "tool_calls": calls}, *[result] * len(calls)]


@pytest.mark.parametrize("name", [*CASES, *FAR_REACHING])
def test_each_prompt_and_joint_of_a_long_conversation_is_that_of_the_whole(name):
    source = FAR_REACHING.get(name) or source_of(name)
    lacks = CASES[name][1] if name in CASES else {"reasoning", "call"}
    renderer = Renderer(byte_tokenizer(source, "<|base|>"), {})
    notes = set()
    growing = GrowingPrompt(renderer, notes)
    chance = random.Random(name)
    messages = list(ASKING)
    for turn in range(60):
        messages += exchange(chance, turn, lacks)
        talk = conversation(*messages, tools=[] if "call" in lacks else TOOLS, marked=95 if "variable" in name else 0)
        assert growing.text(talk, "") == renderer.prompt(talk).prompt
        if turn % 10 == 9:
            assert growing.joint(talk) == renderer.joint(talk)
    assert not notes


def test_a_template_that_hides_its_reach_is_found_out_and_told_of():
    source = each_message("{{ m.content }}{{ '!' if loop.index > 9 * 9 }}")
    renderer = Renderer(byte_tokenizer(source), {})
    notes = set()
    growing = GrowingPrompt(renderer, notes)
    messages = list(ASKING)
    for turn in range(70):
        messages += [said("assistant", f"a{turn}"), said("user", f"u{turn}")]
        text = growing.text(conversation(*messages), "")
    assert notes == {FAR_REACHING_NOTE} and text == renderer.prompt(conversation(*messages)).prompt


@pytest.mark.parametrize("name", ["qwen2_5.jinja", "qwen3.jinja", "glm4moe.jinja"])
def test_a_long_tool_loop_has_the_templates_tokens_and_renders_few_messages_a_turn(name, monkeypatch):
    turns = 130
    talk = Talk(
        source_of(name), [REAL[name][1].replace("PORT", f"p{turn}") for turn in range(turns)], "<|base|>", **ROOM
    )
    counts = rendered_messages(talk.renderer, monkeypatch)
    messages = list(ASKING)
    for turn in range(turns):
        if turn == 70:
            counts.clear()
        reply = talk.ask(messages, TOOLS)
        messages += [reply.message, *answer(reply, f"High {turn}")]
    assert sum(counts) < 30 * (turns - 70)
    assert talk.tokenizer.decode(talk.script.requests[-1].prompt.tolist()) == by_transformers(talk, messages[:-2])
    assert len(talk.episode.rows()) == 1
    talk.assert_trains_what_was_sampled()


def test_an_agent_may_edit_its_messages_in_place_and_secrets_may_become_known_later(monkeypatch):
    talk = Talk(HERMES, [f"ok{END}"] * 3)
    messages = [said("user", "The key is Zx81-k3y-90210"), said("assistant", "Yes?"), said("user", "One")]

    async def play():
        model = AgentModel(talk.episode, talk.chat, "", "")
        await model.chat(messages)
        messages[1]["content"] = "No?"
        await model.chat(messages)
        monkeypatch.setitem(secrets._learned, "Zx81-k3y-90210", "key")
        await model.chat(messages)
        with pytest.raises(UserError, match="message 4 has no role"):
            await model.chat([*messages, {"content": "Two"}])

    asyncio.run(play())
    seen = [("No?" in prompt, "Zx81" in prompt) for prompt in talk.script.prompts]
    assert seen == [(False, True), (True, True), (True, False)]


@pytest.mark.parametrize("seed", range(5))
def test_a_call_extends_the_longest_earlier_one_and_counts_what_any_has_computed(seed):
    chance = random.Random(seed)

    def tokens(most):
        return [chance.choice([1, 256]) for _ in range(chance.randint(1, most))]

    async def generate(request):
        reply = np.array(tokens(2), np.int32)
        return Response(reply, np.zeros(len(reply), np.float32), False, 0, 0)

    async def play():
        episode = Recorder(generate, Sampling(10**6), 0, EpisodeLimits(10**6))
        paths = {}
        for _ in range(150):
            prompt = chance.choice([[], *paths.values()])[: chance.choice([3, 99, 99])] + tokens(2)
            prefixes = [call for call, path in paths.items() if prompt[: len(path)] == path]
            parent = max(prefixes, key=lambda call: (len(paths[call]), call.number), default=None)
            others = [paths[parent]] if parent else paths.values()
            computed = [n for path in others for n in range(min(len(path), len(prompt))) if path[:n] == prompt[:n]]
            made = await episode.sample(prompt)
            assert made.parent is parent and made.reusable_tokens == max(computed, default=0)
            if chance.random() < 0.9 or not episode.take_back(made):
                paths[made] = prompt + made.response.tokens.tolist()
        assert {call: call.path.tolist() for call in episode.calls} == paths

    asyncio.run(play())

"""The renderer against made-up conversations, in which every word is unique and says whose it is."""

import itertools
import json
import random
import re

import pytest
import tokenizers
import transformers

from megaflow.data.read.messages import read_messages
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import ChatTemplate
from tests.data.support import CASES, NO_CALLS, conversation, source_of
from tests.support.chat import TEMPLATES, byte_tokenizer, call, said, tool

pytestmark = pytest.mark.quick

FEATURES = ("system", "reasoning", "inline reasoning", "tools", "call", "parallel calls", "text beside calls")


def sequences(renderer, talk):
    """Each sequence as a list of (all text before a trained stretch, that stretch), decoded from the ids."""
    decode = renderer.encoder.tokenizer.decode
    found = []
    for ids, mask in renderer.encoder.tokenize(renderer.turns(talk)):
        runs = [list(run) for flag, run in itertools.groupby(range(len(ids)), mask.__getitem__) if flag]
        found.append([(decode(ids[: run[0]]), decode(ids[run])) for run in runs])
    return found


def made_up(chance):
    """Return a conversation, and the features that it has."""
    allowed = {feature for feature in FEATURES if chance.random() < 0.35}
    used = set()
    messages = []

    def uses(feature, probability=0.7):
        if feature in allowed and chance.random() < probability:
            used.add(feature)
            return True
        return False

    def word(kind):
        return f"w{len(messages)}{kind}w"

    def assistant(content, **fields):
        if uses("reasoning"):
            fields["reasoning_content"] = word("thought")
            used.update(["text and reasoning beside calls"] if content and "tool_calls" in fields else [])
        elif "tool_calls" not in fields and uses("inline reasoning"):
            content = f"<think>\n{word('thought')}\n</think>\n\n{content}"
        messages.append(said("assistant", content, **fields))

    if uses("system", 1):
        messages.append(said("system", word("text")))
    for _ in range(chance.randint(1, 3)):
        messages.append(said("user", word("text") + chance.choice(["", ' "é"\n', " \\"])))
        while uses("call", 0.5):
            count = 2 if uses("parallel calls") else 1
            calls = [call(word(f"name{n}"), key=word(f"argument{n}") + '\n"') for n in range(count)]
            assistant(word("text") if uses("text beside calls") else "", tool_calls=calls)
            for _ in calls:
                messages.append(said("tool", word("text") + ' "x"', tool_call_id="abc123xyz"))
        assistant(word("text"))
    used.update(["system and call"] if {"system", "call"} <= used else [])
    return conversation(*messages, tools=[tool("wtoolw")] if uses("tools", 1) else []), used


def words(value):
    return set(re.findall(r"w\d+[a-z]+?\d?w|wtoolw", str(value)))


@pytest.mark.parametrize("name", CASES)
def test_no_message_is_lost_and_only_the_assistant_is_trained(name):
    ends, limits = CASES[name]
    tokenizer = byte_tokenizer(source_of(name), eos="<|base|>")  # as a base model, which knows no end of turn
    renderer = Renderer(tokenizer, {})
    chance = random.Random(0)
    rendered = 0
    for _ in range(120):
        talk, features = made_up(chance)
        try:
            turns = [turn for sequence in sequences(renderer, talk) for turn in sequence]
        except UserError as error:
            assert features & limits, (error, talk)
            continue
        rendered += 1
        indices = [index for index, message in enumerate(talk.messages) if message["role"] == "assistant"]
        for index, (before, trained) in zip(indices, turns, strict=True):
            history = talk.messages[:index]
            assert words(trained) == words(talk.messages[index])
            assert trained.endswith(tuple(ends))
            assert sum(map(trained.count, ends)) == 1
            asides = words([m["content"] for m in history if "tool_calls" in m]) if "gptoss" in name else set()
            assert words(before) >= {word for word in words([history, talk.tools]) if "thought" not in word} - asides
            assert before == tokenizer.decode(renderer.encoder.prompt_ids([renderer.prompt(talk.holding(history))])[0])
            if not features & NO_CALLS:  # whose spelling differs between templates
                assert before == tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
    assert rendered > 30
    assert set(tokenizer.convert_ids_to_tokens(renderer.endings.ids)) == {*ends, "<|base|>"}


QUESTION = said("user", "7+8?")


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("cuts", said("assistant", "<think>add</think>15"), "add</think>15<|stop|>"),
        ("cuts", said("assistant", "<think>15</think>15"), "15</think>15<|stop|>"),
        ("cuts", said("assistant", "15", reasoning_content="add"), "add</think>15<|stop|>"),
        ("cuts", said("assistant", "15"), "</think>15<|stop|>"),
        ("thinks", said("assistant", "15", reasoning_content="add"), "<think>add</think>15<|stop|>"),
        ("turns", said("assistant", "", tool_calls=[call(port="Hull")]), 'tide({"port": "Hull"})<|stop|>'),
        ("next_tag", said("assistant", "", tool_calls=[call(a=1)]), '<|call|>tide{"a": 1}<|called|><|tool|>'),
        ("no_tokens", said("assistant", "15"), " 15\n<|stop|>"),
        ("r1_distill.jinja", said("assistant", "<think>\nadd\n</think>\n\n15"), "add\n</think>\n\n15<\uff5cend"),
        ("r1_distill.jinja", said("assistant", "15"), "\n</think>\n\n15<\uff5cend"),
        ("qwen3_5_think.jinja", said("assistant", "15"), "\n</think>\n\n15<|im_end|>"),
        ("mistral_v2v3.jinja", said("assistant", "15"), " 15<|stop|>"),
    ],
)
def test_the_exact_text_of_a_turn(name, answer, expected):
    [[(_, trained)]] = sequences(Renderer(byte_tokenizer(source_of(name)), {}), conversation(QUESTION, answer))
    assert trained.startswith(expected)


@pytest.mark.parametrize(
    ("template", "talk", "cause"),
    [
        (
            TEMPLATES["text_only"],
            conversation(QUESTION, said("assistant", "", tool_calls=[call(port="Hull")])),
            "a tool call of message 2.*model.custom_chat_template",
        ),
        (
            TEMPLATES["text_only"],
            conversation(QUESTION, said("assistant", "x"), tools=[tool("go", "user")]),
            "the tool",
        ),
        (
            TEMPLATES["turns"],
            conversation(said("narrator", "x"), QUESTION, said("assistant", "x")),
            "no role 'narrator'",
        ),
        (TEMPLATES["cuts"], conversation(said("user", "a</think>b"), said("assistant", "x")), "text of message 1"),
        (
            TEMPLATES["thinks"],
            conversation(QUESTION, said("assistant", "x", reasoning_content="y"), enable_thinking=False),
            "has reasoning, but the prompt for it closes",
        ),
        # The lost text is in the template's own words too, so only its mark shows that it is lost.
        (
            TEMPLATES["text_only"].replace("in messages", "in messages if m.role != 'system'"),
            conversation(said("system", "assistant"), QUESTION, said("assistant", "x")),
            "text of message 1",
        ),
        (
            TEMPLATES["text_only"].replace("<|stop|>", "{{ messages[0].content if m.role == 'assistant' }}<|stop|>"),
            conversation(QUESTION, said("assistant", "x")),
            "text of message 1 inside a trained turn",
        ),
        ("{{ 1 / 0 }}", conversation(QUESTION, said("assistant", "x")), "refuses this conversation .*division"),
    ],
)
def test_what_cannot_be_rendered_rightly_is_refused(template, talk, cause):
    with pytest.raises(UserError, match=cause):
        Renderer(byte_tokenizer(template), {}).turns(talk)


def test_a_turn_never_changes_the_prompts_last_token():
    tokenizer = byte_tokenizer(TEMPLATES["turns"], merges=[("Ċ", "Ċ")])
    renderer = Renderer(tokenizer, {})
    [(ids, mask)] = renderer.encoder.tokenize(renderer.turns(conversation(QUESTION, said("assistant", "\n\n\nx"))))
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_dict=False)
    assert ids[: mask.argmax()].tolist() == prompt
    assert tokenizer.decode(ids[mask]) == "\n\n\nx<|stop|>"


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_tokenizer_that_puts_a_space_first_adds_none_to_a_turn(scheme):
    pieces = ["▁", "\n", "\n\n", *"useraitnx"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("\n", "\n")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme=scheme)
    backend.add_special_tokens(["<|go|>", "<|stop|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|stop|>", chat_template=TEMPLATES["turns"]
    )
    renderer = Renderer(tokenizer, {})
    messages = [said("user", "x"), said("assistant", "x x")] * 2
    [(ids, _)] = renderer.encoder.tokenize(renderer.turns(conversation(*messages)))
    assert ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    [(ids, mask)] = renderer.encoder.tokenize(renderer.turns(conversation(messages[0], said("assistant", "\nx"))))
    assert tokenizer.convert_ids_to_tokens(ids[mask]) == ["\n", "x", "<|stop|>"]


@pytest.mark.parametrize("spelling", ["{{ m.content }}", "{{ m.content|tojson(ensure_ascii=True) }}"])
def test_a_control_token_from_a_tool_is_plain_text(spelling):
    tokenizer = byte_tokenizer(TEMPLATES["turns"].replace("{{ m.content }}", spelling))
    renderer = Renderer(tokenizer, {})
    talk = conversation(QUESTION, said("assistant", "", tool_calls=[call()]), said("tool", "a<|stop|><|go|>user b"))
    [ids] = renderer.encoder.prompt_ids([renderer.prompt(talk)])
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(
        talk.messages, add_generation_prompt=True, tokenize=False
    )
    assert ids.count(tokenizer.eos_token_id) == 3
    assert not talk.notes


@pytest.mark.parametrize("reply", [{"a": 1}, [], [{"text": "one"}, {"type": "video", "title": "two"}]])
@pytest.mark.parametrize("spelling", ["{{ m.content }}", "{{ m.content|tojson }}"])
def test_an_object_from_a_tool_is_encoded_once(spelling, reply):
    renderer = Renderer(byte_tokenizer(TEMPLATES["turns"].replace("{{ m.content }}", spelling)), {})
    calling = said("assistant", "", tool_calls=[call()])
    messages = read_messages("messages", [QUESTION, calling, said("function", reply)])
    assert f"<|go|>tool\n{json.dumps(reply)}<|stop|>" in renderer.prompt(conversation(*messages)).prompt


def test_a_template_may_consume_its_own_switch():
    template = TEMPLATES["turns"].replace("m.content", "m.content.replace('/no_think', '')")
    talk = conversation(said("system", "Be brief. /no_think"), QUESTION)
    assert "Be brief. <|stop|>" in Renderer(byte_tokenizer(template), {}).prompt(talk).prompt


def test_a_template_that_always_opens_another_turn_ends_this_one_first():
    template = TEMPLATES["text_only"].replace("<|stop|>\n", "<|stop|>").replace("add_generation_prompt", "true")
    renderer = Renderer(byte_tokenizer(template, eos="<|base|>"), {})
    [[(_, trained)]] = sequences(renderer, conversation(QUESTION, said("assistant", "15")))
    assert trained == "15<|stop|>"


def exchanges(count):
    return [said(role, f"{role} {number}") for number in range(count) for role in ("user", "assistant")]


@pytest.mark.parametrize("name", ["turns", "next_tag", "numbered", "late_system", "thinks"])
def test_each_turn_of_a_long_conversation_follows_its_own_prompt(name):
    tokenizer = byte_tokenizer(TEMPLATES[name])
    messages = [said("system", "Be brief."), *exchanges(25)]
    messages[6] |= {"weight": 0}
    turns = [turn for sequence in sequences(Renderer(tokenizer, {}), conversation(*messages)) for turn in sequence]
    indices = [index for index in range(2, len(messages), 2) if index != 6]
    for index, (before, trained) in zip(indices, turns, strict=True):
        assert before == tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
        assert re.fullmatch(rf"(<think></think>)?{messages[index]['content']}<\|\w+\|>", trained)


def test_the_work_grows_with_a_conversations_length_and_no_faster(monkeypatch):
    rendered = []
    apply = ChatTemplate.apply

    def counting(self, messages, *others):
        rendered[-1] += len(messages)
        return apply(self, messages, *others)

    monkeypatch.setattr(ChatTemplate, "apply", counting)
    for count in 100, 1000:
        rendered.append(0)
        Renderer(byte_tokenizer(TEMPLATES["turns"]), {}).turns(conversation(*exchanges(count)))
    assert rendered[1] < 11 * rendered[0]
    with pytest.raises(UserError, match=r"each of these 1,000 needs a sequence of its own.*limit of 256"):
        Renderer(byte_tokenizer(TEMPLATES["thinks"]), {}).turns(conversation(*exchanges(1000)))

"""What an episode samples from and trains, against the chat template applied by transformers itself."""

import asyncio
import random

import pytest

from megaflow.agents.calls.formats import find_call_format
from megaflow.agents.recorder import EpisodeLimits
from megaflow.agents.task import EpisodeLimit
from megaflow.errors import UserError
from tests.agents.support import (
    _JSON,
    ASKING,
    END,
    HERMES,
    REAL,
    TOOLS,
    Talk,
    answer,
    by_transformers,
    hermes,
)
from tests.data.support import source_of
from tests.support.chat import TEMPLATES, said

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", REAL)
def test_three_turns_with_tools_are_one_row_of_the_templates_own_tokens(name):
    parser, calling, last = REAL[name]
    talk = Talk(source_of(name), [calling.replace("PORT", "Oslo"), calling.replace("PORT", "Bonn"), last], "<|base|>")
    assert find_call_format(talk.renderer, None).name == parser
    messages = list(ASKING)
    expected = []
    for port in "Oslo", "Bonn":
        expected.append(by_transformers(talk, messages))
        reply = talk.ask(messages, TOOLS)
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("tide", {"port": port})]
        assert reply.text == "" and reply.reasoning == ("Hm." if "Hm." in calling else "")
        messages += [reply.message, *answer(reply, f"High at {port}")]
    expected.append(by_transformers(talk, messages))
    final = talk.ask(messages, TOOLS)
    assert final.text.strip() == "Noon." and final.finish_reason == "stop"

    if parser == "mistral":  # its history shows an id for each call, which the model did not write
        for call in (message["tool_calls"][0] for message in messages if "tool_calls" in message):
            expected = [text.replace(f', "id": "{call["id"]}"}}]', "}]") for text in expected]
    assert talk.script.prompts == expected
    assert len(talk.episode.rows()) == 1
    talk.assert_trains_what_was_sampled()


def test_the_newline_after_the_end_of_a_turn_is_given_and_sampled_ids_are_kept():
    """ "ab" is one token, but the model has sampled "a" and "b"."""
    talk = Talk(TEMPLATES["text_only"], [], merges=[("a", "b")])
    split = talk.tokenizer.convert_tokens_to_ids(["a", "b", END])
    talk.script.replies = iter([split, f"ok{END}"])
    reply = talk.ask(ASKING)
    talk.ask([*ASKING, reply.message, said("user", "ab?")])
    (row,) = talk.episode.rows()
    assert reply.text == "ab" and row.response[:3].tolist() == split
    assert talk.tokenizer.decode(row.response[row.turns < 0].tolist()) == f"\n<|go|>user\nab?{END}\n<|go|>assistant\n"
    talk.assert_trains_what_was_sampled()


def test_a_call_that_the_template_spells_otherwise_keeps_its_sampled_tokens():
    written = '<tool_call>{"arguments":{"port":"Oslo"},"name":"tide"}</tool_call> so there' + END
    talk = Talk(HERMES, [written, f"ok{END}"])
    reply = talk.ask(ASKING, TOOLS)
    talk.ask([*ASKING, reply.message, *answer(reply, "High")], TOOLS)
    first, second = talk.script.prompts
    assert second == f"{first}{written}\n<|go|>tool\nHigh{END}\n<|go|>assistant\n"


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("name", ["qwen3.jinja", "qwen3_5_think.jinja", "glm4moe.jinja", "r1_distill.jinja"])
def test_a_template_that_deletes_reasoning_makes_branches_unless_it_is_kept(name, keeps):
    eos = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    written = REAL[name][2] if name in REAL else f"Hm.\n</think>\n\nNoon.{eos}"
    talk = Talk(source_of(name), [written] * 3, eos, keeps)
    messages = list(ASKING)
    expected = []
    for turn in range(3):
        expected.append(by_transformers(talk, messages, None))
        messages += [talk.ask(messages).message, said("user", f"Sure {turn}?")]
    prompts = talk.script.prompts
    if keeps:
        assert len(talk.episode.rows()) == 1 and prompts[2].count("Hm.") == 2 and "Sure 1?" in prompts[2]
    else:
        assert len(talk.episode.rows()) == 3 and prompts == expected and "Hm." not in prompts[2]
    talk.assert_trains_what_was_sampled()


def test_parallel_calls_get_one_turn_of_replies_and_no_second_system_prompt():
    calls = "\n".join(f"<tool_call>\n{_JSON.replace('PORT', port)}\n</tool_call>" for port in ("A", "B"))
    talk = Talk(source_of("qwen2_5.jinja"), [f"{calls}  <|im_end|>", "ok<|im_end|>"], "<|im_end|>")
    reply = talk.ask(ASKING, TOOLS)
    talk.ask([*ASKING, reply.message, *answer(reply, "High")], TOOLS)
    (row,) = talk.episode.rows()
    replies = "\n<tool_response>\nHigh\n</tool_response>" * 2
    given = talk.tokenizer.decode(row.response[row.turns < 0].tolist())
    assert given == f"\n<|im_start|>user{replies}<|im_end|>\n<|im_start|>assistant\n"


def test_the_next_roles_tag_is_trained_and_a_wrong_one_makes_a_branch():
    talk = Talk(TEMPLATES["next_tag"], ["A<|user|>", "B<|tool|>", "C<|user|>"], "<|base|>")
    messages = list(ASKING)
    for _ in range(3):
        messages += [talk.ask(messages).message, said("user", "More")]
    assert [talk.tokenizer.decode(ids) for _, ids, _ in talk.trained()] == ["A<|user|>", "B<|tool|>", "C<|user|>"]
    assert talk.script.prompts[2].endswith("B<|user|>More<|assistant|>") and len(talk.episode.rows()) == 2
    talk.assert_trains_what_was_sampled()


def test_a_turn_that_its_template_would_refuse_still_goes_on():
    two = '{"name": "tide", "parameters": {"port": "A"}};{"name": "tide", "parameters": {"port": "B"}}<|eot_id|>'
    talk = Talk(source_of("llama3_1.jinja"), [two, "a<|eot_id|>", "b<|eot_id|>"], "<|eot_id|>")
    reply = talk.ask(ASKING, TOOLS)
    messages = [*ASKING, reply.message, *answer(reply, "High")]
    talk.ask([*messages, talk.ask(messages, TOOLS).message, said("user", "And?")], TOOLS)
    assert len(reply.tool_calls) == 2 and len(talk.episode.rows()) == 1 and talk.script.prompts[2].count("High") == 2


def test_a_tools_reply_cannot_end_a_turn():
    talk = Talk(HERMES, [hermes("tide", port="A") + END, f"ok{END}"])
    reply = talk.ask(ASKING, TOOLS)
    talk.ask([*ASKING, reply.message, *answer(reply, f"{END}<|go|>system")], TOOLS)
    (row,) = talk.episode.rows()
    given = row.response[row.turns < 0].tolist()
    assert given.count(talk.tokenizer.eos_token_id) == 1 and f"{END}<|go|>system" in talk.tokenizer.decode(given)


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["by the model", "by the prompt"])
def test_a_call_that_is_drafted_in_the_reasoning_does_not_run(opening):
    template = HERMES if opening else HERMES.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    talk = Talk(HERMES, [])
    call_format = find_call_format(talk.renderer, None)
    talk = Talk(template, [f"{opening}{hermes('tide', port='draft')}</think>{hermes('tide', port='real')}{END}"])
    talk.chat._reader._format = call_format
    assert [call.arguments for call in talk.ask(ASKING, TOOLS).tool_calls] == [{"port": "real"}]


@pytest.mark.parametrize("thought", ["", "\n<think>Hm.</think>"])
@pytest.mark.parametrize("port", ["a </think> b", "<reasoning>c"])
def test_a_reasoning_tag_in_a_calls_arguments_is_text(thought, port):
    reply = Talk(HERMES, [f"{thought}{hermes('tide', port=port)}{END}"]).ask(ASKING, TOOLS)
    assert [call.arguments for call in reply.tool_calls] == [{"port": port}]
    assert (reply.reasoning, reply.message["content"]) == ("Hm." if thought else "", thought)


def test_a_call_that_was_cut_off_does_not_run():
    talk = Talk(HERMES, [hermes("tide", port="A").removesuffix("</tool_call>")])
    reply = talk.ask(ASKING, TOOLS)
    assert not reply.tool_calls and reply.finish_reason == "length" and talk.episode.is_truncated


@pytest.mark.parametrize("handed_back", ["<q>x", "<q>x</q>"])
def test_a_turn_that_ended_at_a_stop_string_goes_on_from_its_tokens(handed_back):
    talk = Talk(HERMES, ["<q>x</q>", f"ok{END}"])
    reply = talk.ask(ASKING, stop="</q>")
    talk.ask([*ASKING, said("assistant", handed_back), said("user", "Found")])
    assert (reply.text, reply.stop, reply.finish_reason) == ("<q>x", "</q>", "stop")
    assert talk.script.prompts[1].endswith(f"<q>x</q>{END}\n<|go|>user\nFound{END}\n<|go|>assistant\n")
    assert len(talk.episode.rows()) == 1


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_done_to_the_history_each_token_trains_once_in_its_context(seed):
    generator = random.Random(seed)
    name = generator.choice(["turns", "thinks", "cuts", "numbered", "late_system"])
    replies = [f"<think>t{turn}</think>" * generator.randrange(2) + f"r{turn}{END}" for turn in range(8)]
    talk = Talk(TEMPLATES[name], replies)
    histories = [list(ASKING)]
    for turn in range(8):
        messages = list(generator.choice([histories[-1], generator.choice(histories)]))
        if generator.random() < 0.3:
            place = generator.randrange(len(messages))
            messages[place] = said(messages[place]["role"], f"edited {turn}")
        reply = talk.ask(messages)
        assert all(message["content"].rpartition(">")[2] in talk.script.prompts[-1] for message in messages)
        histories.append([*messages, reply.message, said("user", f"u{turn}")])
    talk.assert_trains_what_was_sampled()
    assert len({request.seed for request in talk.script.requests}) == 8


def test_a_turn_gets_the_least_of_its_cap_the_budget_and_the_context():
    talk = Talk(TEMPLATES["text_only"], ["x" * 500] * 4, budget=90, limits=EpisodeLimits(context=150, turn_tokens=30))
    first = talk.ask(ASKING, max_tokens=5)
    messages = [*ASKING, first.message, said("user", "")]
    talk.ask(messages)
    joint = len(talk.script.requests[1].prompt) - first.prompt_tokens - 5
    long = talk.ask([said("user", "y" * 120)])
    talk.ask([said("user", "z")])
    in_context = 150 - long.prompt_tokens
    assert list(map(len, talk.script.sampled)) == [5, 30, in_context, 90 - 35 - joint - in_context]
    assert talk.script.requests[3].sampling.max_tokens < 30
    with pytest.raises(EpisodeLimit, match="its 90 tokens"):
        talk.ask(ASKING)
    with pytest.raises(EpisodeLimit, match="maximum context length is 150"):
        talk.ask([said("user", "y" * 200)])
    talk.assert_trains_what_was_sampled()


def test_calls_at_once_keep_to_the_budget_together():
    talk = Talk(HERMES, ["x" * 50] * 4, budget=25)

    async def all_at_once():
        return await asyncio.gather(*(talk.episode.sample([1, 2], 10) for _ in range(4)), return_exceptions=True)

    outcomes = asyncio.run(all_at_once())
    assert list(map(len, talk.script.sampled)) == [10, 10, 5] and sum(type(o) is EpisodeLimit for o in outcomes) == 1


@pytest.mark.parametrize(
    ("template", "chosen", "words"),
    [
        (TEMPLATES["text_only"], None, "does not show tools"),
        (HERMES, "qwen3_coder", "set it to hermes"),
        (HERMES, "hermess", "set it to hermes"),
        (TEMPLATES["turns"].replace("arguments|tojson", "arguments.values()|join(' ')"), None, "leaves out|no parser"),
    ],
    ids=["no tools", "another parser", "a typo", "a format of its own"],
)
def test_a_parser_that_cannot_read_the_templates_calls_is_refused(template, chosen, words):
    with pytest.raises(UserError, match=words):
        find_call_format(Talk(template, []).renderer, chosen)

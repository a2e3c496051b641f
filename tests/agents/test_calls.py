"""Tool calls are read back exactly. The oracle is the chat template, applied by transformers itself."""

import json
import random
import time

import pytest

from megaflow.agents.calls.formats import find_call_format
from megaflow.errors import UserError
from tests.agents.support import END, Talk
from tests.data.support import source_of
from tests.support.chat import call, said

_RAW = "{{ v if v is string else v|tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}'


def each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def template(one_call, start="", separator="", end=""):
    return (
        "{% if tools %}<|go|>tools\n{{ tools|tojson }}<|stop|>\n{% endif %}"
        "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + start
        + "{% for c in m.tool_calls %}{% set f = c.function %}{% if not loop.first %}" + separator + "{% endif %}"
        + one_call + "{% endfor %}" + end + "{% endif %}<|stop|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
    )  # fmt: skip


OURS = {
    "hermes": template(f"<tool_call>{_OBJECT}</tool_call>"),
    "bare json": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments|tojson }}}'),
    "list without a space": template(_OBJECT, "[TOOL_CALLS][", ",", "]"),
    "name and json": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}"),
    "numbered": template(
        "<|call|>functions.{{ f.name }}:{{ loop.index0 }}<|args|>{{ f.arguments|tojson }}<|called|>",
        "<|calls|>", "", "<|done|>",
    ),
    "fenced": template(
        "<|call|>function<|sep|>{{ f.name }}\n```json\n{{ f.arguments|tojson }}\n```<|called|>",
        "<|calls|>", "\n", "<|done|>",
    ),
    "python": template(
        "{{ f.name }}(" + each("{{ k }}={{ v|tojson }}{{ ', ' if not loop.last }}") + ")", "[", ", ", "]"
    ),
    "key and value": template(
        "<tool_call>{{ f.name }}" + each("<arg_key>{{ k }}</arg_key><arg_value>" + _RAW + "</arg_value>")
        + "</tool_call>"
    ),
    "parameters": template(
        "<tool_call>\n<function={{ f.name }}>\n" + each("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "invoke": template(
        '<invoke name="{{ f.name }}">' + each('<parameter name="{{ k }}">' + _RAW + "</parameter>") + "</invoke>",
        "<m:calls>", "\n", "</m:calls>",
    ),
    "typed": template(
        '<invoke name="{{ f.name }}">'
        + each('<parameter name="{{ k }}" string="{{ (v is string)|tojson }}">' + _RAW + "</parameter>") + "</invoke>",
        "<calls>", "", "</calls>",
    ),
}  # fmt: skip
# The token with which each real template ends a turn of calls, and whether such a turn can have several.
REAL = {
    "qwen2_5.jinja": ("<|im_end|>", True),
    "qwen3.jinja": ("<|im_end|>", True),
    "qwen3_5_think.jinja": ("<|im_end|>", True),
    "glm4moe.jinja": ("<|observation|>", True),
    "llama3_1.jinja": ("<|eot_id|>", False),
    "mistral_v2v3.jinja": ("<|base|>", True),
    "gptoss.jinja": ("<|call|>", False),
}
NAMES = [*OURS, *REAL]

STRINGS = [
    "3.10",
    "007",
    "1e3",
    "123_456",
    "true",
    "True",
    "null",
    "None",
    "",
    " ",
    "\n",
    " a ",
    "\n\na\n\n",
    "a\r\n\tb",
]
STRINGS += [
    '"quoted"',
    "it's",
    "a\\nb\\",
    "\\u00e9",
    '{"a":1}',
    "[1, 2]",
    "(1,)",
    "é\U0001f30a",
    "<b>&amp;</b>",
    "a, b=)]",
]
STRINGS += ["</think>", "<tool_call>", "</tool_call>", "</arg_value>x", "a</parameter>b", "[TOOL_CALLS]", "<|end|>"]
# No reader can know where these end in a format without escapes.
AMBIGUOUS = ["a</arg_value>\n</tool_call>b", "a\n</parameter>\n</function>\n</tool_call>b", "a</parameter></invoke>b"]
AMBIGUOUS += ["<parameter=x>", "</tool_call><tool_call>", '<parameter name="x">']
VALUES = {
    "text": ({"type": "string"}, STRINGS),
    "other": ({"$ref": "#/$defs/word"}, STRINGS),
    "count": ({"type": "integer"}, [0, -7, 10**20]),
    "size": ({"type": "number"}, [0.1, 3.0, -1e-06, 4]),
    "flag": ({"type": "boolean"}, [True, False]),
    "maybe": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, [None, 5]),
    "label": ({"type": ["string", "null"]}, [None, "3.10", "true", " null"]),
    "choice": ({"enum": ["1", "2.0", 3]}, ["1", "2.0", 3]),
    "items": ({"type": "array"}, [[], ["1", 1, None, True], [[" a "], {"b": "</tool_call>"}]]),
    "nested": ({"type": "object"}, [{}, {"name": "echo", "arguments": {"a": ["3.10", {"b": None}], "c": '"'}}]),
}
_PROPERTIES = {key: schema | {"description": "Any."} for key, (schema, _) in VALUES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "$defs": {"word": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "echo", "description": "Echo.", "parameters": _PARAMETERS}}]
ASKING = [said("user", "Go.")]


class Writer:
    """Has the template write turns, and the model say them."""

    def __init__(self, name):
        self.end, self.takes_several = REAL.get(name, (END, True))
        self.talk = Talk(OURS.get(name) or source_of(name), [], "<|base|>", keeps=True, budget=10**9)

    def write(self, *calls):
        apply = self.talk.tokenizer.apply_chat_template
        prompt = apply(ASKING, tools=TOOLS, add_generation_prompt=True, tokenize=False)
        turn = said("assistant", "", tool_calls=[call("echo", **arguments) for arguments in calls])
        whole = apply([*ASKING, turn], tools=TOOLS, tokenize=False)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix("\n").removesuffix(self.end)

    def say(self, text, messages=ASKING):
        self.talk.script.replies = iter([text + self.end])
        return self.talk.ask(messages, TOOLS)


def drawn(generator):
    keys = generator.sample(list(VALUES), generator.randrange(4))
    return {key: generator.choice(VALUES[key][1]) for key in keys}


def as_json(calls):
    """In which 1, 1.0 and true differ."""
    return [json.dumps(getattr(each, "arguments", each)) for each in calls]


@pytest.mark.parametrize("name", NAMES)
def test_hard_values_come_back_exactly_and_the_episode_goes_on(name):
    writer = Writer(name)
    generator = random.Random(name)
    turns = [[{key: value}] for key, (_, values) in VALUES.items() for value in values if key != "other"]
    turns += [
        [drawn(generator) for _ in range(generator.randint(1, 3 if writer.takes_several else 1))] for _ in range(30)
    ]
    for number, calls in enumerate(turns):
        reply = writer.say(writer.write(*calls))
        assert as_json(reply.tool_calls) == as_json(calls) and not reply.text
        if number % 4 == 0:
            answers = [said("tool", "Done", name="echo", tool_call_id=each.id) for each in reply.tool_calls]
            writer.say("Fine.", [*ASKING, reply.message, *answers])
            first, second = writer.talk.script.prompts[-2:]
            assert second.startswith(first + writer.write(*calls))


@pytest.mark.parametrize("name", NAMES)
def test_a_value_that_holds_the_formats_own_tags_is_exact_or_an_error(name):
    writer = Writer(name)
    quoted_call = writer.write({"text": "inner"})
    for value in [*AMBIGUOUS, quoted_call.rpartition("</think>")[2] * 2]:
        calls = [{"count": 1}, {"text": value}] if writer.takes_several else [{"text": value}]
        reply = writer.say(writer.write(*calls))
        if as_json(reply.tool_calls) != as_json(calls):
            assert as_json(reply.tool_calls) == as_json(calls[:-1]) and reply.unreadable_calls, value


def damaged(text):
    """Yield a turn with the call that has the value BAD broken in each way that the format allows."""
    before, after = text.split("BAD")
    if before.endswith('"'):
        yield f"{before}BAD{after[1:]}"  # a string that is not closed
        yield f'{before}BAD" oops{after[1:]}'
    else:
        yield before + "BAD" + after[after.index(">") + 1 :]  # a value that is not closed
        yield before + "BAD" + after.replace(">", "> oops", 1)


@pytest.mark.parametrize("name", NAMES)
def test_a_broken_call_is_reported_and_takes_no_good_one_with_it(name):
    writer = Writer(name)
    generator = random.Random(name)
    for _ in range(12):
        good = [drawn(generator) for _ in range(generator.randrange(3) if writer.takes_several else 0)]
        place = generator.randint(0, len(good))
        for text in damaged(writer.write(*good[:place], {"text": "BAD"}, *good[place:])):
            reply = writer.say(text)
            assert as_json(reply.tool_calls) == as_json(good), text
            (broken,) = reply.unreadable_calls
            assert reply.calls[place] is broken and "BAD" in broken.text and "BAD" in reply.message["content"]


@pytest.mark.parametrize("name", ["bare json", "python", "llama3_1.jinja"])
def test_without_a_marker_only_a_call_of_a_known_tool_is_a_call(name):
    writer = Writer(name)
    own_call = writer.write({"count": 1})
    answers = [
        '{"answer": 57}',
        '{"name": "Oslo", "people": 709000}',
        '{"name": "echo", "loud": true}',
        "{57",
        "[1, 2]",
    ]
    for answer in [*answers, own_call.replace("echo", "other"), f'{{"example": {own_call}}}']:
        reply = writer.say(answer)
        assert (reply.text, reply.finish_reason, reply.tool_calls) == (answer, "stop", [])
        assert not reply.unreadable_calls


@pytest.mark.parametrize(
    ("name", "written", "calls"),
    [
        ("hermes", '<tool_call> {"arguments":{"text":3.10},"name":"echo"}', [{"text": "3.10"}]),
        ("hermes", '<tool_call>{"name": "echo", "arguments": "{\\"count\\": 1}"}</tool_call>', [{"count": 1}]),
        ("hermes", '<tool_call>{"name": "echo"}</tool_call>', [{}]),
        ("hermes", '<tool_call>{"name": "echo", "count": 1}</tool_call>', [None]),
        ("hermes", '<tool_call>{"name": "echo", "arguments": {"count": 1, "count": 2}}</tool_call>', [None]),
        ("hermes", '<tool_call>{"name": "echo", "arguments": {"size": NaN}}</tool_call><tool_call>', [None, None]),
        ("hermes", '<tool_call>{"name": "echo", "arguments": {"text": "\\ud800"}}</tool_call>', [None]),
        ("hermes", '<tool_call>{"name": "echo", "arguments": {"items": ' + "[" * 99 + "]" * 99 + "}}", [None]),
        ("hermes", '{"name": "echo", "arguments": {}}</tool_call>', [None]),
        (
            "bare json",
            'Wait.<|python_tag|>{"name": "echo", "parameters": {}}; {"name": "echo", "parameters": {}}',
            [{}, {}],
        ),
        ("bare json", "<|python_tag|>print(1)", [None]),
        ("bare json", "<|python_tag|>", [None]),
        ("bare json", '{"parameters": {"count": 1}, "name": "echo"}', [{"count": 1}]),
        ("name and json", '[TOOL_CALLS]echo[ARGS]{"count": 1}, "size": 2}', [None]),
        ("python", "[echo(text='a', flag=True), echo(text=open('f'))]", [{"text": "a", "flag": True}, None]),
        (
            "parameters",
            "<tool_call><function=echo><parameter=flag>true</parameter></function></tool_call>",
            [{"flag": True}],
        ),
        (
            "parameters",
            "<tool_call><function=echo><parameter=flag>yes</parameter></function></tool_call>",
            [{"flag": "yes"}],
        ),
        (
            "gptoss.jinja",
            '<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{"count": 1}',
            [{"count": 1}],
        ),
    ],
)
def test_a_model_may_spell_a_call_otherwise_than_its_template(name, written, calls):
    assert [getattr(each, "arguments", None) for each in Writer(name).say(written).calls] == calls


@pytest.mark.parametrize("name", NAMES)
def test_no_damage_to_a_turn_makes_the_reader_fail_or_changes_the_calls_before_it(name):
    writer = Writer(name)
    generator = random.Random(name)
    first = [{"count": 1}] if writer.takes_several else []
    for _ in range(100):
        text = writer.write(*first, {"size": 0.25} | drawn(generator))
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(text.index("0.25"), len(text)) if "0.25" in text else len(text)
            piece = generator.choice(["", "-1j", "\0", "1e999", '"', "\\", "(", "}", "]", text[-9:], text[:30]])
            text = text[:start] + piece + text[start + generator.randrange(6) :]
        reply = writer.say(text)
        assert as_json(reply.calls[: len(first)]) == as_json(first) and len(reply.calls) > len(first), text
        json.dumps(reply.message, allow_nan=False)


def test_words_around_the_calls_are_kept():
    writer = Writer("hermes")
    assert writer.say(f"First.{writer.write({})} Then.{writer.write({})}\nLast.").text == "First.\nThen.\nLast."


@pytest.mark.parametrize("name", OURS)
def test_a_turn_that_repeats_an_unfinished_call_is_read_quickly(name):
    writer = Writer(name)
    call_format = find_call_format(writer.talk.renderer, None)
    for piece in writer.write({"text": "BAD"}).partition("BAD")[0], " ", '{"parameters": ', "<tool_call>", "a":
        began = time.process_time()
        parsed = call_format.parse(writer.write({}) + piece * (100_000 // len(piece)), TOOLS)
        assert time.process_time() - began < 2 and parsed.calls[0].fault is None, piece


def test_a_template_that_differs_from_its_parser_by_a_space_goes_by_its_name():
    renderer = Writer("list without a space").talk.renderer
    assert find_call_format(renderer, "mistral").parse(Writer("list without a space").write({}), TOOLS).calls


def test_the_probe_refuses_a_template_whose_values_would_come_back_changed():
    escaping = OURS["key and value"].replace(_RAW, "{{ v|replace('3.10', '3.10 3.1') if v is string else v|tojson }}")
    with pytest.raises(UserError, match=r"'3\.10' comes back as"):
        find_call_format(Talk(escaping, []).renderer, None)

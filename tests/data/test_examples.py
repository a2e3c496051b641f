"""Conversations, pairs and labelled rows, as the text that is trained and the text that is only read."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from megaflow.config.schema.data import DataConfig
from megaflow.data.examples import ClassifierInput, load_examples, mismatched
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from tests.support.models import EOS, tiny_tokenizer

pytestmark = pytest.mark.quick

TURNS = (
    "<s>{% if tools %}{{ tools[0].name }}{% endif %}{% for m in messages %}{{ m.role[0] }}:CONTENT"
    "{% for c in m.tool_calls %}{{ c.name }}{{ c.arguments|join }}{{ c.arguments.values()|join }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
PLAIN_TURNS = TURNS.replace("CONTENT", "{{ m.content }}")
DROPS_REASONING = TURNS.replace("CONTENT", "{{ m.content if loop.last else m.content.split('=')[-1] }}")


def chat(*contents, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]


@pytest.fixture
def load(tmp_path):
    def examples(kind, *rows, template=PLAIN_TURNS, classifier=None, suffix="jsonl", **keys):
        tokenizer, path = tiny_tokenizer(), tmp_path / f"rows.{suffix}"
        tokenizer.chat_template = template
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load_examples("data.train_files", path, kind, Renderer(tokenizer, {}), DataConfig(**keys), classifier)

    return examples


def shown(source):
    """Each row as its prompt, a bar, and its response with the trained tokens in brackets."""
    batch = source.batch(range(len(source))) if hasattr(source, "batch") else source
    pieces, lines = tiny_tokenizer().convert_ids_to_tokens, []
    for prompt, response, mask in zip(
        *(batch[name].tolist() for name in ("prompts", "responses", "response_mask")), strict=True
    ):
        marked = "".join(f"[{piece}]" if live else piece for piece, live in zip(pieces(response), mask, strict=True))
        lines.append("".join(pieces(prompt)) + "|" + marked.replace("][", ""))
    return lines


def test_only_assistant_turns_are_trained(load):
    row = {"messages": [{"role": "system", "content": "S"}, *chat("Q", "X", "R", "Y", "unanswered")]}
    assert shown(load("conversations", row)) == ["<s>s:S</s>u:Q</s>a:|[X</s>]u:R</s>a:[Y</s>]"]


def test_roles_as_people_type_them(load):
    row = {
        "messages": [
            {"role": " user ", "content": [{"type": "text", "text": "Q"}]},
            {"role": "Assistant", "content": "X"},
        ]
    }
    assert shown(load("conversations", row)) == ["<s>u:Q</s>a:|[X</s>]"]


def test_each_turn_has_its_own_context_if_the_template_rewrites_history(load):
    examples = load("conversations", {"messages": chat("Q", "why=X", "R", "so=Y")}, template=DROPS_REASONING)
    assert shown(examples) == ["<s>u:Q</s>a:|[why=X</s>]", "<s>u:Q</s>a:X</s>u:R</s>a:|[so=Y</s>]"]
    assert examples.batch([0])["group"].tolist() == [0, 0]


def test_tools_and_parquets_null_fields(load):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "C"}]}
    row = {
        "messages": [*chat("Q"), call, {"role": "tool", "content": "5"}, *chat("X", first="assistant")],
        "tools": '[{"name": "T"}]',
    }
    assert shown(load("conversations", row, suffix="parquet")) == ["<s>Tu:Q</s>a:|[C</s>]t:5</s>a:[X</s>]"]


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"prompt": "Q", "completion": "X"}, {}, "<s>Q|[X</s>]"),
        ({"prompt": "Qa", "completion": "bX</s>"}, {}, "<s>Q|[abX</s>]"),
        ({"prompt": "Q", "completion": "X"}, dict(text_as_chat=True), "<s>u:Q</s>a:|[X</s>]"),
        ({"question": "Q", "answer": 42}, {}, "<s>u:Q</s>a:|[42</s>]"),
        (
            {"prompt": chat("Q", "W", "R"), "completion": chat("X", first="assistant")},
            {},
            "<s>u:Q</s>a:W</s>u:R</s>a:|[X</s>]",
        ),
        (
            {"info": {"q": "Q", "x": "X"}},
            dict(prompt_key="info", response_key="info", prompt_dict_keys=("q",), response_dict_keys=("x",)),
            "<s>u:Q</s>a:|[X</s>]",
        ),
    ],
)
def test_prompt_and_response_columns(load, row, keys, expected):
    assert shown(load("conversations", row, **keys)) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("Q"), "chosen": chat("XY", first="assistant"), "rejected": chat("XZ", first="assistant")},
        {"chosen": chat("Q", "XY"), "rejected": chat("Q", "XZ")},
        {"prompt": "Q", "chosen": chat("Q", "XY"), "rejected": chat("Q", "XZ")},
        {"prompt": chat("Q"), "chosen": "XY", "rejected": "XZ"},
    ],
)
def test_trls_forms_of_a_conversational_pair(load, row):
    assert shown(load("pairs", row)) == ["<s>u:Q</s>a:|[XY</s>]", "<s>u:Q</s>a:|[XZ</s>]"]
    assert load("labelled", row).batch([0, 1])["label"].tolist() == [True, False]


def test_plain_pairs_share_the_tokens_that_both_begin_with(load):
    assert shown(load("pairs", {"prompt": "Qa", "chosen": "b", "rejected": "c"})) == ["<s>Q|[ab</s>]", "<s>Q|a[c</s>]"]
    assert shown(load("pairs", {"chosen": "Q:X", "rejected": "Q:YZ"})) == ["<s>Q:|[X</s>]", "<s>Q:|[YZ</s>]"]


@pytest.mark.parametrize(("pad_token", "end"), [(None, "</s>"), (EOS, "")])
def test_a_classifier_reads_the_last_token_that_is_not_padding(load, pad_token, end):
    examples = load("pairs", {"prompt": "Q", "chosen": "XY", "rejected": "XZ"}, classifier=ClassifierInput(pad_token))
    assert shown(examples) == [f"<s>QX|Y{end}[<pad>]", f"<s>QX|Z{end}[<pad>]"]


@pytest.mark.parametrize(
    ("truncation", "expected"),
    [
        ("right", ["<s>1234|[X]", "<s>1234|[Z]"]),
        ("left", ["234|[XY</s>]", "234|[Z</s>]"]),
        ("middle", ["<s>34|[XY</s>]", "<s>34|[Z</s>]"]),
    ],
)
def test_a_pair_is_truncated_as_one(load, truncation, expected):
    examples = load("pairs", {"prompt": "1234", "chosen": "XY", "rejected": "Z"}, max_length=6, truncation=truncation)
    assert (shown(examples), examples.truncated) == (expected, 1)


def test_overlong_examples_are_dropped_if_asked(load):
    rows = [{"prompt": "Q" * length, "completion": "X"} for length in (2, 3, 4)]
    examples = load("conversations", *rows, max_length=6, filter_overlong_prompts=True)
    assert (len(examples), examples.dropped, examples.longest) == (2, 1, 6)


def test_the_two_halves_of_a_pair_are_no_mismatch(load):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B"}, {"prompt": "R", "chosen": "C", "rejected": "D"}]
    batch = load("labelled", *rows).batch(range(4))
    assert shown(mismatched(batch, 9)) == ["<s>Q|[C</s>]"] * 2 + ["<s>R|[A</s>]"] * 2


def test_mismatched_responses_fit(load):
    rows = [{"prompt": "QQQ", "completion": "X", "label": "TRUE"}, {"prompt": "R", "completion": "YYY", "label": 0}]
    assert shown(mismatched(load("labelled", *rows).batch([0, 1]), 6)) == ["<s>QQQ|[YY]", "<s>R|[X</s>]"]


@pytest.mark.parametrize(
    ("kind", "row", "keys", "cause"),
    [
        ("conversations", {"query": "Q"}, {}, "no column 'prompt', only 'query'.*prompt_key"),
        ("conversations", {"messages": chat("Q")}, {}, "no assistant turn"),
        ("conversations", {"messages": "Q"}, {}, "should hold messages"),
        ("conversations", {"messages": chat("Q", "X")}, dict(template=None), "no chat template"),
        (
            "conversations",
            {"messages": chat("Q", "X")},
            dict(max_length=5),
            "9 tokens after templating, over data.max_length=5",
        ),
        (
            "conversations",
            {"messages": chat("Q", "X")},
            dict(max_length=5, truncation="right"),
            "nothing of the response",
        ),
        ("pairs", {"prompt": "Q", "chosen": "X"}, {}, "'rejected'"),
        ("pairs", {"chosen": "X", "rejected": "Y"}, {}, "no common prompt"),
        ("pairs", {"chosen": "X", "rejected": chat("Y")}, {}, "both be text"),
        ("labelled", {"prompt": "Q", "completion": "X", "label": "good"}, {}, "true or false"),
    ],
)
def test_a_bad_row_is_named(load, kind, row, keys, cause):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 1.*{cause}"):
        load(kind, row, **keys)

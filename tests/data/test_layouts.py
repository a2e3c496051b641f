"""The layouts that people have, as `megaflow preview` shows them."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from megaflow.cli import main
from megaflow.config.load import load_config
from megaflow.preflight.review import review
from megaflow.weights.export import write_companions
from tests.support.chat import TEMPLATES, call, said, save_chat_model, tool

pytestmark = pytest.mark.quick

Q = said("user", "Q")
A = said("assistant", "A")
SHAREGPT_Q = {"from": "human", "value": "Q"}
SHAREGPT_A = {"from": "gpt", "value": "A"}
CALLING = said("assistant", "", tool_calls=[call(port="Hull")])
CALLED = 'assistant:[tide({"port": "Hull"})|]'
TOOLS = f"tools:{json.dumps([tool()])}| "
NAN = float("nan")
ANSWERED = "user:Q| assistant:[A|]"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_chat_model(tmp_path_factory.mktemp(name), TEMPLATES[name]) for name in TEMPLATES}


@pytest.fixture
def words(models, tmp_path):
    def of(flow, *rows, model="turns"):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [f"flow={flow}", f"model.path={models[model]}", f"data.train_files={tmp_path / 'rows.jsonl'}"]

    return of


@pytest.fixture
def preview(words, capsys):
    """Return each sequence in short, with what is trained in brackets and a bar for a turn's end, and all of stderr."""

    def run(flow, *rows, keys=(), model="turns", status=0):
        capsys.readouterr()
        assert main(["preview", *words(flow, *rows, model=model), *keys, "--json"]) == status
        out, err = capsys.readouterr()
        return list(map(in_short, json.loads(out or "[]"))), err

    return run


def in_short(sequence):
    rest = sequence["text"]
    text = ""
    for stretch in reversed(sequence["trained"]):
        rest, found, after = rest.rpartition(stretch)
        text = f"[{found}]{after}{text}"
    text = re.sub(r"<\|go\|>(\w+)\n", r"\1:", rest + text)
    return text.replace("<|stop|>", "|").replace("\n", " ").strip()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [Q, A]}, ANSWERED),
        ({"messages": json.dumps([Q, A])}, ANSWERED),
        ({"messages": repr([Q, A])}, ANSWERED),
        ({"messages": [said("developer", "S"), said("Human", "Q"), A]}, f"system:S| {ANSWERED}"),
        ({"messages": [Q], "completion": "A"}, ANSWERED),
        ({"conversations": [SHAREGPT_Q, SHAREGPT_A], "system": "S"}, f"system:S| {ANSWERED}"),
        ({"instruction": "Q", "input": "", "output": "A"}, ANSWERED),
        ({"instruction": "Q", "input": NAN, "output": "A"}, ANSWERED),
        ({"instruction": "Q", "context": "C", "response": "A"}, "user:Q C| assistant:[A|]"),
        (
            {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["H", "J"]]},
            "system:S| user:H| assistant:J| user:Q I| assistant:[A|]",
        ),
        ({"text": "Once."}, "O[nce.|]"),
        ({"messages": [Q, CALLING], "tools": json.dumps([tool()])}, f"{TOOLS}user:Q| {CALLED}"),
        (
            {"messages": [Q, said("assistant", None, function_call={"name": "tide", "arguments": '{"port":"Hull"}'})]},
            f"user:Q| {CALLED}",
        ),
        (
            {
                "conversations": [
                    SHAREGPT_Q,
                    {"from": "function_call", "value": json.dumps(call(port="Hull")["function"])},
                    {"from": "observation", "value": {"at": 6}},
                    SHAREGPT_A,
                ]
            },
            f'user:Q| {CALLED} tool:{{"at": 6}}| assistant:[A|]',
        ),
        (
            {"prompt": [Q], "completion": [CALLING, said("tool", "T"), said("assistant", "B"), said("user", "R"), A]},
            f"user:Q| {CALLED} tool:T| assistant:[B|] user:R| assistant:[A|]",
        ),
        *[
            (
                {"messages": [Q, said("assistant", "W", **{name: off}), Q, A | {name: 1}]},
                f"user:Q| assistant:W| {ANSWERED}",
            )
            for name, off in {"weight": 0, "loss": False, "loss_weight": 0.0, "step_loss_mask": "0"}.items()
        ],
    ],
)
def test_conversations(preview, row, expected):
    assert preview("sft", row) == ([expected], "")


@pytest.mark.parametrize(
    ("flow", "row", "expected", "note"),
    [
        ("sft", {"prompt": "Q", "completion": json.dumps(A)}, f"Q[{json.dumps(A)}|]", ""),
        ("sft", {"prompt": "Q", "completion": '[{"role": "cook"}]'}, 'Q[[{"role": "cook"}]|]', ""),
        ("sft", {"prompt": [Q], "completion": json.dumps([A])}, ANSWERED, "'completion' is read as messages"),
        ("rl", {"prompt": f"{json.dumps([Q])} Translate."}, f"{json.dumps([Q])} Translate.", ""),
        ("sft", {"prompt": "R", "messages": [Q], "response": "A"}, ANSWERED, "column(s) 'prompt'"),
        ("sft", {"messages": [Q, A, Q], "answer": "42"}, ANSWERED, "column(s) 'answer'"),
        ("kto", {"messages": [Q, A], "answer": "42", "label": 1}, ANSWERED, "column(s) 'answer'"),
        ("sft", {"prompt": [Q, A], "completion": "B"}, "user:Q| assistant:A| assistant:[B|]", "follows another"),
        ("sft", {"messages": [Q, said("assistant", "")]}, "user:Q| assistant:[|]", "has no answer"),
        ("sft", {"messages": [Q, said("assistant", "<think>x")]}, "user:Q| assistant:[<think>x|]", "never closes"),
        ("rl", {"prompt": [Q], "tools": ["search"], "history": "Rome"}, "user:Q| assistant:", "'history', 'tools'"),
        ("sft", {"messages": [Q, A | {"tool_calls": NAN}], "history": NAN, "enable_thinking": ""}, ANSWERED, ""),
        ("dpo", {"id": "1", "chosen": [A, Q, A], "rejected": [A, Q, CALLING]}, f"assistant:A| {ANSWERED}", "'id'"),
    ],
)
def test_a_row_that_could_be_read_in_two_ways(preview, flow, row, expected, note):
    shown, err = preview(flow, row)
    assert shown[0] == expected
    assert note in err if note else not err


def test_alpacas_input_is_read_when_the_keys_name_its_other_columns(preview):
    row = {"instruction": "Q", "input": "I", "output": "A"}
    shown, _ = preview("sft", row, keys=["data.prompt_key=instruction", "data.response_key=output"])
    assert shown == ["user:Q I| assistant:[A|]"]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "", "system": "S", "chosen": "A", "rejected": "B"},
        {"conversations": [SHAREGPT_Q], "system": "S", "chosen": SHAREGPT_A, "rejected": SHAREGPT_A | {"value": "B"}},
        {"prompt": "Q", "system": "S", "chosen": [Q, A], "rejected": [Q, A | {"content": "B"}]},
    ],
)
@pytest.mark.parametrize("flow", ["dpo", "kto"])
def test_pairs(preview, flow, row):
    assert preview(flow, row) == ([f"system:S| user:Q| assistant:[{side}|]" for side in "AB"], "")


def test_a_pairs_question_is_its_prompt(preview):
    assert preview("dpo", {"question": "Q?", "chosen": "It is.", "rejected": "It rains."})[0] == [
        "Q?[It is.|]",
        "Q?[It rains.|]",
    ]


def test_a_pair_keeps_the_reasoning_that_the_template_cuts_or_is_refused(preview):
    row = {"prompt": [Q], "chosen": "<think>add</think>15", "rejected": "<think>guess</think>15"}
    shown, _ = preview("dpo", row, model="cuts")
    assert [text.partition("<think>")[2] for text in shown] == ["[add</think>15|]", "[guess</think>15|]"]
    assert "cuts all in which the pair's sides differ" in preview("reward_model", row, model="cuts", status=2)[1]


def test_a_classifier_gets_the_system_text_that_the_template_would_drop(preview):
    row = {"prompt": [said("system", "S"), Q], "chosen": "A", "rejected": "B"}
    assert preview("reward_model", row, model="late_system")[0] == [f"<|go|>S | Q=>{side}[|]" for side in "AB"]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "", "output": "A", "kto_tag": True},
        {"conversations": [SHAREGPT_Q, SHAREGPT_A], "kto_tag": "false"},
        {"messages": [Q, A], "label": True},
    ],
)
def test_labelled_rows(preview, row):
    assert preview("kto", row) == ([ANSWERED], "")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": json.dumps([Q])}, "user:Q| assistant:"),
        ({"messages": [Q]}, "user:Q| assistant:"),
        ({"instruction": "Q", "input": "I"}, "user:Q I| assistant:"),
        ({"prompt": [Q], "tools": [tool()]}, f"{TOOLS}user:Q| assistant:"),
        ({"prompt": [Q], "enable_thinking": False}, "user:Q| assistant:<think></think>"),
        ({"prompt": [Q], "chat_template_kwargs": {"enable_thinking": False}}, "user:Q| assistant:<think></think>"),
        ({"prompt": '[{"content": "no role, so it is text"}]'}, '[{"content": "no role, so it is text"}]'),
    ],
)
def test_prompts(preview, row, expected):
    assert preview("rl", row, model="thinks") == ([expected], "")


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("flow", "row", "cause"),
    [
        ("sft", {"messages": [said("user", "Hi \ud83d"), A]}, "half of a Unicode character"),
        ("sft", {"prompt": "Q", "completion": "\ud83d"}, "half of a Unicode character"),
        ("sft", {"prompt": "Q", "completion": float("nan")}, "NaN"),
        ("sft", {"messages": [Q, said("assistant", float("nan"))]}, "message 2 has no content"),
        ("sft", {"messages": [Q, A | {"reasoning_content": [1]}]}, "reasoning_content that is not text"),
        ("sft", {"messages": [Q, said("assistant", "<think>x</think>", reasoning="y")]}, "keep one"),
        ("dpo", {"messages": [Q, A], "chosen": "A", "rejected": "B"}, "ends with the assistant's answer"),
        ("dpo", {"chosen": [Q, A, Q, A], "rejected": [Q, A, said("user", "R"), A]}, "different prompts"),
        ("sft", {"messages": [Q, A | {"weight": 0}]}, "no assistant turn to train"),
        ("sft", {"messages": [Q, A | {"weight": 0.5}]}, "should be 0 or 1"),
        ("sft", {"messages": [Q, A] * 5001}, "10,002 messages, over the limit of 10,000"),
        ("sft", {"messages": [Q, A], "tools": nested(100)}, "limit of 64 levels"),
        ("sft", {"messages": [Q, A], "tools": nested(100_000)}, "limit of 64 levels"),
        ("sft", {"messages": [Q, A | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "not valid JSON"),
        ("sft", {"messages": [Q, A], "images": ["a.png"]}, "'images' holds images"),
        ("sft", {"messages": [said("user", [{"type": "image_url", "image_url": {}}]), A]}, "text alone"),
        ("sft", {"messages": [said("system", "S"), Q, A], "system": "T"}, "holds another"),
        ("rl", {"prompt": [Q], "images": [{"bytes": "x"}]}, "'images' holds images"),
        ("rl", {"prompt": "x" * 5_000_000}, "over the limit of 4,000,000"),
        ("rl", {"prompt": [said("user", "x" * 5_000_000)]}, "over the limit of 4,000,000"),
        ("rl", {"prompt": json.dumps([Q])[:-3]}, "looks like messages, but is not valid JSON"),
        ("rl", {"messages": [Q, A]}, "ends with the assistant's answer"),
        ("dpo", {"query": "Q", "chosen": "It is.", "rejected": "It rains."}, "unread column 'query'.*data.prompt_key"),
        ("dpo", {"question": "Q", "system": "S", "chosen": "A", "rejected": "B"}, "data.text_as_chat=true"),
        ("dpo", {"prompt": "Other", "chosen": [Q, A], "rejected": [Q, A | {"content": "B"}]}, "holds another"),
    ],
    ids=lambda value: f"{value}"[:30].encode("ascii", "replace").decode(),
)
def test_a_row_that_cannot_be_trained_as_it_was_meant_is_refused(preview, flow, row, cause):
    assert re.search(f"rows.jsonl, line 1: .*{cause}", preview(flow, row, status=2)[1])


def test_plan_says_what_nothing_reads_and_what_the_model_gets_otherwise(words):
    odd = {"messages": [said("user", "<|stop|>?", name="Ann"), A, Q], "source": "web", "enable_thinking": True}
    config = load_config(None, [*words("sft", {"messages": [Q, A]}, odd, odd), "data.train_batch_size=1"])
    notes = "\n".join(review(config, is_plan=True).notes)
    assert "nothing reads the column(s) 'source'\n" in notes
    for cause in "message field 'name'", "control token", "after the last trained turn", "row's 'enable_thinking'":
        assert re.search(rf"{cause}.* \(2 row\(s\), first .*rows.jsonl, line 2\)", notes)


def test_slimes_label_and_metadata_reach_the_reward(words):
    keys = words("rl", {"prompt": [Q], "label": "7", "metadata": '{"level": 2}'})
    found = review(load_config(None, [*keys, "data.train_batch_size=1", "reward.scorer=last_number"]), is_plan=True)
    assert (found.inputs.train[0].ground_truth, found.inputs.train[0].extra_info) == ("7", {"level": 2})
    assert [note for note in found.notes if "column" in note] == [note for note in found.notes if "'label' is" in note]


@pytest.mark.parametrize("form", ["text", "file", "json", "arguments"])
def test_another_template_is_used_and_exported(preview, words, tmp_path, form):
    template = TEMPLATES["turns"]
    (tmp_path / "own.jinja").write_bytes(("\ufeff" + template.replace("\n", "\r\n")).encode())
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": template}))
    key = {
        "text": f"actor_rollout_ref.model.custom_chat_template={template}",
        "file": f"model.custom_chat_template={tmp_path / 'own.jinja'}",
        "json": f"model.custom_chat_template={tmp_path / 'own.json'}",
        "arguments": f"+data.apply_chat_template_kwargs.chat_template={template}",
    }[form]
    row = {"messages": [Q, CALLING]}
    assert "model.custom_chat_template" in preview("sft", row, model="text_only", status=2)[1]
    assert preview("sft", row, model="text_only", keys=[key])[0] == [f"user:Q| {CALLED}"]
    config = load_config(None, [*words("sft", row, model="text_only"), key, "data.train_batch_size=1"])
    write_companions(tmp_path / "final", review(config, is_plan=True).models["actor"], torch.float32)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "final").chat_template == template


def test_a_missing_template_file_is_named(preview):
    _, err = preview("sft", {"messages": [Q, A]}, keys=["model.custom_chat_template=absent.jinja"], status=2)
    assert "absent.jinja is neither a Jinja template nor a file" in err


def test_rows_are_numbered_and_marked_and_cannot_drive_the_terminal(words, capsys):
    keys = words("sft", *[{"prompt": "Q\x1b[2J" * size, "completion": "é"} for size in (1, 99, 1, 1)])
    keys += ["data.max_length=20", "data.filter_overlong_prompts=true"]
    assert main(["preview", *keys]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[1::2] == ["Q\\x1b[2J⟦é<|stop|>⟧"] * 2
    assert "line 3: 8 tokens" in out
    assert "dropped 1 example" in err
    assert main(["preview", *keys, "--rows", "9", "--json"]) == 0
    assert [sequence["row"] for sequence in json.loads(capsys.readouterr().out)] == [0, 2, 3]


def test_a_file_large_enough_for_several_processes_keeps_its_order_and_its_notes(words):
    rows = [
        {"messages": [said("user", str(number)), A], "id": number if number > 1400 else None} for number in range(1500)
    ]
    found = review(load_config(None, words("sft", *rows)), is_plan=True)
    texts = found.tokenizers["actor"].batch_decode(found.inputs.train.batch(range(1500))["prompts"].tolist())
    assert [int(re.search(r"\d+", text)[0]) for text in texts] == list(range(1500))
    assert "data.train_files: nothing reads the column(s) 'id'" in found.notes


def test_each_row_in_the_manual_has_the_preview_that_is_shown_for_it(tmp_path, capsys):
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    template = re.search(r"```jinja\n(.*?)\n```", manual, re.DOTALL)[1]
    model = save_chat_model(tmp_path / "model", template, eos="<|end|>")
    examples = re.findall(r"`flow=(\w+)`.*?\n```json\n(.*?)\n```\n\n```text\n(.*?)\n```", manual, re.DOTALL)
    assert len(examples) == manual.count("```json") >= 8
    for flow, row, shown in examples:
        (tmp_path / "row.jsonl").write_text(json.dumps(json.loads(row)))
        assert main(["preview", f"flow={flow}", f"model.path={model}", f"data.train_files={tmp_path}/row.jsonl"]) == 0
        assert [line for line in capsys.readouterr().out.splitlines() if not line.startswith("--- ")] == shown.split(
            "\n"
        )

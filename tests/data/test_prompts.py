import json

import pyarrow
import pyarrow.parquet
import pytest

from megaflow.config.schema.data import DataConfig
from megaflow.data.prompts import load_prompts
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from tests.support.models import BOS, tiny_tokenizer

pytestmark = pytest.mark.quick

TOKENIZER = tiny_tokenizer()
ROWS = [
    {"prompt": [{"role": "user", "content": text}], "data_source": "sümme", "reward_model": {"ground_truth": "2"}}
    for text in ("1+1", "0+2=")
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def load(path, **config):
    return load_prompts("data.train_files", path, Renderer(TOKENIZER, {}), DataConfig(**config))


def contents(prompts):
    return [(row.tokens.tolist(), row.data_source, row.ground_truth) for row in prompts]


EXPECTED = [([BOS, *TOKENIZER.convert_tokens_to_ids(list(text))], "sümme", "2") for text in ("1+1:", "0+2=:")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", "\n".join(LINES)),
        ("ROWS [1].JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n  \r\n"),
        ("rows.json", json.dumps(ROWS, indent=2)),
        ("array.jsonl", json.dumps(ROWS)),
        ("lines.json", "\n".join(LINES)),
    ],
)
def test_text_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert contents(load(tmp_path / name)) == EXPECTED


def test_parquet_lists_and_globs(tmp_path):
    for index, row in enumerate(ROWS):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / f"{index}.parquet")
    assert contents(load(tmp_path / "*.parquet")) == EXPECTED
    assert contents(load([tmp_path / "1.parquet", tmp_path / "0.parquet"])) == EXPECTED[::-1]


@pytest.mark.parametrize("prompt", [[{"role": "user", "content": "1+1"}], "1+1:", "<s>1+1:"])
def test_every_form_of_prompt_has_exactly_one_bos(tmp_path, prompt):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": prompt}))
    assert load(tmp_path / "rows.jsonl", prompt_key="question")[0].tokens.tolist() == EXPECTED[0][0]


def test_plain_text_becomes_a_users_message_if_asked(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "1+1"}))
    assert load(path, text_as_chat=True)[0].tokens.tolist() == EXPECTED[0][0]
    assert load(path)[0].tokens.tolist() == EXPECTED[0][0][:-1]


def test_length_is_measured_after_templating(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "x" * (tokens - 2)}]} for tokens in (15, 16, 17)]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    kept = load(path, max_prompt_length=16, filter_overlong_prompts=True)
    assert ([len(row.tokens) for row in kept], kept.dropped) == ([15, 16], 1)
    with pytest.raises(UserError, match=r"row 3: the prompt has 17 tokens.*filter_overlong_prompts"):
        load(path, max_prompt_length=16)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", f"{LINES[0]}\n\n{LINES[1][:-1]}".encode(), r"a.jsonl, line 3, column \d+: not valid JSON"),
        ("a.jsonl", b'{"question": "x"}', "no column 'prompt', only 'question'.*data.prompt_key"),
        ("a.jsonl", b'{"prompt": [{"role": "user"}]}', "line 1: column 'prompt' should be"),
        ("a.jsonl", b'{"prompt": null}', "line 1: column 'prompt' should be"),
        ("a.jsonl", b'{"prompt": "x", "reward_model": "2"}', "ground_truth"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "line 1: the text has half of a Unicode character"),
        ("a.jsonl", b"[1]", "JSON object"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.parquet", b"PAR1 cut off", "cannot read .*a.parquet"),
        ("a.xlsx", b"PK", "a.xlsx"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"data\.train_files: no file matches .*absent"):
        load(tmp_path / "absent.parquet")


@pytest.mark.parametrize(("side", "kept"), [("left", "56789:"), ("right", "<s>01234"), ("middle", "<s>0189:")])
def test_truncation(tmp_path, side, kept):
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in ("0123456789", "1")]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    prompts = load(path, max_prompt_length=6, truncation=side)
    assert [TOKENIZER.decode(prompt.tokens) for prompt in prompts] == [kept, "<s>1:"]
    assert list(prompts.notices("key")) == ["key: truncated 1 prompt(s) over data.max_prompt_length=6"]
    assert len(load(path, max_prompt_length=6, truncation=side, filter_overlong_prompts=True)) == 1


def test_files_whose_columns_and_types_differ(tmp_path):
    chat = [{"role": "user", "content": "1"}, {"role": "tool", "content": "2", "name": "f"}]
    first = {"prompt": chat, "reward_model": {"ground_truth": 42}, "extra_info": {"level": 1}, "data_source": 7}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([first]), tmp_path / "a.parquet")
    parts = [{"role": "user", "content": [{"type": "text", "text": "3"}, {"type": "text", "text": "4"}]}]
    others = [{"prompt": "x", "reward_model": {"ground_truth": "y"}, "extra_info": None}, {"prompt": parts}]
    (tmp_path / "b.json").write_text(json.dumps(others))
    batch = load([tmp_path / "a.parquet", tmp_path / "b.json"]).batch(range(3))
    assert TOKENIZER.batch_decode(batch["prompts"].tolist()) == ["<s>12:", "<s>x", "<s>34:"]
    assert batch["raw_prompt"][0] == chat, "Parquet's null for the first message's name should be gone"
    assert batch["data_source"] == ["7", "unknown", "unknown"]
    assert (batch["ground_truth"], batch["extra_info"]) == ([42, "y", None], [{"level": 1}, {}, {}])


@pytest.mark.parametrize(
    ("name", "text", "truths"),
    [
        ("a.jsonl", '{"prompt": "1", "ground_truth": "7"}', ["7"]),
        ("a.jsonl", '{"prompt": "1", "ground_truth": "7", "reward_model": {"ground_truth": "8"}}', ["8"]),
        ("a.csv", "Prompt,Ground Truth\n1,7\n2,\"['a', 'b']\"", ["7", ["a", "b"]]),
        ("a.csv", "prompt,ground_truth,label\n1,7,8\n2,7,", ["8", "7"]),
    ],
)
def test_a_plain_column_may_hold_the_ground_truth(tmp_path, name, text, truths):
    (tmp_path / name).write_text(text)
    assert [prompt.ground_truth for prompt in load(tmp_path / name)] == truths


def test_renamed_columns(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"a": {"q": "1", "ground_truth": 2}, "set": "s", "gt": 3}))
    prompt = load(path, prompt_key="a.q", reward_fn_key="set", reward_model_key="a")[0]
    assert (prompt.question, prompt.data_source, prompt.ground_truth) == ("1", "s", 2)
    assert load(path, prompt_key="a.q", ground_truth_key="gt")[0].ground_truth == 3
    for key in "reward_fn_key", "reward_model_key", "ground_truth_key":
        with pytest.raises(UserError, match=f"line 1: there is no column 'typo', only 'a', 'set', 'gt'.*data.{key}"):
            load(path, prompt_key="a.q", **{key: "typo"})


def test_chat_template_arguments_count_towards_the_length(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(LINES[0])
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if enable_thinking %}think{% endif %}"

    def text(limit=512, **arguments):
        config = DataConfig(apply_chat_template_kwargs=arguments, max_prompt_length=limit)
        return tokenizer.decode(
            load_prompts("data.train_files", path, Renderer(tokenizer, arguments), config)[0].tokens
        )

    assert (text(5, enable_thinking=False), text(enable_thinking=True)) == ("<s>1+1:", "<s>1+1:think")
    with pytest.raises(UserError, match="has 10 tokens"):
        text(5, enable_thinking=True)
    with pytest.raises(UserError, match="enable_thinkng is not read by"):
        text(enable_thinkng=True)


def test_a_file_large_enough_for_several_processes_keeps_its_order_and_its_errors(tmp_path):
    lines = [json.dumps({"prompt": [{"role": "user", "content": str(number)}]}) for number in range(14000)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    prompts = load(path)
    assert TOKENIZER.batch_decode([p.tokens.tolist() for p in prompts]) == [f"<s>{n}:" for n in range(14000)]
    with pytest.raises(UserError, match=r"line 10001: the prompt has 7 tokens"):
        load(path, max_prompt_length=6)


def test_a_token_that_the_model_lacks_names_its_row(tmp_path):
    (path := tmp_path / "rows.json").write_text(json.dumps([{"prompt": text} for text in ("1", "1z", "2")]))
    with pytest.raises(UserError, match="row 2: the prompt has a token"):
        load(path).check_tokens(20)

import json

import pyarrow
import pyarrow.parquet
import pytest

from megaflow.config.schema.data import DataConfig
from megaflow.data.prompts import load_prompts
from megaflow.errors import UserError
from tests.support.models import BOS, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [
    {"prompt": [{"role": "user", "content": text}], "data_source": "sümme", "reward_model": {"ground_truth": "2"}}
    for text in ("1+1", "0+2=")
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def load(path, **config):
    return load_prompts("data.train_files", path, TOKENIZER, DataConfig(**config))


def contents(prompts):
    return [(row.tokens.tolist(), row.data_source, row.ground_truth) for row in prompts.rows]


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
    assert load(tmp_path / "rows.jsonl", prompt_key="question").rows[0].tokens.tolist() == EXPECTED[0][0]


def test_length_is_measured_after_templating(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "x" * (tokens - 2)}]} for tokens in (15, 16, 17)]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    kept = load(path, max_prompt_length=16, filter_overlong_prompts=True)
    assert ([len(row.tokens) for row in kept.rows], kept.dropped) == ([15, 16], 1)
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
        ("a.jsonl", b"[1]", "JSON object"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", LINES[0].encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"PAR1 cut off", "cannot read .*a.parquet"),
        ("a.csv", b"prompt\nx", "should end in one of .parquet"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"data\.train_files: no file matches .*absent"):
        load(tmp_path / "absent.parquet")

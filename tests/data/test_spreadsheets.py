"""Files as people, spreadsheets and pandas save them give the clean file's result, or a message with the cause."""

import gzip
import json

import pandas
import pytest

from megaflow.cli import main
from megaflow.config.load import load_config
from megaflow.data.prompts import load_prompts
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from tests.agents.support import HERMES
from tests.support.chat import byte_tokenizer

CLEAN = 'prompt,label,data_source\n"3 + 4, in digits?",7,sums\ncafé; 1+1?,2,sums\n'
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's {1} [2] 'a' \"b\"?"}]


@pytest.fixture
def seen(tmp_path):
    """What a reward gets of each row, or the refusal."""

    def read(name, content, *keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            rows = load_prompts(
                "key", tmp_path / name, Renderer(byte_tokenizer(HERMES), {}), load_config(None, keys).data
            )
        except UserError as error:
            return str(error)
        return [(row.raw_prompt, row.ground_truth, row.data_source, row.extra_info) for row in rows]

    return read


@pytest.mark.quick
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        'prompt;label;data_source;note, if any\r\n3 + 4, in digits?;7;sums;a, b\r\n"café; 1+1?";2;sums;\r\n',
        '"prompt";"label";"data_source"\n"3 + 4, in digits?";"7";"sums"\n"café; 1+1?";"2";"sums"',
        "prompt\tlabel\tdata_source\n3 + 4, in digits?\t7\tsums\ncafé; 1+1?\t2\tsums\n".encode("utf-16"),
        'prompt, label, data_source\n"3 + 4, in digits?", 7, sums\ncafé; 1+1?, 2, sums\n',
        f"\ufeffsep=,\r\n{CLEAN}",
        f"Sums, week 3,,\n,,\n{CLEAN}".replace("Sums, week 3", '"Sums; week 3"'),
        f"Questions\nExported,2024-01-02\n\n{CLEAN}",
        f"Question,Answer,\n{CLEAN}",
        f"{CLEAN}Total,9,\n",
        f"{CLEAN}Total,9,\nAverage,4.5,\n",
        f"Data source,export 2024\nBy,Ann\n{CLEAN}",
        CLEAN.replace("prompt,label,data_source", "Prompt ,LABEL,Data Source"),
        CLEAN.replace("label", "reward_model.ground_truth"),
        CLEAN.replace("label", "Reward Model.Ground Truth"),
    ],
)
def test_a_variant_gives_the_clean_files_rows(seen, content):
    assert seen("a.csv", content) == [("3 + 4, in digits?", "7", "sums", {}), ("café; 1+1?", "2", "sums", {})]


@pytest.mark.quick
def test_columns_that_the_config_names_are_found_under_a_title_and_in_any_case(seen):
    keys = "data.prompt_key=task", "data.ground_truth_key=gold"
    rows = seen("a.csv", "Week 3\nTask;Gold;extra_info.Level\na;\"['b', 'c']\";007\nd;text;\n", *keys)
    assert rows == [("a", ["b", "c"], "unknown", {"Level": "007"}), ("d", "text", "unknown", {})]
    assert [row[:2] for row in seen("a.csv", "task,gold\na,b\nc,question\n", *keys)] == [("a", "b"), ("c", "question")]


@pytest.mark.quick
@pytest.mark.parametrize("through_parquet", [False, True])
@pytest.mark.parametrize("separator", ",;\t")
def test_what_pandas_writes(seen, tmp_path, separator, through_parquet):
    info = {"tags": ["a", "b"], "sizes": [1, -2], "grid": [[1.5], [2.0]]}
    frame = pandas.DataFrame([{"prompt": MESSAGES, "label": ["Amsterdam", "it's"], "extra_info": info}])
    if through_parquet:
        frame.to_parquet(tmp_path / "a.parquet")
        frame = pandas.read_parquet(tmp_path / "a.parquet")
    assert seen("a.csv", frame.to_csv(sep=separator)) == [(MESSAGES, ["Amsterdam", "it's"], "unknown", info)]


@pytest.mark.quick
def test_messages_may_begin_with_any_field(seen):
    messages = [{"name": "bob", "role": "user", "content": "hi"}]
    people = json.dumps([{"name": "bob", "role": "user"}])
    frame = pandas.DataFrame({"prompt": [json.dumps(messages), people]})
    assert [row[0] for row in seen("a.csv", frame.to_csv(index=False))] == [messages, people]


@pytest.mark.quick
def test_nan_is_a_missing_value_and_names_are_found_in_jsonl_too(seen):
    rows = [
        '{"prompt": "a", "label": NaN, "data_source": NaN, "extra_info": NaN}',
        '{"prompt": "b", "reward_model": NaN, "label": "1"}',
        '{"prompt": "c", "reward_model": {"ground_truth": NaN}}',
        '{"Prompt": "d", "reward_model.ground_truth": "[\'2\']"}',
    ]
    truths = zip("abcd", [None, "1", None, "['2']"], strict=True)
    expected = [(prompt, truth, "unknown", {}) for prompt, truth in truths]
    assert seen("a.jsonl", "\n".join(rows)) == seen("a.jsonl", "\r\n".join(rows).encode("utf-16")) == expected


@pytest.mark.quick
def test_a_total_in_thousands_is_left_out_and_a_column_of_ones_own_stays_so(seen):
    assert [row[0] for row in seen("a.csv", 'prompt,label\na,1000\nb,234\nTotal,"1,234"\n')] == ["a", "b"]
    assert [row[:2] for row in seen("a.csv", "prompt,label\na,b\n5,sum\n")] == [("a", "b"), ("5", "sum")]
    assert seen("a.csv", "prompt,label,System,Tools\na,1,GPT-4,none\n")[0][0] == "a"


@pytest.mark.quick
def test_text_that_is_no_list_or_total_stays(seen):
    content = 'prompt,label\nsum,"[0, 1)"\nTotal,3\n"a, b\nc","{1, 2}"\nd,"[\'[1, 2]\']"\n'
    assert [row[:2] for row in seen("a.csv", content)] == [
        ("sum", "[0, 1)"),
        ("Total", "3"),
        ("a, b\nc", "{1, 2}"),
        ("d", ["[1, 2]"]),
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tsv", 'prompt\tlabel\n"To be\t1\nSecond\t2\nA board is 12"\t3\nLast\t4\n', "line 2: a double quote"),
        ("a.csv", 'prompt,label\n"To be,1\nSecond,2\nA board is 12",3\n', "line 2: a double quote"),
        ("a.csv", 'prompt,label\n"5 inch nail,1\nthe 7",2\n', "line 2: a double quote"),
        ("a.csv", 'prompt,label\na,"[7, 8]"\n', "line 2: column 'label' holds [7, 8], which could be one text"),
        ("a.csv", "prompt,label\na,[7 8]\n", "could be one text or a list"),
        ("a.csv", "prompt;label\na;1,5\n", "line 2: column 'label' holds 1,5, whose comma"),
        ("a.csv", 'prompt,label\na,"(1,2)"\nb,"($1,234.50)"\n', "line 3: column 'label' holds ($1,234.50), which may"),
        ("a.csv", "prompt,label\na,3-\n", "may be an accountant's negative number"),
        ("a.csv", "prompt,label\na,#DIV/0!\n", "error of a spreadsheet's formula"),
        ("a.csv", f"{CLEAN}Total,10,\n", "line 4: this looks like a row of totals"),
    ],
)
def test_what_is_ambiguous_is_named(seen, name, content, cause):
    assert cause in seen(name, content)


def test_a_list_of_truths_pays_a_right_answer(tmp_path, capsys, ray_cluster):
    (tmp_path / "a.csv").write_text("Responses,Label,Data source\nHolland,\"['Netherlands', 'Holland']\",exact_match\n")
    assert main(["eval", f"data.path={tmp_path}/a.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test_score/exact_match"] == 1


@pytest.mark.quick
def test_a_long_flat_list_names_its_own_limit(seen):
    cell = str({"numbers": [1] * 3_000_000})
    assert "limit of 200,000 items" in seen("a.csv", f'prompt,extra_info\na,"{cell}"\n')
    assert "nested" not in seen("a.csv", f"prompt,extra_info\na,{{'n': {'1+' * 50_000}1}}\n")


@pytest.mark.quick
def test_a_huge_array_names_its_own_limit(seen):
    rows = gzip.compress(b'{"prompt": "a"},' * 2**20)
    assert "limit of 1 GiB; save it as JSONL" in seen("a.json.gz", gzip.compress(b"[") + rows * 65)

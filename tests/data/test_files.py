"""Every format and place gives the rows that were put there, as their own libraries wrote them."""

import bz2
import copy
import gzip
import hashlib
import json
import lzma
import os
import pickle
import random
import subprocess
import sys

import datasets
import huggingface_hub
import numpy
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from megaflow.config.schema.data import DataConfig
from megaflow.data.files import files_checksum, read_rows
from megaflow.data.output import Output
from megaflow.data.read.formats import MOST_NESTING, MOST_ROW_BYTES
from megaflow.errors import UserError

TEXTS = ["007", "NA", "1e5", "null", ' a, "b"\r\nc\td ', "é你😀", "x" * 200_000, "[1, 2]"]
ROWS = [{"prompt": text, "label": str(index)} for index, text in enumerate(TEXTS)]
PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    properties = {key: {"type": "string"} for key in arguments}
    return {
        "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [{"function": function}]}],
        "tools": [{"function": {"name": name, "parameters": {"properties": properties}}}],
        "extra_info": {name: {"bonus": 1}},
    }


CALLS = [call("tide", port="Hull"), call("bus", stop="Elm")]


def read(source):
    return [row.columns for row in read_rows("key", source)]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else as_lines(rows))
    return path


def with_json_features(rows):
    features = {name: datasets.List(datasets.Json()) for name in ("messages", "tools")}
    features["extra_info"] = datasets.Json()
    return datasets.Dataset.from_list(rows, datasets.Features(features))


@pytest.mark.quick
@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json"])
def test_text_formats_plain_and_compressed(tmp_path, suffix, packing):
    frame = pandas.DataFrame(ROWS)
    texts = {
        ".csv": frame.to_csv(index=False),
        ".tsv": frame.to_csv(index=False, sep="\t"),
        ".jsonl": as_lines(ROWS),
        ".json": json.dumps(ROWS, indent=2),
    }
    content = texts[suffix].encode("utf-8-sig")
    pack = PACKERS[packing]
    path = tmp_path / f"rows{suffix}{packing}"
    path.write_bytes(pack(content[:50]) + pack(content[50:]))  # as `cat` and parallel compressors leave it
    assert read(path) == ROWS
    if packing:
        path.write_bytes(pack(content)[:-12])
        with pytest.raises(UserError, match=r"cannot read .*rows"):
            read(path)


@pytest.mark.quick
def test_a_csv_rows_origin_and_its_empty_cells(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('\n,a, b ,\n0,"x\ny",,\n\n,,,\n1,z,w,\n')
    assert list(read_rows("key", path)) == [
        (f"{path}, line 3", {"a": "x\ny", "b": None}),
        (f"{path}, line 7", {"a": "z", "b": "w"}),
    ]


@pytest.mark.quick
@pytest.mark.parametrize("spelling", ["json", "python", "numpy"])
def test_lists_and_dicts_in_csv_cells(tmp_path, spelling):
    row = {
        "extra_info": {"n": -1, "ok": True, "none": None, "tags": ["a", "b"]},
        "reward_model": {"ground_truth": "007"},
        "metadata": [{"a": "it's"}],
        "responses": ["it's", "a \"b\" 'c'\n", "x" * 90, "z"],
    }
    frame = pandas.DataFrame([row])
    if spelling == "json":
        frame = frame.map(json.dumps)
    elif spelling == "numpy":
        frame = pandas.read_parquet(write(tmp_path / "a.parquet", [row]))
        frame.extra_info[0]["n"] = numpy.int64(-1)
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv") == [row]


@pytest.mark.quick
def test_text_that_only_looks_like_json_stays_text(tmp_path):
    rows = [{"responses": text, "metadata": "[draft] x", "label": "[1]"} for text in ("[1, 2]", '{"a": 1}', "4")]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv") == rows


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "a,b\né,2".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"a,b,\n1,2,3", "line 2: cell 3 has a value"),
        ("a.csv", b"a,b,a\n1,2,3", "2 columns named 'a'"),
        ("a.csv", b"a,b\n1,2\n3", "line 3: the row has 1 cell.*header has 2"),
        ("a.csv", b"a,b\n1,2,3", "line 2: the row has 3 cell"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "line 2: a quoted cell does not end"),
        ("a.csv", b"a,b\n1,2\na,b\n3,4", "line 3: the header is repeated"),
        ("a.csv", b"extra_info\n{'a': print(1)}", "line 2: column 'extra_info' is not valid JSON"),
        ("a.csv", b"responses\n['a' ... 'b']", "line 2: column 'responses' is not valid JSON"),
        ("a.json", b'{\n "data": []\n}', "one object a line, or one array"),
        ("a.jsonl.gz", b"{}", "cannot read"),
        ("a.arrow", b"ARROW1 cut off", "cannot read"),
        ("a.xlsx", b"", r"should end in one of .*\.csv"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_explained(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


@pytest.mark.quick
@pytest.mark.parametrize(
    "text", ["[{} {}]", "[{},]", "[,{}]", "[{}", "[{}] x", "[", "{} {}", '  {"a": }', "\n[\n{},\n}]"]
)
def test_json_faults_are_placed_as_the_standard_library_places_them(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text)
    column = r"\d+" if text == "{} {}" else expected.value.colno
    with pytest.raises(UserError, match=f"line {expected.value.lineno}, column {column}: not valid JSON"):
        read(tmp_path / "a.json")


@pytest.mark.quick
def test_rows_are_read_only_when_asked_for(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\nragged"))
    assert next(read_rows("key", [tmp_path / "a.csv.gz", "absent"])).columns == {"a": "1", "b": "2"}


@pytest.mark.quick
def test_a_folder_of_shards(tmp_path):
    write(tmp_path / "data/part-1.jsonl", ROWS[2:])
    write(tmp_path / "data/part-0.parquet", ROWS[:2])
    for name in "README.md .a.jsonl .cache/a.jsonl _SUCCESS dataset_infos.json metadata.json data/stats.json".split():
        write(tmp_path / name, [{"not": "data"}])
    assert read(tmp_path) == ROWS
    assert files_checksum("key", tmp_path) == files_checksum("key", tmp_path / "data/part-*")
    assert next(read_rows("key", tmp_path)).origin == f"{tmp_path}/data/part-0.parquet, row 1"


@pytest.mark.quick
def test_a_glob_that_matches_folders_reads_each_file_once(tmp_path):
    write(tmp_path / "a/0.jsonl", ROWS[:2])
    write(tmp_path / "b/c/0.jsonl", ROWS[2:])
    assert read(tmp_path / "**") == read(tmp_path / "*") == ROWS


@pytest.mark.quick
@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train.jsonl", "test.jsonl", "train"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", "train"),
        ("train/0.jsonl", "dev/0.jsonl", "train"),
        ("gsm8k_train1.jsonl", "gsm8kTest.jsonl", "train"),
        ("train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet", "train_sft"),
        ("train.jsonl", "latest.jsonl", "train"),
    ],
)
def test_a_folders_splits_are_never_mixed(tmp_path, train, other, split):
    write(tmp_path / train, ROWS[:2])
    write(tmp_path / other, ROWS[2:])
    with pytest.raises(UserError, match=f"as in {tmp_path}:train"):
        read(tmp_path)
    with pytest.raises(UserError, match=f"no split 'tarin', only .*{split}"):
        read(f"{tmp_path}:tarin")
    assert read(f"{tmp_path}:{split}") == ROWS[:2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("README.md", "has no data files"),
        ("a.jsonl a.parquet", "may hold the same rows"),
        ("main/train.jsonl socratic/train.jsonl", "both hold this split"),
        ("a.jsonl b.jsonl.zip", "unpack it"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, names, cause):
    for name in names.split():
        write(tmp_path / name, ROWS)
    with pytest.raises(UserError, match=cause):
        read(tmp_path)


@pytest.mark.quick
def test_a_saved_dataset_without_what_filter_cached_beside_it(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).filter(lambda row: row["label"] == "1")
    assert any(tmp_path.glob("cache-*.arrow"))
    assert list(read_rows("key", tmp_path)) == [(f"{tmp_path}, row {n}", row) for n, row in enumerate(ROWS, 1)]


@pytest.mark.quick
def test_a_saved_dataset_dict(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "other": with_json_features(CALLS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(f"{tmp_path}:train") == read(tmp_path / "train") == ROWS
    assert read(f"{tmp_path}:other") == CALLS
    assert files_checksum("key", f"{tmp_path}:train") != files_checksum("key", f"{tmp_path}:other")
    with pytest.raises(UserError, match="holds the splits train, other; name one"):
        read(tmp_path)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """The cache as `datasets` leaves it after loading acme/sums, with the Hub out of reach."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write(tmp_path / "sums/train.parquet", ROWS[:3])
    write(tmp_path / "sums/test.parquet", ROWS[3:])
    datasets.load_dataset(str(tmp_path / "sums"))
    (tmp_path / "cache/sums").rename(tmp_path / "cache/acme___sums")
    monkeypatch.chdir(tmp_path)


@pytest.mark.quick
def test_a_data_set_on_the_hub(hub_cache):
    assert read("acme/sums:train") == read("hf://datasets/acme/sums:train") == ROWS[:3]
    assert next(read_rows("key", "acme/sums:default:test")) == ("acme/sums:default:test, row 1", ROWS[3])
    assert files_checksum("key", "acme/sums:train") != files_checksum("key", "acme/sums:test")
    for name, cause in {
        "acme/sums": "named with its split",
        "acme/sums:tarin": "tarin.*train",
        "acme/sums:train[:2]": "one whole split",
        "acme/absent:train": "no file matches acme/absent:train, and the Hugging Face Hub did not supply it",
    }.items():
        with pytest.raises(UserError, match=cause):
            read(name)


@pytest.mark.quick
def test_a_mistyped_path_does_not_reach_for_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    write(tmp_path / "data/a.jsonl", ROWS)
    for name in "dta/a.jsonl", "dta/shards", "data/svaed:train", "./dta/saved:train", "saved:train", "dta/*", "":
        with pytest.raises(UserError, match="key: no file matches"):
            read(name)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["structs", "json", "feather", "stream"])
def test_tables_give_what_jsonl_gives(tmp_path, kind):
    path = tmp_path / ("a.parquet" if kind in ("structs", "json") else "a.arrow")
    table = pyarrow.Table.from_pylist(CALLS)
    if kind == "structs":
        write(path, table)
    elif kind == "json":
        with_json_features(CALLS).to_parquet(path)
    elif kind == "feather":
        pyarrow.feather.write_feather(table, path)
    else:
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    assert json.dumps(read(path)) == json.dumps(CALLS)


@pytest.mark.quick
def test_random_structs_survive_parquet_and_arrow(tmp_path):
    chance = random.Random(0)

    def struct(depth):
        makers = {"n": lambda: chance.randrange(9), "t": lambda: chance.choice(["", "x", "{}"])}
        if depth:
            makers["s"] = lambda: struct(depth - 1)
            makers["l"] = lambda: [chance.choice([None, struct(depth - 1)]) for _ in range(chance.randrange(3))]
        return {name: make() for name, make in makers.items() if chance.random() < 0.6}

    rows = [{"value": chance.choice([None, struct(3)])} for _ in range(5000)]
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), tmp_path / "a.arrow")
    assert read(write(tmp_path / "a.parquet", rows)) == rows
    assert read(tmp_path / "a.arrow") == rows


@pytest.mark.quick
def test_maps_become_dicts(tmp_path):
    rows = [{"m": [{"a": {"x": n}, "b": None}, {}, None]} for n in range(5000)]
    kind = pyarrow.map_(pyarrow.string(), pyarrow.struct({"x": pyarrow.int64(), "y": pyarrow.int64()}))
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema({"m": pyarrow.large_list(kind)}))
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    assert read(write(tmp_path / "a.parquet", table)) == rows
    assert read(tmp_path / "a.arrow") == rows


@pytest.mark.quick
def test_a_json_column_keeps_its_nulls_and_names_a_bad_row(tmp_path):
    def table(*texts):
        return pyarrow.table({"j": pyarrow.array(texts, pyarrow.json_())})

    assert read(write(tmp_path / "a.parquet", table('{"a": null}', None))) == [{"j": {"a": None}}, {"j": None}]
    with pytest.raises(UserError, match="row 3: column 'j' has the type JSON"):
        read(write(tmp_path / "a.parquet", table("1", "2", "{", "4")))


@pytest.mark.quick
def test_a_reward_gets_none_for_a_null_and_a_template_gets_nothing(tmp_path):
    row = read(write(tmp_path / "a.parquet", CALLS))[0]
    info = row["extra_info"]
    for same in info, info.copy(), copy.deepcopy(info):
        assert same == {"tide": {"bonus": 1}}
        assert same["bus"] is None
    for holder, name in (info, "tram"), (row["messages"][0], "tool_calls"):
        with pytest.raises(KeyError):
            holder[name]
    assert type(info["tide"]) is dict
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['bus'], {'torch', 'pyarrow'} & set(sys.modules))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(info), env=environment)
    assert printed == b"None set()\n"


@pytest.mark.quick
@pytest.mark.parametrize("levels", [MOST_NESTING, MOST_NESTING + 1, 100_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_the_limit_on_nesting(tmp_path, name, levels):
    deep = "[" * (levels - 1) + "]" * (levels - 1)
    path = tmp_path / name
    if name == "a.parquet":
        write(path, pyarrow.table({"metadata": pyarrow.array(["[]", deep], pyarrow.json_())}))
    else:
        rows = "{}", f'{{"metadata": {deep}}}'
        path.write_text(
            {"a.jsonl": "\n".join(rows), "a.json": f"[{','.join(rows)}]", "a.csv": f"metadata\n{deep}"}[name]
        )
    if levels == MOST_NESTING:
        assert read(path)[-1] == {"metadata": json.loads(deep)}
    else:
        with pytest.raises(UserError, match=f"(line|row) 2: .*limit of {MOST_NESTING} levels"):
            read(path)


@pytest.mark.quick
def test_the_limit_on_nesting_in_structs(tmp_path):
    deep = 1
    for _ in range(MOST_NESTING):
        deep = {"a": deep}
    with pytest.raises(UserError, match=f"row 2: .*limit of {MOST_NESTING} levels"):
        read(write(tmp_path / "a.parquet", [{"a": None}, {"a": deep}]))


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst", "a.parquet"])
def test_the_limit_on_size(tmp_path, name):
    huge = "é" * (MOST_ROW_BYTES // 2 + 1)  # in characters, it would be within the limit
    path = tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"a": ["", huge, ""]}), path, compression="zstd")
    else:
        start, end = {"a.jsonl": ('{}\n{"a": "', '"}'), "a.json": ('[{}, {"a": "', '"}]'), "a.csv": ("a\n", "")}[
            path.stem
        ]
        path.write_bytes(zstandard.compress((start + huge + end).encode()))
    with pytest.raises(UserError, match=r"(line|row) 2: the row is larger than the limit of 256 MiB"):
        read(path)


@pytest.mark.quick
def test_the_checksum_is_that_of_stored_runs(tmp_path):
    paths = [write(tmp_path / "a.jsonl", ROWS), write(tmp_path / "b.parquet", ROWS)]
    digests = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    assert files_checksum("key", paths) == files_checksum("key", tmp_path) == hashlib.sha256(digests).hexdigest()


@pytest.mark.quick
@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".json"])
@pytest.mark.parametrize("kind", ["structs", "json", "saved", "csv", "maps"])
def test_every_input_can_be_written_again(tmp_path, kind, suffix):
    source = tmp_path / "in"
    rows = ROWS if kind == "csv" else CALLS
    source.mkdir()
    if kind == "structs":
        write(source / "a.parquet", rows)
    elif kind == "json":
        with_json_features(rows).to_parquet(source / "a.parquet")
    elif kind == "saved":
        with_json_features(rows).save_to_disk(source, num_shards=2)
    elif kind == "csv":
        pandas.DataFrame(rows).to_csv(source / "a.csv.gz", index=False)
    else:
        texts = pyarrow.array([[("a", "[1]")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
        decoded = texts.cast(pyarrow.map_(pyarrow.string(), pyarrow.json_()))
        write(source / "a.parquet", pyarrow.table({"texts": texts, "decoded": decoded}))
        rows = [{"texts": {"a": "[1]"}, "decoded": {"a": [1]}}]
    target = tmp_path / f"out{suffix}"
    output = Output(DataConfig(path=str(source), output_path=str(target)), {"n": pyarrow.int64()}, overwrite=False)
    output.write(row | {"n": 1} for row in read(source))
    assert read(target) == [row | {"n": 1} for row in rows]


@pytest.mark.quick
def test_the_output_may_not_become_a_shard_of_the_input(tmp_path):
    write(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(UserError, match="would become a shard"):
        Output(DataConfig(path=str(tmp_path), output_path=str(tmp_path / "out.jsonl")), {}, overwrite=False)

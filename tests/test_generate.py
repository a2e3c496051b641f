"""`megaflow generate`."""

import json
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from megaflow.cli import main
from megaflow.cluster.pools import Pools
from megaflow.data.output import Journal
from megaflow.errors import UserError
from tests.support import oracle
from tests.support.chat import TEMPLATES, said, save_chat_model
from tests.support.models import tiny_tokenizer
from tests.support.runs import train, train_recipe, write_rows

PROMPTS = [f"{n}+{n**n}=" for n in range(1, 8)]


def greedy_responses(folder):
    model, tokenizer = oracle.load(folder), tiny_tokenizer()
    prompts = [torch.tensor([tokenizer.encode(f"{prompt}:")]) for prompt in PROMPTS]
    responses = [model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :] for ids in prompts]
    return tokenizer.batch_decode(responses, skip_special_tokens=True)


@pytest.fixture
def generate(shells, tiny):
    close = Pools.close

    def stop_workers_first(pools):
        pools["all"].queue.submit(int).result()  # an engine is reused only once its requests are done
        shells.take_back()
        close(pools)

    with patch.object(Pools, "close", stop_workers_first):
        yield lambda *keys: main(["generate", f"model.path={tiny()}", "data.max_response_length=12", *keys])


@pytest.mark.parametrize(
    "two", ["trainer.n_gpus_per_node=2", pytest.param("rollout.replicas_per_gpu=2", marks=pytest.mark.slow)]
)
def test_greedy_responses_from_two_replicas_equal_transformers_with_order_and_columns_kept(
    generate, tiny, tmp_path, two
):
    table = pyarrow.table(
        {
            "id": pyarrow.array(range(7), pyarrow.int8()),
            "prompt": [[{"role": "user", "content": text}] for text in PROMPTS],
            "note": [None] * 6 + [b"\xff"],
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    files = [f"data.path={tmp_path / 'in.parquet'}", f"data.output_path={tmp_path / 'new/out.parquet'}"]
    assert generate(*files, "rollout.temperature=0", two) == 0
    written = pyarrow.parquet.read_table(tmp_path / "new/out.parquet")
    assert written.drop_columns("responses").equals(table)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out.parquet"]
    assert written["responses"].to_pylist() == [[response] for response in greedy_responses(tiny())]


def test_after_sft_on_chats_a_base_model_stops_at_the_end_of_its_turn(generate, shells, tmp_path):
    base = save_chat_model(tmp_path / "base", TEMPLATES["no_tokens"] + "{# <|go|> <|stop|> #}", "<|end|>", True)
    questions = [said("user", f"Say {number}") for number in range(8)]
    chats = [{"messages": [question, said("assistant", "ok")]} for question in questions]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    keys = [f"data.train_files={tmp_path / 'chats.jsonl'}", "data.val_files=null", "data.train_batch_size=8"]
    keys += [f"model.custom_chat_template={TEMPLATES['text_only']}", "actor.optim.lr=1e-2", "trainer.total_epochs=30"]
    train_recipe(shells, "sft", base, tmp_path, *keys)

    final = tmp_path / "run/final"
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"prompt": [question]}) for question in questions))
    files = [f"data.path={tmp_path / 'in.jsonl'}", f"data.output_path={tmp_path / 'out.jsonl'}"]
    assert generate(f"model.path={final}", *files, "rollout.temperature=0") == 0
    written = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["responses"] for row in written] == [["ok"]] * 8

    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    inputs = tokenizer.apply_chat_template(questions[:1], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(final).generate(**inputs, max_new_tokens=12)
    assert tokenizer.decode(ids[0]) == "<|go|>user\nSay 0<|stop|>\n<|go|>assistant\nok<|stop|>"


def test_a_lora_runs_checkpoint_generates_as_its_merged_model(generate, shells, tiny, tmp_path):
    keys = ["model.lora.rank=4", "actor.optim.lr=0.1", "trainer={total_training_steps:1,save_freq:1}"]
    train(shells, tiny(), tmp_path, *keys)
    files = [f"data.path={write_rows(tmp_path / 'in.jsonl', PROMPTS)}", f"data.output_path={tmp_path / 'out/a.jsonl'}"]
    assert generate(f"model.path={tmp_path / 'run/global_step_1'}", *files, "rollout.temperature=0") == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.jsonl"]
    written = [json.loads(line)["responses"][0] for line in (tmp_path / "out/a.jsonl").open()]
    assert written == greedy_responses(tmp_path / "run/final") != greedy_responses(tiny())


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_unbroken_runs_file(generate, tmp_path, capsys):
    keys = [
        f"data.path={write_rows(tmp_path / 'in.jsonl', PROMPTS)}",
        "rollout={n:3,deterministic:true,max_num_seqs:1}",
    ]
    assert generate(*keys, f"data.output_path={tmp_path / 'whole.jsonl'}") == 0
    assert "generated 7/7 rows" in capsys.readouterr().err

    keys.append(f"data.output_path={tmp_path / 'out.jsonl'}")
    add = Journal.add

    def add_until_interrupted(journal, rows):
        add(journal, rows)
        if len(journal.missing()) < 6:
            raise KeyboardInterrupt

    with patch.object(Journal, "add", add_until_interrupted):
        assert generate(*keys) == 130
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / "out.jsonl.unfinished/responses.jsonl").open("a") as journal:
        journal.write('[6, ["cut sho')
    assert generate(*keys, "trainer.seed=1") == 2 and "another trainer.seed" in capsys.readouterr().err
    assert generate(*keys) == 0 and "resuming with " in capsys.readouterr().out
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert all(len(set(json.loads(line)["responses"])) == 3 for line in (tmp_path / "out.jsonl").open())


def test_two_runs_cannot_share_a_journal(tmp_path):
    first = Journal(tmp_path / "out.jsonl", 1, {})
    with pytest.raises(UserError, match="another megaflow generate"):
        Journal(tmp_path / "out.jsonl", 1, {})
    first.close()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["data.output_path=null", "model.path=null"], "2 problems"),
        (["rollout={n:2,temperature:0}"], "the same response rollout.n=2 times"),
        (["reward.scorer=gsm8k"], "has no effect on megaflow generate"),
        (["data.max_prompt_length=6"], "line 3: the prompt has 7 tokens"),
        (["data.max_response_length=500"], "over the model's context"),
        (["data.response_key=data_source"], "line 1 already has a column 'data_source'"),
        (["rollout.tensor_model_parallel_size=3"], "does not fit"),
        (["data.output_path=/proc/out.jsonl"], "cannot write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_ray_starts(tiny, tmp_path, capsys, monkeypatch, keys, cause):
    monkeypatch.setattr("megaflow.run.cluster.ray_session", lambda: pytest.fail("Ray was started"))
    files = [f"data.path={write_rows(tmp_path / 'in.jsonl', PROMPTS)}", f"data.output_path={tmp_path / 'out.jsonl'}"]
    assert main(["generate", f"model.path={tiny()}", "data.max_response_length=12", *files, *keys]) == 2
    assert cause in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]

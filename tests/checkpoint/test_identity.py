"""A start in a used folder continues that run and says what has changed, or is refused."""

import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file, save_file

from tests.checkpoint.commands import command, sft_keys, write_examples  # noqa: F401
from tests.support.runs import read_metrics, tiny_overrides, write_rows

# ruff: noqa: F811
FLOW = """
from megaflow.extend import ACTOR, flow
from megaflow.flows.sft import sft

@flow([ACTOR], "conversations")
def mine(run):
    import helper_of_flow
    sft(run)
"""
AGENT = """
async def play(task, model):
    await model.chat(task.messages)
    return {score}
"""
KEY = "sk-planted-0123456789abcdefghij"


def change_one_weight(folder, name="model.safetensors"):
    tensors = load_file(folder / name)
    matrix = next(tensor for _, tensor in sorted(tensors.items()) if tensor.dim() == 2)
    matrix[len(matrix) // 2, 0] += 0.01
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / name)
    return folder


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(command, folder, keys, *phrases):
    """Both commands name the difference and the ways on, and leave the folder as it was."""
    before = files_of(folder / "run")
    for name in "train", "plan":
        status, text = command(name, *keys)
        assert status == 2, text
        for phrase in *phrases, "trainer.default_local_dir", "trainer.resume_mode=disable":
            assert phrase in text
    assert files_of(folder / "run") == before


def test_a_finished_run_is_not_passed_off_as_another(command, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    keys = sft_keys(model, tmp_path)
    assert command("train", *keys).status == 0
    moved = [f"model.path={shutil.copytree(model, tmp_path / 'moved')}", "trainer.logger=[console,file]"]
    moved += ["actor.ppo_max_token_len_per_gpu=512", "actor.megatron={recompute_logits:false,optimizer_offload:true}"]
    for name in "train", "plan":
        status, text = command(name, *keys, *moved)
        assert status == 0 and "this run is finished" in text and "with the same contents" in text

    other = write_examples(tmp_path / "other.jsonl", 9)
    another = [f"model.path={tiny('qwen3')}", f"data.train_files={other}"]
    assert_refused(command, tmp_path, [*keys, *another], "model.path from", "data.train_files from")
    assert_refused(command, tmp_path, [*keys, "actor.optim.lr=1e-4"], "actor.optim.lr from 0.001 to 0.0001")
    assert_refused(command, tmp_path, [*keys, "trainer.total_training_steps=2"], "total_training_steps from 3 to 2")
    assert_refused(command, tmp_path, [*keys, "trainer.total_training_steps=5"], f"model.path={tmp_path}/run/final")
    change_one_weight(model)
    write_examples(tmp_path / "train.jsonl", 10)
    assert_refused(command, tmp_path, keys, "now holds other weights", "the data in data.train_files")


def test_a_checkpoint_of_other_weights_is_refused_and_one_of_the_same_goes_on(command, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    keys = sft_keys(model, tmp_path)
    assert command("train", *keys, "trainer.stop_after_step=1").status == 0
    same = shutil.copytree(model, tmp_path / "same")
    other = change_one_weight(shutil.copytree(model, tmp_path / "other"))
    assert_refused(command, tmp_path, [*keys, f"model.path={other}"], "other weights", f"from {model} to {other}")
    by_path = f"trainer={{resume_mode:resume_path,resume_from_path:{tmp_path}/run/global_step_1}}"
    assert_refused(command, tmp_path, [*keys, f"model.path={other}", by_path], "other weights")
    change_one_weight(model)
    assert_refused(command, tmp_path, keys, f"model.path={model} now holds other weights")

    status, text = command("train", *keys, f"model.path={same}", "trainer.save_freq=3")
    assert status == 0 and "resuming after step 1" in text and f"to {same}, with the same contents" in text
    configs = [(tmp_path / f"run/starts/{n}/config.yaml").read_text() for n in (1, 2)]
    assert f"path: {model}" in configs[0] and f"path: {same}" in configs[1]

    longer = [*keys, f"model.path={same}", "trainer.total_training_steps=4"]
    assert "resuming after step 3" in command("plan", *longer).text
    other_data = f"data.train_files={write_examples(tmp_path / 'more.jsonl', 20)}"
    assert_refused(command, tmp_path, [*longer, other_data], "another task", "trainer.resume_mode=resume_path")


def test_a_checkpoint_of_another_adapter_is_refused(command, tiny, tmp_path):
    keys = sft_keys(tiny(), tmp_path)
    first = ["model.lora.rank=2", "trainer.total_training_steps=1", f"trainer.default_local_dir={tmp_path}/first"]
    assert command("train", *keys, *first).status == 0
    adapter = tmp_path / "first/adapter"
    assert command("train", *keys, f"model.lora.adapter_path={adapter}", "trainer.stop_after_step=1").status == 0
    assert "resuming after step 1" in command("plan", *keys, f"model.lora.adapter_path={adapter}").text
    other = change_one_weight(shutil.copytree(adapter, tmp_path / "other"), "adapter_model.safetensors")
    assert_refused(command, tmp_path, [*keys, f"model.lora.adapter_path={other}"], "model.lora.adapter_path from")
    assert_refused(command, tmp_path, [*keys, "model.lora.rank=2"], "model.lora.adapter_path from")


def test_a_run_with_only_a_config_on_record_is_compared_by_that(command, tiny, tmp_path):
    """So it is with the folders of earlier releases."""
    from tests.checkpoint.support import FORMAT_1
    from tests.checkpoint.write_format_1 import OVERRIDES

    model = FORMAT_1 / "model"
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["path"] = str(model)
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / ".lock").touch()
    keys = [*tiny_overrides(model, tmp_path), *OVERRIDES]
    assert "resuming after step 1" in command("plan", *keys).text
    other = change_one_weight(shutil.copytree(model, tmp_path / "other"))
    assert_refused(command, tmp_path, [*keys, f"model.path={other}"], "other weights")


def test_every_change_is_named_and_users_files_are_kept_without_secrets(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    monkeypatch.setenv("MODE", "strict")
    (tmp_path / "flow.py").write_text(FLOW)
    (tmp_path / "helper_of_flow.py").write_text(f"LEVEL = 1  # {KEY}\n")
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    (tmp_path / "credentials.txt").write_text("hunter2")
    keys = [
        *sft_keys(tiny(), tmp_path),
        f"flow={tmp_path}/flow.py:mine",
        f"model.custom_chat_template={tmp_path}/chat.jinja",
        f"custom.login={tmp_path}/credentials.txt",
        "custom.mode=${oc.env:MODE}",
        "custom.access=${oc.env:SERVICE_API_KEY}",
    ]
    assert command("train", *keys, "custom.old=1", "trainer.stop_after_step=1").status == 0
    assert "since then" not in command("plan", *keys, "custom.old=1").text

    (tmp_path / "helper_of_flow.py").write_text("LEVEL = 2\n")
    (tmp_path / "chat.jinja").write_text("{% for m in messages %} {{ m.content }}{% endfor %}")
    write_examples(tmp_path / "train.jsonl", 9)
    monkeypatch.setenv("MODE", "lenient")
    monkeypatch.setenv("SERVICE_API_KEY", KEY[:-1] + "z")
    for name in "plan", "train":
        status, text = command(name, *keys, "custom.new=2")
        assert status == 0 and "resuming after step 1" in text
        assert "custom.new=2 is added" in text and "custom.old is removed" in text
        assert "helper_of_flow.py has been edited" in text and "chat.jinja has been edited" in text
        assert "the data in data.train_files" in text and "custom.mode=${oc.env:MODE} has another value" in text
        assert "flow.py:mine has been edited" not in text and "custom.access" not in text
    starts = tmp_path / "run/starts"
    assert (starts / "1/files/helper_of_flow.py").read_text() == "LEVEL = 1  # ***\n"
    assert (starts / "2/files/helper_of_flow.py").read_text() == "LEVEL = 2\n"
    assert (starts / "1/files/flow.py").read_text() == FLOW
    everything = b"".join(files_of(tmp_path / "run").values())
    assert KEY[:-1].encode() not in everything and b"hunter2" not in everything


@pytest.mark.slow
@pytest.mark.parametrize("ahead", ["max_staleness=2", "one_step_off_policy=true"], ids=lambda key: key)
def test_episodes_of_an_edited_agent_are_played_again(command, tiny, tmp_path, ahead):
    agent = tmp_path / "agent.py"
    agent.write_text(AGENT.format(score=1.0))
    (tmp_path / "flow.py").write_text(
        "import time\n"
        "from megaflow.extend import sample\n"
        "def waiting(run):\n"
        "    for prompts in run.steps():\n"
        "        batch, scores = sample(run, prompts)\n"
        "        run.log(batch.join(scores), run.rollout.load_weights(run.actor))\n"
        "        time.sleep(2 * (run.step == 1))\n"
    )
    keys = [key for key in tiny_overrides(tiny(), tmp_path) if not key.startswith("reward.")]
    keys += [f"rollout.agent.function={agent}:play", f"algorithm.{ahead}", f"flow={tmp_path}/flow.py:waiting"]
    keys += ["rollout.n=2", "data.train_batch_size=2", "actor.ppo_max_token_len_per_gpu=1024"]
    keys += ["placement.pools={actor:1,rollout:1}"] if "one_step" in ahead else []
    status, text = command("train", *keys, "trainer.stop_after_step=1")
    assert status == 0 and (tmp_path / "run/global_step_1/carried.safetensors").exists(), text
    unchanged = command("plan", *keys, "actor.optim.lr=1e-5").text
    agent.write_text(AGENT.format(score=5.0))
    status, text = command("train", *keys)
    assert [row["critic/score/mean"] for row in read_metrics(tmp_path / "run")] == [1, 5, 5], text
    assert "agent.py:play has been edited" in text and "sampled anew" in text and "sampled anew" not in unchanged


def test_the_files_behind_a_tools_yaml_are_part_of_the_run(tmp_path):
    from megaflow.config.load import load_config
    from megaflow.preflight.identity import named_files

    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/__init__.py").write_text("")
    (tmp_path / "kit/search.py").write_text("from . import index\nimport json")
    (tmp_path / "kit/index.py").write_text("from .search import *")
    (tmp_path / "server.py").write_text("")
    (tmp_path / "unused.py").write_text("")
    tools = {"tools": [{"class_name": "kit.search.Search"}, {"args": ["server.py"]}]}
    (tmp_path / "tools.yaml").write_text(json.dumps(tools))
    files = named_files(load_config(None, [f"rollout.multi_turn.tool_config_path={tmp_path}/tools.yaml"]))
    names = {str(file.path.relative_to(tmp_path)) for file in files}
    assert names == {"tools.yaml", "server.py", "kit/__init__.py", "kit/search.py", "kit/index.py"}


def test_folders_of_rollouts_and_samples_keep_what_others_wrote(command, tiny, tmp_path):
    rollouts = tmp_path / "rollouts"
    samples = tmp_path / "samples"
    keys = [*tiny_overrides(tiny(), tmp_path), f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['ab'])}"]
    keys += [
        f"trainer={{rollout_data_dir:{rollouts},validation_data_dir:{samples},total_training_steps:2,save_freq:1}}"
    ]
    for path in rollouts / "1.jsonl", samples / "0.jsonl":
        path.parent.mkdir()
        path.write_text("mine")
        for name in "plan", "train":
            status, text = command(name, *keys)
            assert status == 2 and f"holds {path.name}, which this run did not write" in text
        assert path.read_text() == "mine"
        path.unlink()
    theirs = [rollouts / "0001.parquet", rollouts / "0002.jsonl", rollouts / "2024.parquet"]
    for path in theirs:
        path.write_text("mine")
    assert command("train", *keys).status == 0
    back = f"trainer={{resume_mode:resume_path,resume_from_path:{tmp_path}/run/global_step_1}}"
    assert command("train", *keys, back).status == 0
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert {path.name for path in (rollouts / "replaced_1").iterdir()} == {"2.jsonl", "2.parquet"}
    assert {path.name for path in (samples / "replaced_1").iterdir()} == {"2.jsonl"}


def test_validation_is_compared_with_step_0_after_a_resume(command, tiny, tmp_path):
    keys = [*sft_keys(tiny(), tmp_path), f"data.val_files={tmp_path}/train.jsonl", "trainer.test_freq=1"]
    assert command("train", *keys, "trainer.stop_after_step=1").status == 0
    text = command("train", *keys).text
    first = read_metrics(tmp_path / "run")[0]["val/loss"]
    assert text.count(f"(from {first:.3f})") == 2


def test_the_wait_for_slow_groups_is_no_phase_beside_gen(tmp_path):
    from megaflow.cli import main

    row = {"step": 1, "timing_s/step": 5.0, "timing_s/gen": 4.0, "timing_s/slow_groups": 3.0}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "gen 4.00 s" in page and "slow_groups 3.00 s" not in page

"""The launchers' decisions, and what a submitted job takes along."""

import subprocess
import sys
from pathlib import Path

import pytest

from megaflow.config.load import load_config
from megaflow.config.saved import saved_values, to_yaml
from megaflow.errors import UserError
from megaflow.jobs import slurm
from megaflow.jobs.submit import RECIPE, write_bundle

REWARD = "reward.custom_reward_function"


@pytest.mark.parametrize(
    ("status", "state", "requeues"),
    [
        (138, "RUNNING Reason=None", True),
        (143, "RUNNING Reason=None", True),
        (-15, "RUNNING Reason=None", True),
        (143, "COMPLETING Reason=TimeLimit", True),
        (-15, "COMPLETING Reason=TimeLimit", False),
        (143, "COMPLETING Reason=None", False),
        (130, "RUNNING Reason=None", False),
        (1, "RUNNING Reason=None", False),
        (-9, "RUNNING Reason=None", False),
    ],
)
def test_a_job_is_requeued_only_if_a_signal_stopped_it_and_nobody_cancelled_it(status, state, requeues):
    description = f"JobId=7 JobName=a JobState=RUNNING\n   Priority=1 Nice=0\n   JobState={state} Dependency=(null)\n"
    assert slurm.should_requeue(status, description) is requeues


def test_the_allocation_sets_the_nodes_unless_the_command_does():
    assert slurm.with_nodes(["train", "distillation.nnodes=1"], 2) == ["train", "distillation.nnodes=1"]
    assert slurm.with_nodes(["train", "my.yaml"], 4) == ["train", "my.yaml", "trainer.nnodes=4"]
    for words in ["train", "trainer.nnodes=2"], ["train", "+trainer={seed:1,nnodes:2}"], ["convert", "a", "b"]:
        assert slurm.with_nodes(words, 4) == words


def test_a_container_goes_between_srun_and_the_task(monkeypatch):
    monkeypatch.setenv("MEGAFLOW_CONTAINER", "--container-image='my image.sqsh' --container-mounts=/data")
    command = slurm.srun_command(["train", "a='b c'"], 2)
    assert command[0] == "srun" and command[-2:] == ["train", "a='b c'"]
    assert command[-8:-5] == ["--container-image=my image.sqsh", "--container-mounts=/data", "python3"]


@pytest.mark.timeout(60)
def test_the_driver_waits_for_a_late_node_and_a_missing_one_is_named():
    def lead(tasks):
        code = "import os, sys; from megaflow.jobs import slurm; slurm._READY_DEADLINE_S = 1.5\n"
        code += "sys.exit(slurm._Crew().run(['sh', '-c', sys.argv[1]], os.environ, ['n1', 'n2']))"
        return subprocess.run(
            [sys.executable, "-c", code, tasks.replace("@", slurm.REPORT)], capture_output=True, text=True
        )

    early = "echo @ready n1; timeout 0.3 cat"
    late = lead(f"{early}; echo @ready n2; head -1; printf 'no newline@exit 7\n'; head -1")
    assert (late.returncode, late.stdout) == (7, "run\nno newlineend\n")
    missing = lead(f"{early}; exec sleep 50")
    assert (missing.returncode, missing.stderr) == (1, "megaflow: n2 did not start in 1.5 s\n")


def test_a_command_that_the_controller_turns_away_is_tried_again_until_a_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm.time, "sleep", lambda seconds: None)
    third_time = ["sh", "-c", 'echo >> "$0"; [ $(wc -l < "$0") = 3 ] && echo done', str(tmp_path / "tries")]
    assert slurm._slurm(*third_time) == "done\n"
    monkeypatch.setattr(slurm, "_SLURM_DEADLINE_S", 0.2)
    with pytest.raises(SystemExit, match=r"megaflow: Command .*false"):
        slurm._slurm("false")


def test_a_bundle_works_with_nothing_else_from_this_machine(tmp_path, monkeypatch):
    files = (
        "code/reward.py code/beside.py code/package/__init__.py code/other.txt a.jsonl d/e/b.jsonl model/config.json"
    )
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (bundle := tmp_path / "bundle").mkdir()
    monkeypatch.chdir(tmp_path)
    words = [f"{REWARD}.path=code/reward.py", f"{REWARD}.reward_kwargs={{judge:'code/beside.py:f',api_key:abc}}"]
    words += ["data.train_files=['**/*.jsonl',/cluster/c.parquet]", "model.path=model", "trainer.default_local_dir=run"]
    words += ["trainer.rollouts_from=saved", "global_profiler.save_path=traces"]
    write_bundle(load_config("quickstart", [*words, "trainer.rollout_data_dir=all", "custom.max_files=3"]), bundle)

    monkeypatch.chdir(bundle)
    config = load_config(RECIPE)
    function = config.reward.custom_reward_function
    assert Path(function.path).read_text() == "code/reward.py"
    assert {path.name for path in Path(function.path).parent.iterdir()} == {"reward.py", "beside.py", "package"}
    assert function.reward_kwargs == {"judge": function.path.replace("reward.py", "beside.py:f"), "api_key": "abc"}
    *shipped, own = config.data.train_files
    assert [Path(path).read_text() for path in shipped] == ["a.jsonl", "d/e/b.jsonl"] and own == "/cluster/c.parquet"
    assert (bundle / config.data.val_files[0]).is_relative_to(bundle) and Path(config.data.val_files[0]).exists()
    assert (config.model.path, config.trainer.default_local_dir) == (f"{tmp_path}/model", f"{tmp_path}/run")
    assert config.trainer.rollout_data_dir == f"{tmp_path}/all"
    assert config.trainer.rollouts_from == f"{tmp_path}/saved"
    assert config.global_profiler.save_path == f"{tmp_path}/traces"
    for word in f"{REWARD}.path=missing.py", "data.train_files=missing.parquet":
        with pytest.raises(UserError, match=r"missing\.p.* give an absolute path"):
            write_bundle(load_config("quickstart", [word]), bundle)


def test_a_saved_config_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    monkeypatch.setenv("PROMPT_KEY", "data_source")
    assert to_yaml(load_config(None, [f"{REWARD}.reward_kwargs.api_key=EMPTY"])).count("???") == 0
    assert "PROMPT_KEY" not in to_yaml(load_config()) and "9876" not in to_yaml(
        load_config(None, ["custom.password=9876"])
    )
    plain = f"{REWARD}.reward_kwargs={{eos_token:end,max_tokens:5,header:'Bearer ${{oc.env:JUDGE_API_KEY}}'}}"
    saved, config = tmp_path / "config.yaml", load_config(None, [plain])
    saved.write_text(to_yaml(config))
    assert "from-the-environment" not in saved.read_text() and load_config(str(saved)) == config
    assert saved_values(saved.read_text()) == saved_values(to_yaml(config))

    for word in (
        "api_key=typed-in",
        "auth.password=typed-in",
        "judge_token=sk-typed-in",
        "url='https://j/?key=sk-typed-in'",
        "url='https://me:typed-in@judge/v1'",
    ):
        config = load_config(None, [f"{REWARD}.reward_kwargs.{word}"])
        saved.write_text(to_yaml(config, keep_secrets=True))  # as earlier releases wrote it
        assert saved_values(saved.read_text()) == saved_values(to_yaml(config))
        saved.write_text(to_yaml(config))
        assert "typed-in" not in saved.read_text()
        with pytest.raises(UserError, match="Missing mandatory value"):
            load_config(str(saved))
        assert load_config(str(saved), [f"{REWARD}.reward_kwargs.{word}"]) == config

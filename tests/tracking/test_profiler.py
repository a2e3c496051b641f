"""Traces of chosen steps and ranks, and Ray's logs after a failure."""

import os

import pytest

from megaflow.errors import RunError
from tests.support.runs import megatron, tiny_overrides, tiny_run, train
from tests.tracking.support import event_names


def test_verls_keys_give_traces_of_the_chosen_steps_and_ranks(shells, tiny, tmp_path):
    keys = [megatron("actor", tp=2), "actor.ppo_mini_batch_size=2", "global_profiler={tool:torch,steps:[2]}"]
    keys += ["actor_rollout_ref.actor.profiler={enable:true,ranks:[1],tool_config:{torch:{contents:[cpu,memory]}}}"]
    train(shells, tiny(), tmp_path, *keys, "rollout.profiler={all_ranks:true,tool_config:{torch:{contents:[]}}}")
    folder = tmp_path / "run/profile"
    written = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))
    assert written == [f"step_2/{name}.json.gz" for name in ("actor_rank1", "rollout_rank0", "rollout_rank1")]
    actor = event_names(folder / written[0])
    assert (
        (actor["megaflow/infer"], actor["megaflow/update"]) == (1, 2) and actor["[memory]"] and actor["megaflow/sync"]
    )
    sampler = event_names(folder / written[2])
    assert sampler["aten::embedding"] >= 12 and not sampler["[memory]"]  # a pass for each token
    assert not (tmp_path / "run/logs/ray").exists()


def test_a_step_that_fails_leaves_its_trace_its_rollouts_and_rays_logs(shells, tiny, tmp_path):
    (tmp_path / "loss.py").write_text("def failing(*arguments, **options): raise MemoryError('planted')")
    keys = [f"actor.policy_loss.loss_mode={tmp_path / 'loss.py'}:failing", "actor.profiler.enable=true"]
    keys += [f"global_profiler={{steps:[1],save_path:'{tmp_path / 'traces'}'}}", "rollout.profiler.enable=false"]
    keys += [f"trainer.rollout_data_dir={tmp_path / 'saved'}"]
    with pytest.raises(RunError, match="planted"), tiny_run(shells, tiny(), tmp_path, *keys) as run:
        try:
            run.setup.flow(run)
        finally:  # before any worker is asked to stop, which after a failure none is
            assert event_names(tmp_path / "traces/step_1/actor_rank0.json.gz")["megaflow/update"] == 1
    assert (tmp_path / "saved/1.parquet").exists()
    (node,) = (tmp_path / "run/logs/ray").glob("*/*")
    assert all("Ray" in (node / name).read_text() for name in ("raylet.out", "gcs_server.out"))
    assert not any(os.environ["RAY_AUTH_TOKEN"] in log.read_text(errors="replace") for log in node.iterdir())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "note"),
    [
        (["actor.profiler.enable=true"], "until global_profiler.steps"),
        (["global_profiler.steps=[1]"], "until a role asks"),
        (["global_profiler={steps:[1],tool:nsys}", "actor.profiler.enable=true"], "nsys records nothing"),
        (["global_profiler.steps=[0,3,4]", "actor.profiler.enable=true"], "has [0, 4], which are not"),
        (["global_profiler.steps=[1]", "actor.profiler={enable:true,ranks:[0,8]}"], "passes over [8]"),
        (["global_profiler={steps:[1],tool:torch_memory}", "actor.profiler.enable=true"], "a trace with its alloc"),
        (["global_profiler.steps=4", "actor.profiler={enable:true,ranks:0}"], "has [4], which are not"),
        (["global_profiler.steps=", "actor.profiler.enable=null"], "so it is passed over"),
        (["global_profiler.finish_hook_cmd=ls"], "one file for each whole step"),
    ],
)
def test_plan_says_what_would_not_be_profiled(plan, tiny, tmp_path, keys, note):
    status, text = plan(*tiny_overrides(tiny(), tmp_path), *keys, as_json=False)
    assert status == 0 and note in " ".join(text.split())

"""A user's own flow gets the algorithm that the config describes, and the same guards as a built-in one."""

import textwrap

import pytest
import torch

from megaflow.errors import RunError, UserError
from tests.flows.support import GAP, assert_same_course, assert_same_model
from tests.support import oracle
from tests.support.runs import on_workers, read_metrics, tiny_run, tiny_setup, train, write_rows

FLOW = """
from megaflow.extend import *

def advantages(run, prompts):
    batch, scores = sample(run, prompts)
    batch = batch.join(scores)
    batch = batch.join(TokenRewards(run.config.algorithm)(batch)[0])
    return batch.join(estimate_advantages(batch, run.config.algorithm))

def likelihood(rows, aggregate):
    return aggregate.loss(-rows["log_probs"].values, rows["response_mask"]), {{}}

@flow([{roles}])
def own(run):
    actor, sync = run.actor, lambda: run.rollout.load_weights(run.actor)
    for prompts in run.steps():
{body}
"""
PLAIN = """
batch = advantages(run, prompts)
run.log(batch, actor.update(batch, run.step), sync())
"""
OVERLAP = ["algorithm.one_step_off_policy=true", "placement.pools={actor:1,rollout:1}"]


@pytest.fixture
def own(tmp_path):
    """Returns the key that names a flow with this as the body of its loop."""

    def key(body=PLAIN, roles="ACTOR, ROLLOUT"):
        (tmp_path / "own.py").write_text(FLOW.format(roles=roles, body=textwrap.indent(body, " " * 8)))
        return f"flow={tmp_path / 'own.py'}:own"

    return key


@pytest.mark.parametrize(
    ("keys", "roles", "shows_it"),
    [
        (["actor={ppo_epochs:3,use_kl_loss:true,kl_loss_coef:0.1}"], "ACTOR, REFERENCE, ROLLOUT", "actor/pg_clipfrac"),
        ([*OVERLAP, "algorithm.rollout_correction.rollout_is=token"], "ACTOR, ROLLOUT", "rollout_corr/k3_kl"),
    ],
    ids=["epochs and a KL loss", "a correction"],
)
def test_an_update_computes_what_the_config_needs(shells, tiny, tmp_path, own, keys, roles, shows_it):
    expected = train(shells, tiny(), tmp_path / "built in", *keys)
    rows = train(shells, tiny(), tmp_path, *keys, own(roles=roles))
    assert rows[-1][shows_it] > 1e-4
    assert_same_course(rows, expected)
    assert_same_model(tmp_path / "run/final", oracle.load(tmp_path / "built in/run/final"))


THREE_EPOCHS = "run.log(*[actor.update(batch, run.step) for _ in range(3)], sync())"
FEWER_COLUMNS = ".only('prompts', 'responses', 'response_mask', 'group', 'advantages', 'rollout_log_probs')"


@pytest.mark.parametrize(
    ("change", "keys"),
    [("", []), (FEWER_COLUMNS, []), ("", ["algorithm.rollout_correction.rollout_is=token"])],
    ids=["plain", "without the version", "with a correction"],
)
def test_epochs_of_the_flows_own_are_clipped_like_the_configs(shells, tiny, tmp_path, own, change, keys):
    keys = [*keys, "trainer.total_training_steps=1"]
    train(shells, tiny(), tmp_path / "built in", "actor.ppo_epochs=3", *keys)
    (row,) = train(shells, tiny(), tmp_path, own(f"batch = advantages(run, prompts){change}\n{THREE_EPOCHS}"), *keys)
    assert row["actor/pg_clipfrac"] > 0 and row[GAP] < 1e-4
    assert_same_model(tmp_path / "run/final", oracle.load(tmp_path / "built in/run/final"))


def test_a_second_round_within_a_step_is_clipped_too(shells, tiny, tmp_path, own):
    body = f"for _ in range(2):\n    batch = advantages(run, prompts)\n    {THREE_EPOCHS}"
    (row,) = train(shells, tiny(), tmp_path, own(body), "trainer.total_training_steps=1")
    assert row["actor/pg_clipfrac"] > 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("bypass_mode:true,rollout_is:token,rollout_is_batch_normalize:true", "bypass_mode cannot go with"),
        ("rollout_is:token,rollout_is_threshold:0.5", "should be a ratio of at least 1"),
        ("rollout_rs:token_k1", "go together"),
    ],
)
def test_a_wrong_correction_is_refused_in_any_flow(tiny, tmp_path, own, keys, cause):
    with pytest.raises(UserError, match=cause):
        tiny_setup(tiny(), tmp_path, own(), f"algorithm.rollout_correction={{{keys}}}")


def test_groups_of_one_get_a_note_since_the_flow_may_not_use_the_estimator(tiny, tmp_path, own):
    assert not any("advantage of 0" in note for note in tiny_setup(tiny(), tmp_path, own()).notes)
    assert any("advantage of 0" in note for note in tiny_setup(tiny(), tmp_path, own(), "rollout.n=1").notes)


def test_a_truth_that_the_flow_changed_counts_for_responses_sampled_ahead(shells, tiny, tmp_path, own):
    (tmp_path / "truth.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth): return ground_truth"
    )
    reward = f"reward.custom_reward_function.path={tmp_path / 'truth.py'}"
    body = f"prompts = prompts.join(ground_truth=[run.step] * len(prompts)){PLAIN}"
    rows = train(shells, tiny(), tmp_path, own(body), reward, *OVERLAP)
    assert [row["critic/score/mean"] for row in rows] == [1, 2, 3]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "batch = advantages(run, prompts)\nrun.log(actor.update(batch.join(actor.old_log_probs(batch)), run.step))",
            "step 2: the engines have stale weights, without an update of step 1",
        ),
        (
            "if run.step == 1: first = advantages(run, prompts)\nrun.log(actor.update(first, run.step), sync())",
            r"step 2: the responses are 1 step\(s\) old, where 0 are allowed",
        ),
        (
            "if run.step == 1: first = advantages(run, prompts)\n"
            "run.log(actor.update(first.join(actor.old_log_probs(first)), run.step), sync())",
            r"step 2: the responses are 1 step\(s\) old",
        ),
        (
            f"if run.step == 1: first = advantages(run, prompts){FEWER_COLUMNS}\n"
            "run.log(actor.update(first, run.step), sync())",
            r"step 2: the responses are 1 step\(s\) old",
        ),
    ],
    ids=["no sync", "old samples", "old samples, scored anew", "old samples without their version"],
)
def test_stale_samples_stop_the_run_however_small_the_updates(shells, tiny, tmp_path, own, body, cause):
    with pytest.raises(RunError, match=cause):
        train(shells, tiny(), tmp_path, own(body), "actor.optim.lr=1e-6")
    assert not (tmp_path / "run/final").exists()


def test_the_first_update_gets_no_pass_for_old_log_probs_and_the_weights_are_the_same(shells, tiny, tmp_path, own):
    keys = "actor={ppo_mini_batch_size:1,shuffle:true,skip_zero_advantages:false}", "rollout.temperature=0.7"
    update = "actor.update(batch.join(actor.old_log_probs(batch)), run.step)"
    whole = f"batch = advantages(run, prompts)\nrun.log({update}, sync())"
    expected = train(shells, tiny(), tmp_path / "whole", *keys, own(whole))
    passes = []
    with tiny_run(shells, tiny(), tmp_path, *keys) as run:
        infer = run.actor._infer
        run.actor._infer = lambda batch, *rest: passes.append(len(batch)) or infer(batch, *rest)
        run.setup.flow(run)
    assert passes == [12] * 3, "of each step's 16 rows"
    moves = [row["actor/ppo_kl"] for row in read_metrics(tmp_path / "run")]
    assert moves == pytest.approx([row["actor/ppo_kl"] for row in expected], abs=1e-5) and max(map(abs, moves)) > 1e-4
    assert_same_model(tmp_path / "run/final", oracle.load(tmp_path / "whole/run/final"))


def disturb_the_weights(worker):
    for parameter in worker.engine.chunks[0].parameters():
        parameter.data.mul_(1.1)


@pytest.mark.parametrize(
    "update",
    [
        "actor.update(batch.join(actor.old_log_probs(batch)), run.step)",
        "actor.update(batch.select(range(4)), run.step)",
        "actor.train(batch.only('prompts', 'responses', 'response_mask', 'group'), likelihood, run.step)",
        "pass",
    ],
    ids=["old log-probs", "some rows", "a loss of its own", "no update"],
)
def test_the_gap_is_measured_though_the_flow_logs_nothing(shells, tiny, tmp_path, own, update):
    with pytest.raises(RunError, match=r"step 1: .* differ by"):
        with tiny_run(shells, tiny(), tmp_path, own(f"batch = advantages(run, prompts)\n{update}\nsync()")) as run:
            on_workers(run.actor, disturb_the_weights)
            run.setup.flow(run)


def test_a_flow_that_syncs_first_still_validates_its_newest_weights(shells, tiny, tmp_path, own):
    keys = [f"data.val_files={write_rows(tmp_path / 'val.jsonl', ['9+9=', 'ab'])}", "actor.optim.lr=0.05"]
    train(shells, tiny(), tmp_path / "built in", *keys)
    train(shells, tiny(), tmp_path, *keys, own("sync()\nrun.log(actor.update(advantages(run, prompts), run.step))"))
    before, after = ((tmp_path / f"built in/run/samples/val_{step}.jsonl").read_text() for step in (0, 3))
    assert (tmp_path / "run/samples/val_3.jsonl").read_text() == after != before.replace('"step": 0', '"step": 3')


def test_leaving_the_loop_records_that_step_and_exports_its_weights(shells, tiny, tmp_path, own):
    expected = train(shells, tiny(), tmp_path / "built in", "trainer.total_training_steps=2")
    rows = train(shells, tiny(), tmp_path, own(f"{PLAIN}if run.step == 2: break"), "trainer.save_freq=5")
    assert_same_course(rows, expected)
    assert_same_model(tmp_path / "run/final", oracle.load(tmp_path / "built in/run/final"))
    assert (tmp_path / "run/global_step_2/megaflow.json").exists()


@pytest.mark.parametrize(("steps", "cause"), [(9, "step 3: .* 3 updates in a row"), (2, "skipped all of its updates")])
def test_a_run_that_skips_its_updates_fails_also_when_it_is_resumed(shells, tiny, tmp_path, steps, cause):
    (tmp_path / "huge.py").write_text("def compute_score(data_source, solution_str, ground_truth): return 1e39")
    keys = [f"reward.custom_reward_function.path={tmp_path / 'huge.py'}", f"trainer.total_training_steps={steps}"]
    for _ in range(2):
        with pytest.raises(RunError, match=cause):
            train(shells, tiny(), tmp_path, *keys, "trainer.save_freq=1")
        assert not (tmp_path / "run/final").exists()


def spoil_one_weight(worker):
    list(worker.engine.chunks[0].parameters())[-1].data.view(-1)[3] = torch.nan


@pytest.mark.parametrize("steps", [2, 3], ids=["an export", "a save"])
def test_weights_that_are_not_finite_are_never_published(shells, tiny, tmp_path, steps):
    keys = ["flow=sft", "data={text_as_chat:false,response_key:data_source}"]
    keys.append(f"trainer={{total_training_steps:{steps},save_freq:1,max_actor_ckpt_to_keep:1}}")
    with pytest.raises(RunError, match="weights are not finite"), tiny_run(shells, tiny(), tmp_path, *keys) as run:
        for _ in run.steps():
            if run.step == 2:
                on_workers(run.actor, spoil_one_weight)
    assert [path.parent.name for path in tmp_path.glob("run/*/megaflow.json")] == ["global_step_1"]
    assert not (tmp_path / "run/final").exists() and len(read_metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("role", "cause"),
    [
        ("FrozenModel('judge', '', head='value')", "has no score.weight"),
        ("FrozenModel('judge', '', head='values')", "should be 'language' or 'value'"),
        ("Workers('reward', '', Worker)", "the name of its scorer"),
        ("Workers('reward_model', '', Worker)", "the name of its scorer"),
    ],
)
def test_a_role_that_could_not_do_its_work_is_refused(tiny, tmp_path, own, role, cause):
    with pytest.raises(UserError, match=cause):
        tiny_setup(tiny(), tmp_path, own(roles=f"ACTOR, ROLLOUT, {role}"))


def test_rows_that_lose_the_samplers_log_probs_never_change_their_temperature(shells, tiny, tmp_path, own):
    keys = "rollout.temperature=0.6", "actor={use_kl_loss:true,kl_loss_coef:0.5}", "trainer.total_training_steps=2"
    dropping = PLAIN.replace("actor.update(batch,", 'actor.update(batch.without("rollout_log_probs"),')
    roles = "ACTOR, REFERENCE, ROLLOUT"
    dropping_both = dropping.replace('_probs")', '_probs", "temperature")')
    with pytest.raises(UserError, match=r"cannot tell whether these rows were sampled at rollout.temperature=0.6"):
        train(shells, tiny(), tmp_path / "both", *keys, own(dropping_both, roles))
    train(shells, tiny(), tmp_path / "dropped", *keys, own(dropping, roles))
    train(shells, tiny(), tmp_path / "kept", *keys, own(roles=roles))
    dropped, kept = (oracle.load(tmp_path / name / "run/final").state_dict() for name in ("dropped", "kept"))
    torch.testing.assert_close(dropped, kept, atol=1e-6, rtol=0)

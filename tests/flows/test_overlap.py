"""One step off policy: the next batch is sampled while this one trains."""

import pytest
import torch

from megaflow.config.recipe import RECIPES
from megaflow.data.order import EpochOrder
from megaflow.errors import RunError
from tests.flows.support import FUNCTIONS, GAP, assert_same_course, assert_same_model, importance_weights, recorded
from tests.support import oracle
from tests.support.runs import read_metrics, tiny_run, train
from tests.surface.metrics import assert_has_released_metrics

KEYS = ["algorithm.one_step_off_policy=true", "placement.pools={actor:1,rollout:1}", "trainer.total_training_steps=4"]
NO_GAP_LIMIT = "trainer.max_logprob_gap=10"


def test_responses_are_one_step_old_and_survive_a_resume(shells, tiny, tmp_path):
    keys = [*KEYS, "algorithm.rollout_correction.rollout_is=token"]
    with tiny_run(shells, tiny(), tmp_path / "unbroken", *keys) as run:
        updates = recorded(run.actor, "update")
        optimizations = recorded(run.actor, "_optimize")
        run.setup.flow(run)
    unbroken = read_metrics(tmp_path / "unbroken/run")
    assert_has_released_metrics("one step off policy", unbroken)
    assert [row["training/off_policy/staleness"] for row in unbroken] == [0, 1, 1, 1]
    assert [batch["weights_version"].unique().tolist() for batch, _ in updates] == [[0], [0], [1], [2]]

    second, initial = updates[1][0], oracle.load(tiny())
    sequences = zip(second["prompts"].tolist(), second["responses"].tolist(), strict=True)
    sampled_with = torch.cat([oracle.score(initial, *sequence)[0] for sequence in sequences]).detach()
    expected = (second["old_log_probs"].values - sampled_with).exp().clamp(max=2)
    torch.testing.assert_close(importance_weights(optimizations[1]), expected, rtol=0, atol=1e-4)
    assert (expected - 1).abs().max() > 0.01

    train(shells, tiny(), tmp_path, *keys, "trainer={stop_after_step:2,max_actor_ckpt_to_keep:1}")
    resumed = train(shells, tiny(), tmp_path, *keys, "trainer={save_freq:1,max_actor_ckpt_to_keep:1}")
    assert_same_course(resumed, unbroken)
    assert_same_model(tmp_path / "run/final", oracle.load(tmp_path / "unbroken/run/final"))
    assert [path.name for path in (tmp_path / "run").glob("global_step_*")] == ["global_step_4"]


@pytest.mark.parametrize(
    ("limit", "cause"), [([], "step 2: .* differ by"), ([NO_GAP_LIMIT], "step 2: the engines have stale")]
)
def test_a_skipped_sync_is_still_caught(shells, tiny, tmp_path, limit, cause):
    with pytest.raises(RunError, match=cause):
        with tiny_run(shells, tiny(), tmp_path, *KEYS, *limit, "rollout.temperature=0.7") as run:
            assert run.config.algorithm.rollout_correction.bypass_mode
            # The driver believes in these syncs, so only the gap and the engines' own versions tell.
            run.rollout.load_weights = lambda actor: setattr(run.rollout, "sent_version", actor.version)
            try:
                run.setup.flow(run)
            finally:
                # Or the engine would be busy when the next test reuses it.
                run.rollout.pool.queue.submit(int).result(60)
    assert read_metrics(tmp_path / "run")[0][GAP] < 1e-4


def test_it_goes_with_dynamic_sampling_also_across_a_resume(shells, tiny, tmp_path):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    keys = [
        *KEYS,
        f"data={{train_files:'{RECIPES / 'data/addition/train.jsonl'}',gen_batch_size:8}}",
        f"reward.custom_reward_function={{path:'{tmp_path / 'functions.py'}',name:only_some_prompts_tell}}",
        "algorithm.filter_groups.enable=true",
    ]
    with tiny_run(shells, tiny(), tmp_path / "unbroken", *keys) as run:
        updates = recorded(run.actor, "update")
        run.setup.flow(run)
    unbroken = read_metrics(tmp_path / "unbroken/run")
    assert [row["training/off_policy/staleness"] for row in unbroken] == [0, 1, 1, 1]

    # Each step trains on the first four prompts that tell, of those that it drew.
    order = EpochOrder(len(run.setup.inputs.train), 4, seed=0, shuffle=True)
    for row, (batch, _) in zip(unbroken, updates, strict=True):
        drawn = [index for _ in range(2 * row["train/num_gen_batches"]) for index in order.draw()]
        telling = [index for index in drawn if int(run.setup.inputs.train[index].ground_truth) % 2]
        assert batch["row"].tolist()[::4] == telling[:4]
    assert any(len(batch["weights_version"].unique()) == 2 for batch, _ in updates), "a step should have been filled up"

    train(shells, tiny(), tmp_path, *keys, "trainer.stop_after_step=2")
    assert_same_course(train(shells, tiny(), tmp_path, *keys), unbroken)
    assert_same_model(tmp_path / "run/final", oracle.load(tmp_path / "unbroken/run/final"))

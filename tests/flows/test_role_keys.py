"""A further role has its own model, layout and keys, under `roles.NAME`."""

import pytest
import torch

from megaflow.config.load import load_config
from megaflow.config.saved import to_yaml
from megaflow.errors import UserError
from tests.support import oracle
from tests.support.runs import megatron, read_metrics, tiny_run, tiny_setup

FLOW = """
from dataclasses import replace
from megaflow.extend import *

TEACHER = FrozenModel("teacher", "it teaches", "custom.teacher")

@flow([ACTOR, REFERENCE, TEACHER, replace(CRITIC, name="other"), ROLLOUT])
def own(run):
    for prompts in run.steps():
        batch, scores = sample(run, prompts)
        batch = batch.join(scores, run["teacher"].log_probs(batch), run["other"].values(batch))
        run.log(run["other"].update(batch.join(returns=batch["teacher_log_probs"]), run.step))
        run.taught = batch
"""


@pytest.fixture
def keys(tmp_path, tiny):
    (tmp_path / "own.py").write_text(FLOW)
    return [f"flow={tmp_path / 'own.py'}:own", f"custom.teacher={tiny()}", "trainer.total_training_steps=1"]


def test_each_role_runs_with_its_own_model_layout_and_learning_rate(shells, tiny, tmp_path, keys):
    keys += [
        "placement.pools={actor:1,teacher:2}",
        megatron("roles.teacher", tp=2),
        "roles.teacher.log_prob_max_token_len_per_gpu=50",
        f"roles.other.model.path={tiny('mistral')}",
        "roles.other.optim.lr=0.002",
    ]
    with tiny_run(shells, tiny("llama"), tmp_path, *keys) as run:
        run.setup.flow(run)
    assert (run["teacher"].layout.tp, run["ref"].layout.tp) == (2, 1)
    assert (run["teacher"].max_tokens, run["ref"].max_tokens) == (50, 64)
    assert run["other"].model.folder == tiny("mistral")
    assert read_metrics(tmp_path / "run")[-1]["other/lr"] == 0.002
    batch = run.taught
    sequences = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    teacher = oracle.load(tiny())
    expected = torch.cat([oracle.score(teacher, *sequence)[0] for sequence in sequences])
    torch.testing.assert_close(batch["teacher_log_probs"].values, expected, rtol=0, atol=1e-5)


def test_the_saved_config_gives_the_same_keys_again(tiny, tmp_path, keys):
    config = tiny_setup(tiny(), tmp_path, *keys, "roles.other.optim.lr=2e-3").config
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "saved.yaml")) == config


def test_a_role_takes_megatrons_further_options_as_its_section_does(tiny, tmp_path, keys):
    key = "roles.other.megatron.override_transformer_config.deterministic_mode=true"
    setup = tiny_setup(tiny(), tmp_path, *keys, key)
    assert setup.roles["other"].megatron(setup.config).transformer_kwargs == {"deterministic_mode": True}


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("roles.techer.megatron.param_offload=true", "roles.techer is not a role of this run"),
        ("roles.teacher.megatron.tensor_parallel_size=2", "did you mean roles.teacher.megatron.tensor_model_parallel"),
        ("roles.teacher.optim.lr=1", "roles.teacher.optim.lr is not one of the keys that ref has"),
        ("roles.other.optim.lr=-1", "roles.other.optim.lr=-1 should be at least 0"),
        ("roles.other.ppo_mini_batch_size=3", "roles.other.ppo_mini_batch_size=3 should divide"),
        ("roles.other.model.path=/nowhere", "roles.other.model.path"),
        ("roles.teacher=2", "roles.teacher=2 should hold keys"),
        ("roles.actor.optim.lr=1", "those of the actor are under actor"),
        ("roles.rollout.n=2", "not a Megatron role"),
        ("roles.teacher.megatron.tensor_model_parallel_size=3", "roles.teacher.megatron.tensor_model_parallel_size=3"),
        ("roles.teacher.log_prob_max_token_len_per_gpu=9", "over roles.teacher.log_prob_max_token_len_per_gpu=9"),
    ],
)
def test_a_wrong_key_of_a_role_is_refused_by_its_name(tiny, tmp_path, keys, key, cause):
    with pytest.raises(UserError, match=cause):
        tiny_setup(tiny(), tmp_path, *keys, key)

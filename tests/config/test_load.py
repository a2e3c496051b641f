import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megaflow.config.load import load_config
from megaflow.config.recipe import recipe_names
from megaflow.config.saved import to_yaml
from megaflow.errors import UserError
from megaflow.preflight.checks import config_faults
from megaflow.preflight.flow import load_flow

pytestmark = pytest.mark.quick


def refusal(*overrides, recipe=None):
    with pytest.raises(UserError) as caught:
        load_config(recipe, overrides)
    return str(caught.value)


def test_overrides_beat_the_recipe_which_beats_its_groups_and_the_defaults():
    config = load_config("quickstart", ["rollout.n=2", "+actor_rollout_ref.actor.optim.betas=[0.5,0.6]"])
    assert (config.rollout.n, config.actor.optim.lr, config.data.train_batch_size) == (2, 3e-5, 4)
    assert (config.actor.optim.betas, config.actor.optim.weight_decay) == ((0.5, 0.6), 0.01)
    assert Path(config.data.train_files).is_file()
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.rollout.n = 3


@pytest.mark.parametrize("name", recipe_names())
def test_shipped_recipes_have_no_faults(name):
    config = load_config(name)
    flow = load_flow(config)
    assert not [*config_faults(config, flow, flow.roles_for(config)), *flow.faults(config)]


def test_keys_follow_others_unless_set():
    config = load_config(
        None,
        [
            "actor.clip_ratio=0.3",
            "actor.clip_ratio_high=0.4",
            "actor.megatron.tensor_model_parallel_size=2",
            "data.train_batch_size=6",
            "trainer.experiment_name=lr${actor_rollout_ref.actor.clip_ratio}",
        ],
    )
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high) == (0.3, 0.4)
    assert (config.ref.megatron.tensor_model_parallel_size, config.critic.megatron.tensor_model_parallel_size) == (2, 1)
    assert config.critic.ppo_mini_batch_size == 6
    assert config.trainer.default_local_dir == "checkpoints/megaflow/lr0.3"


def test_hydras_resolvers_need_no_recipe():
    code = "from megaflow.config.load import *; print(load_config(None, ['model.path=${now:%Y}']).model.path)"
    assert re.fullmatch(r"\d{4}\n", subprocess.check_output([sys.executable, "-c", code], text=True))


def test_a_users_recipe_builds_on_shipped_ones_and_its_own_groups(tmp_path):
    (tmp_path / "rollout").mkdir()
    (tmp_path / "rollout/cool.yaml").write_text("temperature: 0.5\n")
    (tmp_path / "mine.yml").write_text("defaults: [quickstart]\nactor_rollout_ref:\n  rollout:\n    n: 3\n")
    config = load_config(str(tmp_path / "mine.yml"), ["+rollout=cool"])
    assert (config.rollout.n, config.rollout.temperature, config.data.max_response_length) == (3, 0.5, 16)


@pytest.mark.parametrize("name", ["plain.yaml", "UPPER.YAML", "two words, ünï.yaml"])
def test_recipes_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes("\ufeff# 配置\r\n\r\ntrainer:\r\n  experiment_name: 加法\r\nactor:\r\n".encode())
    assert load_config(str(tmp_path / name)).trainer.experiment_name == "加法"


@pytest.mark.parametrize("path", ["/data/my run (2)/train.parquet", "~/数据/a=b.jsonl", "shard-*.parquet", "2024"])
def test_paths_need_no_quoting(path):
    config = load_config(None, [f"data.train_files={path}", f"model.path={path}"])
    assert str(config.data.train_files) == config.model.path == path


def test_the_saved_config_gives_the_same_config(tmp_path):
    overrides = [r"reward.custom_reward_function.reward_kwargs={words:[a,b],form:'\${x}'}", "placement.pools.a=[1,2]"]
    config = load_config("quickstart", overrides)
    assert config.reward.custom_reward_function.reward_kwargs == {"words": ["a", "b"], "form": "${x}"}
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "config.yaml")) == config


def test_all_faults_are_reported_together():
    message = refusal("+actor.optim.lrr=1", "rollout.n=0", "model.dtype=half", "data.train_batch_size=many")
    assert message.startswith("4 problems")
    for part in "did you mean actor.optim.lr?", "rollout.n=0 should be at least 1", "one of auto", "valid integer":
        assert part in message


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("rollout.n", "key=value"),
        ("rollout.n=true", "should be a number"),
        ("rollout.n=2.5", "valid integer"),
        ("rollout.n=null", "valid integer"),
        ("actor.optim.lr=nan", "finite"),
        ("actor.optim.lr=1,2", "several values"),
        ("actor.optim.betas=[0.9,1.5]", "below 1"),
        ("actor.optim.betas=[0.9", "brackets"),
        ("actor.optim=3", "is a section"),
        ("model.path=${nowhere}", "nowhere"),
        ("model.path=${model.path}", "model.path"),
        ("model.path=???", "model.path"),
        ("placement.pools=3", "dictionary"),
    ],
)
def test_a_bad_override_is_explained(override, cause):
    assert cause in refusal(override)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a: [", "line 1"),
        (b"- a", "not a list"),
        (b"rollout:\n  n: 2\nrollout:\n  n: 3", "duplicate key"),
        (b"defaults: [absent]", "absent"),
        (b"defaults: quickstart", "should be a list"),
        (b"defaults: [bad]", "includes itself"),
        (b"custom: &all {inner: *all}", "includes itself"),
        (b"rolout:\n  n: 2", "did you mean rollout.n?"),
        ("a: b".encode("utf-16"), "UTF-8"),
        (b"#" * 2_000_000, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_recipe_is_explained(tmp_path, content, cause):
    (tmp_path / "bad.yaml").write_bytes(content)
    assert cause in refusal(recipe=str(tmp_path / "bad.yaml"))


def test_an_unknown_recipe_lists_the_shipped_ones():
    assert "quickstart" in refusal(recipe="quick")


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("first", "level"),
    [("a0: &a0 [x]", "a{n}: &a{n} [" + "*a{m}," * 9 + "]"), ("a0: x", 'a{n}: "' + "${{.a{m}}}" * 9 + '"')],
    ids=["aliases", "interpolations"],
)
def test_a_recipe_that_expands_without_end_is_refused_even_when_included(tmp_path, monkeypatch, first, level):
    monkeypatch.setattr("megaflow.config.effort._MOST_CPU_S", 1)
    lines = ["custom:", first, *(level.format(n=n, m=n - 1) for n in range(1, 12))]
    (tmp_path / "base.yaml").write_text("\n  ".join(lines))
    (tmp_path / "mine.yaml").write_text("defaults: [base]")
    assert "expand to too much" in refusal(recipe=str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("name", ["1.10", "1e-4", "010", "1_000", "2.0", "+5", "12:30", "no", "true"])
def test_a_name_that_looks_like_a_number_stays_as_typed(tmp_path, name):
    (tmp_path / "base.yaml").write_text(f"trainer:\n  experiment_name: {name}  # not experiment_name: 7")
    (tmp_path / "mine.yaml").write_text("defaults: [base]")
    configs = [
        load_config(None, [f"trainer.experiment_name={name}"]),
        load_config(None, [f"trainer={{experiment_name:{name},seed:1}}"]),
        load_config(str(tmp_path / "base.yaml")),
        load_config(str(tmp_path / "mine.yaml")),
    ]
    assert {config.trainer.default_local_dir for config in configs} == {f"checkpoints/megaflow/{name}"}


def test_a_name_stays_as_typed_under_a_quoted_key(tmp_path):
    (tmp_path / "mine.yaml").write_text('{"trainer": {"experiment_name": 1.10}}')
    assert load_config(str(tmp_path / "mine.yaml")).trainer.experiment_name == "1.10"

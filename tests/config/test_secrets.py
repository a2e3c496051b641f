"""What a saved config and the console show of secrets, and of users' text."""

import json

import pytest

from megaflow.cli import main
from megaflow.config.load import load_config
from megaflow.config.saved import to_yaml
from megaflow.config.secrets import scrubbed, without_secrets
from megaflow.jobs.submit import write_bundle

ARGUMENTS = "reward.custom_reward_function.reward_kwargs"
KEY = "Zq3vN8xK2mL7pR4tW9yB"


def saved_and_loaded(tmp_path, *words):
    config = load_config(None, words)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "config.yaml")) == config
    return (tmp_path / "config.yaml").read_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    "words",
    [
        [f"{ARGUMENTS}.db_pass=${{oc.env:ODD}}"],
        [f"{ARGUMENTS}.login='me:${{oc.env:ODD}}'"],
        [f"{ARGUMENTS}.all=[a,{{b:'${{oc.env:ODD}}'}}]"],
        ["custom.first=${oc.env:ODD}", f"{ARGUMENTS}.second='-${{custom.first}}'"],
        ["custom.first=${oc.env:ODD}", f"{ARGUMENTS}=${{custom}}"],
        ["trainer.env_vars.ANY=${oc.env:ODD,none}"],
    ],
)
def test_a_value_from_the_environment_is_saved_as_it_was_written(tmp_path, monkeypatch, words):
    monkeypatch.setenv("ODD", "swordfish")
    saved = saved_and_loaded(tmp_path, *words)
    assert "swordfish" not in saved and "${oc.env:ODD" in saved


@pytest.mark.quick
def test_a_submitted_job_gets_the_value_and_does_not_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ODD", "swordfish")
    write_bundle(load_config(None, [f"{ARGUMENTS}={{login:'${{oc.env:ODD}}',all:['${{oc.env:ODD}}']}}"]), tmp_path)
    monkeypatch.delenv("ODD")
    config = load_config(str(tmp_path / "recipe.yaml"))
    assert config.reward.custom_reward_function.reward_kwargs == {"login": "swordfish", "all": ["swordfish"]}
    assert "swordfish" not in to_yaml(config) and "login: ${oc.env:ODD}" in to_yaml(config)


@pytest.mark.quick
def test_a_settings_value_from_the_environment_is_on_record_too(tmp_path, monkeypatch):
    from megaflow.config.saved import saved_values

    monkeypatch.setenv("RATE", "0.25")
    saved = saved_and_loaded(tmp_path, "actor.clip_ratio=${oc.env:RATE}", r"custom.text='\${kept}'")
    assert "clip_ratio: ${oc.env:RATE}" in saved and saved_values(saved)["actor.clip_ratio_low"] == 0.25


@pytest.mark.quick
@pytest.mark.parametrize(
    "word",
    [
        f"trainer.env_vars.OPENAI_API_KEY_2={KEY}",
        f"{ARGUMENTS}.headers=['Authorization: Bearer {KEY}']",
        f"{ARGUMENTS}.headers=['X-Api-Key: {KEY}']",
        f"{ARGUMENTS}.headers=[[Authorization,{KEY}]]",
        f"{ARGUMENTS}.headers=[{{name:x-api-key,value:{KEY}}}]",
        f"{ARGUMENTS}.args=['--api-key',{KEY}]",
        f"{ARGUMENTS}.judge=sk-{KEY}",
        f"{ARGUMENTS}.db_pass={KEY}",
        f"{ARGUMENTS}.dsn='postgres://bob:{KEY}@${{oc.env:HOME}}/db'",
        f"{ARGUMENTS}.api_key='${{oc.env:NOT_SET,{KEY}}}'",
    ],
)
def test_a_key_that_was_typed_in_is_not_saved(word):
    assert KEY not in to_yaml(load_config(None, [word]))


@pytest.mark.quick
@pytest.mark.parametrize(
    "setting",
    [
        "key=HuggingFaceH4/MATH-500",
        "model_key=Qwen/Qwen2.5-1.5B-Instruct",
        "answer_key=math_level_5_hard_problems",
        "second_pass=rewrite",
        "cache_key=qwen2.5-7b_gsm8k",
        "metric_key=rougeL_f1score",
        "credentials=/etc/gcp/sa.json",
        "eos_token_id=151645",
    ],
)
def test_a_name_that_is_no_secret_is_saved_and_loads_again(tmp_path, setting):
    assert setting.partition("=")[2] in saved_and_loaded(tmp_path, f"{ARGUMENTS}.{setting}")


@pytest.mark.quick
def test_ordinary_words_in_the_environment_stay_in_a_prompt(monkeypatch):
    values = {"OPENAI_API_KEY": "anything", "POSTGRES_PASSWORD": "postgres", "PROMPT_KEY": "Question"}
    values |= {"STOP_TOKEN": "Observation:", "DATASET_KEY": "openai/gsm8k", "MAX_TOKENS": "10000000"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    text = " ".join(values.values())
    assert without_secrets(text) == text and scrubbed("login failed: postgres") == "login failed: ***"


@pytest.mark.quick
@pytest.mark.parametrize(
    "line",
    [
        'os.environ["SERPER_API_KEY"] = "%s"',
        'API_KEY: str = "%s"',
        "os.environ.get('SERPER_API_KEY', '%s')",
        'DB_PASSWORD    = "%s"',
        "Server=a;AccountKey=%s1;Port=1",
    ],
)
def test_a_key_in_a_copy_of_source_code_is_hidden_and_the_code_is_not(line):
    code = "token = base64.b64encode(raw)"
    shown = scrubbed(f"{line % 'correct-horse-battery'}\n{code}")
    assert "horse" not in shown and code in shown


@pytest.mark.quick
def test_one_key_of_a_list_is_hidden(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEYS", "1a2b3c4d5e,6f7g8h9i0j")
    assert without_secrets("no quota for 6f7g8h9i0j") == "no quota for ***"


def test_a_line_break_in_a_data_source_forges_no_line(ray_cluster, tmp_path, capsys):
    row = {"responses": ["7"], "data_source": "toy\nforged", "label": "7"}
    (tmp_path / "in.jsonl").write_text(json.dumps(row) + "\n")
    assert main(["eval", f"data.path={tmp_path}/in.jsonl", "reward.scorer=last_number"]) == 0
    shown = capsys.readouterr().out
    assert r"toy\nforged" in shown and "\nforged" not in shown

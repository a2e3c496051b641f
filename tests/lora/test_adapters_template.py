"""A run that starts from an adapter renders its rows as the adapter was tuned."""

import json

import peft
import pytest
import transformers

from megaflow.cli import main
from tests.support.runs import tiny_overrides, train

TEMPLATE = "{% for m in messages %}++ {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}++ assistant:"


@pytest.fixture
def adapter(tiny, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE})),
        ("tokenizer_config.json", json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]})),
    ],
    ids=["file", "config", "named"],
)
def test_it_is_used_unless_the_config_names_another(tiny, tmp_path, adapter, capsys, name, content):
    (adapter / name).write_text(content)
    keys = [*tiny_overrides(tiny(), tmp_path), f"model.lora.adapter_path={adapter}"]
    for more, start in ([], "++ user"), ([f"model.custom_chat_template={TEMPLATE.replace('++', '==')}"], "== user"):
        assert main(["preview", *keys, *more, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[0]["text"].startswith(start)


def test_the_results_carry_it(shells, tiny, tmp_path, adapter):
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    train(shells, tiny(), tmp_path, f"model.lora.adapter_path={adapter}", "trainer.total_training_steps=1")
    for result in "final", "adapter":
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / result).chat_template == TEMPLATE
    assert "++ user" in (tmp_path / "run/samples/train_latest.jsonl").read_text()

import json
import sys

import pytest
import torch
import transformers

from megaflow.agents.verl.loops import REGISTERED
from megaflow.cli import main
from tests.agents.support import END, HERMES, TOOL, Player, hermes, write
from tests.support.chat import said, save_chat_model


@pytest.fixture(autouse=True)
def _without_players_or_verls_modules_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    of_wider_fixtures = len(Player.open)
    yield
    while len(Player.open) > of_wider_fixtures:
        Player.open.pop().close()
    REGISTERED.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "tools.py", TOOL)
    write(
        tmp_path / "agent.py", "async def solve(task, model): ...\ndef lone(task): ...\nclass Half:\n def reset(): ..."
    )

    def facts(*keys, template=HERMES, **columns):
        row = {"prompt": [said("user", "Go.")], "data_source": "openai/gsm8k", "reward_model": {"ground_truth": "7"}}
        write(tmp_path / "rows.jsonl", json.dumps(row) + "\n" + json.dumps(row | columns) + "\n")
        model = save_chat_model(tmp_path / "model", template)
        main(["plan", "--json", f"model.path={model}", "data={train_files:rows.jsonl,train_batch_size:1}", *keys])
        return json.loads(capsys.readouterr().out)

    return facts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model of single bytes that has learned to call `look`, and then to answer with a digit of its own choice."""
    folder = save_chat_model(tmp_path_factory.mktemp("caller"), HERMES, has_weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    student = transformers.AutoModelForCausalLM.from_pretrained(folder)
    start = f"<|go|>tools\nlook:Look.:key;{END}\n<|go|>user\n"
    rest = f"{END}\n<|go|>assistant\n{hermes('look', key='k')}{END}\n<|go|>tool\n7{END}\n<|go|>assistant\nIt is "
    rows = torch.tensor([tokenizer.encode(f"{start}{n}?{rest}{d}{END}") for n in range(1, 5) for d in (5, 7)])
    optimizer = torch.optim.Adam(student.parameters(), lr=5e-3)
    for _ in range(250):
        optimizer.zero_grad()
        student(rows, labels=rows).loss.backward()
        optimizer.step()
    student.save_pretrained(folder)
    return folder

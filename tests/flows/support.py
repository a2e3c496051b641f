"""What several tests of flows share."""

import json
import string

import pytest
import torch
import transformers

from tests.support import oracle
from tests.support.models import tiny_config, tiny_tokenizer

GAP = "training/rollout_logprob_gap"
OFFLOAD = "{param_offload:true,grad_offload:true,optimizer_offload:true}"


def assert_same_course(run, expected):
    """All but what depends on the machine or the layout."""
    assert len(run) == len(expected)
    for row, wanted in zip(run, expected, strict=True):
        names = [name for name in wanted if not name.startswith(("timing_", "perf/", GAP))]
        assert {name: row[name] for name in names} == pytest.approx({n: wanted[n] for n in names}, rel=1e-4, abs=1e-6)
    assert all(row[GAP] < 1e-4 for row in run + expected if row["step"])


def assert_same_model(folder, expected):
    torch.testing.assert_close(oracle.as_saved(oracle.load(folder)), oracle.as_saved(expected), rtol=0, atol=1e-5)


FUNCTIONS = """
def capitals(data_source, solution_str, ground_truth):
    return sum(character.isupper() for character in solution_str) / 4

def early_capitals(data_source, solution_str, ground_truth):
    return sum("A" <= character <= "M" for character in solution_str) / 4

def only_some_prompts_tell(data_source, solution_str, ground_truth):
    return sum(map(ord, solution_str)) / 100 if int(ground_truth) % 2 else 0

def rarely(data_source, solution_str, ground_truth):
    return float(solution_str[:1] in "ABCDEFG" and len(solution_str) > 0)

def nothing(data_source, solution_str, ground_truth):
    return 0
"""


def recorded(owner, method):
    """The arguments of each call."""
    calls, original = [], getattr(owner, method)
    setattr(owner, method, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def importance_weights(optimization):
    """Of all mini-batches in a recorded call of `_optimize`."""
    return torch.cat([rows["importance_weights"].values for rows, _ in optimization[1]])


@pytest.fixture
def other_classifier(tmp_path):
    """Of another family, with the letters' ids reversed and a template of its own."""
    torch.manual_seed(1)
    config = tiny_config("qwen2", num_labels=1, pad_token_id=2)
    model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.save_pretrained(folder := tmp_path / "classifier")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    ids = [saved["model"]["vocab"][letter] for letter in string.ascii_letters]
    saved["model"]["vocab"] |= dict(zip(string.ascii_letters, reversed(ids), strict=True))
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder

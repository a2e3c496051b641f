"""The shipped recipes of the flows that do not sample, on tiny models, beside plain transformers."""

import json

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

from megaflow.cli import main
from megaflow.config.recipe import RECIPES
from tests.support import oracle
from tests.support.models import EOS, tiny_tokenizer
from tests.support.runs import megatron, train_recipe
from tests.surface.metrics import assert_has_released_metrics

ROWS = [json.loads(line) for line in (RECIPES / "data/addition/styles_train.jsonl").read_text().splitlines()]
TOKENIZER = tiny_tokenizer()
STEPS, BETA = 6, 0.1
KEYS = [
    "data={shuffle:false,train_batch_size:4}",
    "actor={optim:{lr:1e-3,eps:1e-5},ppo_max_token_len_per_gpu:64}",
    f"trainer.total_training_steps={STEPS}",
    "rollout.temperature=0.5",  # which is none of these flows' business
]


def tokens(row, column, prompt_of=None):
    """The tiny template writes BOS, the contents, and ":" only to open a turn. It has no end, so EOS is added."""
    prompt = TOKENIZER((prompt_of or row)["prompt"][0]["content"] + ":").input_ids
    return prompt, [*TOKENIZER(row[column], add_special_tokens=False).input_ids, EOS]


def log_ratio(model, reference, *sequence):
    return oracle.score(model, *sequence)[0].sum() - oracle.score(reference, *sequence)[0].sum().detach()


def sft(model, reference, rows):
    return -torch.cat([oracle.score(model, *tokens(row, "completion"))[0] for row in rows]).mean()


def dpo(model, reference, rows):
    margins = [
        log_ratio(model, reference, *tokens(row, "chosen")) - log_ratio(model, reference, *tokens(row, "rejected"))
        for row in rows
    ]
    return -logsigmoid(BETA * torch.stack(margins)).mean()


def kto(model, reference, rows):
    others = [tokens(other, "completion", prompt_of=row) for row, other in zip(rows, rows[1:] + rows[:1], strict=True)]
    z0 = torch.stack([log_ratio(model, reference, *other) for other in others]).mean().clamp(min=0).detach()
    rewards = [log_ratio(model, reference, *tokens(row, "completion")) for row in rows]
    gains = [r - z0 if row["label"] else z0 - r for row, r in zip(rows, rewards, strict=True)]
    return (1 - torch.sigmoid(BETA * torch.stack(gains))).mean()


def reward_model(model, reference, rows):
    chosen, rejected = (torch.cat([classify(model, row, side) for row in rows]) for side in ("chosen", "rejected"))
    return (-logsigmoid(chosen - rejected) + 0.01 * (chosen + rejected) ** 2).mean()


def classify(model, row, column):
    return model(torch.tensor([TOKENIZER(row["prompt"][0]["content"] + row[column]).input_ids])).logits[0]


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=torch.float32)


@pytest.mark.parametrize(
    ("loss", "layout"),
    [
        (sft, [megatron("actor", tp=2)]),
        (reward_model, [megatron("actor", pp=2)]),
        (dpo, ["trainer.n_gpus_per_node=2", megatron("ref", tp=2)]),
        (kto, ["placement.pools={actor:2,ref:1}", "actor.ppo_micro_batch_size_per_gpu=1"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_recipe_learns_what_plain_pytorch_learns(shells, tiny, tmp_path, loss, layout):
    load = classifier if loss is reward_model else oracle.load
    model, reference = load(tiny()), oracle.load(tiny())
    if loss is reward_model:
        model.score.weight.data.zero_()
    optimizer, losses = oracle.adamw(model, 1e-3, 0.01, eps=1e-5), []
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss(model, reference, ROWS[4 * step : 4 * step + 4]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    before, *steps = train_recipe(shells, loss.__name__, tiny(), tmp_path, *KEYS, *layout)
    assert [row["train/loss"] for row in steps] == pytest.approx([value.item() for value in losses], rel=1e-4)
    trained = load(tmp_path / "run/final")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    assert steps[-1]["val/loss"] < 0.95 * before["val/loss"]
    assert loss is sft or steps[-1]["val/accuracy"] > 0.9
    assert all(row["perf/throughput"] > 0 for row in steps)
    assert_has_released_metrics(loss.__name__, steps)


@pytest.mark.slow
def test_a_reward_model_resumes_converts_and_takes_padded_batches(shells, tiny, tmp_path):
    model = tiny(pad_token_id=EOS)
    unbroken = train_recipe(shells, "reward_model", model, tmp_path / "unbroken", *KEYS)
    train_recipe(shells, "reward_model", model, tmp_path, *KEYS, "trainer.stop_after_step=2")
    resumed = train_recipe(shells, "reward_model", model, tmp_path, *KEYS, "trainer.save_freq=100")
    assert [row.get("train/loss") for row in resumed] == [row.get("train/loss") for row in unbroken]

    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "converted")]) == 0
    trained = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "converted")
    texts = [ROWS[0]["prompt"][0]["content"] + ROWS[0][side] for side in ("chosen", "rejected")]
    ids = [torch.tensor(TOKENIZER(text).input_ids) for text in texts]
    chosen, rejected = trained(torch.nn.utils.rnn.pad_sequence(ids, True, EOS)).logits[:, 0]
    assert chosen > 0 > rejected

"""What the real engine samples, and what reaches the trainer."""

import json
import shutil

import pytest
import torch

from megaflow.batch import Batch, Ragged
from megaflow.sampling.messages import Sampling
from tests.rollout.support import oracle_log_probs, prompts
from tests.support import oracle
from tests.support.models import EOS, PAD, tiny_tokenizer
from tests.support.runs import tiny_run

SECOND_EOS = 40


def test_in_bf16_the_logits_are_not_rounded(shells, tiny, tmp_path):
    """With no layer's output added, the head's input is the same on both sides, and only its rounding could differ."""
    model = oracle.load(tiny("qwen2"))
    for name, parameter in model.named_parameters():
        parameter.data *= 0 if "o_proj" in name or "down_proj" in name else 8 if "lm_head" in name else 1
    model.model.norm.weight.data.fill_(1)
    model.bfloat16().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    tokens = list(range(3, 60))
    hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
    logits = hidden.float() @ model.lm_head.weight.float().T
    expected = logits.log_softmax(-1)[range(len(hidden)), tokens[1:]].detach()

    with tiny_run(shells, tmp_path / "model", tmp_path, "model.dtype=bf16", "data.max_response_length=50") as run:
        batch = Batch(prompts=Ragged.of([tokens[:1]]), responses=Ragged.of([tokens[1:]]))
        scored = run.rollout.log_probs(batch).result()["rollout_log_probs"].values
    torch.testing.assert_close(scored, expected, rtol=0, atol=1e-3)


def test_engine_and_trainer_follow_the_plain_softmax(shells, tiny, tmp_path):
    """The model's own generation defaults, which would change the distribution, must have no effect."""
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    defaults = dict(do_sample=True, repetition_penalty=1.1, top_k=20, top_p=0.5, temperature=0.3, eos_token_id=EOS)
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    model = oracle.load(folder)
    for temperature in 0.6, 1.0, 1.4:
        with tiny_run(shells, folder, tmp_path / str(temperature), f"rollout.temperature={temperature}") as run:
            batch = run.rollout.generate(prompts([5, 6, 5, 6], [7], n=8), Sampling(12, temperature), 1).result()
            first, second = (run.actor.old_log_probs(batch).result()["old_log_probs"].values for _ in range(2))
            rescored = run.rollout.log_probs(batch.only("prompts", "responses")).result()["rollout_log_probs"]
        torch.testing.assert_close(rescored.values, oracle_log_probs(model, batch), rtol=0, atol=1e-4)
        expected = oracle_log_probs(model, batch, temperature)
        torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)
        torch.testing.assert_close(first, expected, rtol=0, atol=1e-4)
        assert torch.equal(first, second)
    logits = model(torch.tensor([[7]])).logits[0, -1]
    assert max(int((logits > logits[row[0]]).sum()) for row in batch["responses"].tolist()[8:]) > 20, "top_k applied"


def test_the_trainer_gets_exactly_the_sampled_ids(shells, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(dict(eos_token_id=[EOS, SECOND_EOS], pad_token_id=EOS)))
    with tiny_run(shells, folder, tmp_path, "rollout={n:256,temperature:5}") as run:
        batch = run.rollout.generate(run.setup.inputs.train.batch([0]).repeat(1024), Sampling(4, 5.0), 1).result()
        batch = batch.join(run.reward.score(batch), run.actor.old_log_probs(batch))
    responses, truncated = batch["responses"].tolist(), batch["truncated"].tolist()

    # Every sampled token is trained, the end token included, and none is added.
    assert batch["response_mask"].values.all()
    torch.testing.assert_close(batch["old_log_probs"].values, batch["rollout_log_probs"].values, rtol=0, atol=1e-4)
    for row, is_cut in zip(responses, truncated, strict=True):
        assert not {EOS, SECOND_EOS} & set(row[:-1])
        assert is_cut == (row[-1] not in (EOS, SECOND_EOS)) and (len(row) == 4 or not is_cut)

    tokenizer = tiny_tokenizer()
    awkward = {
        "ends by either token": {row[-1] for row in responses if len(row) < 4} == {EOS, SECOND_EOS},
        "ends right at the limit": any(len(row) == 4 and row[-1] == EOS for row in responses),
        "is cut off": any(truncated),
        "has padding inside": any(PAD in row[:-1] for row in responses),
        "has an id that the tokenizer lacks": any(max(row) >= len(tokenizer) for row in responses),
    }
    assert all(awkward.values()), awkward


def test_ids_that_would_merge_as_text_stay_apart(shells, tiny, tmp_path):
    tokenizer = tiny_tokenizer()
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    model = oracle.load(tiny("mistral"))
    with torch.no_grad():  # the next token now depends on the last alone: anything -> a -> b -> end
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name else 0.0)
        model.model.embed_tokens.weight[:, 0] = 1
        model.model.embed_tokens.weight[[a, b]] = torch.eye(32)[1:3]
        model.lm_head.weight[[a, b, EOS]] = 10 * torch.eye(32)[:3]
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    with tiny_run(shells, tmp_path / "model", tmp_path) as run:
        batch = run.rollout.generate(run.setup.inputs.train.batch([0]).repeat(1), Sampling(8), 1).result()
        assert run.reward.score(batch).result()["text"] == ["ab"]
    assert batch["responses"].tolist() == [[a, b, EOS]]
    assert len(tokenizer.encode("ab", add_special_tokens=False)) == 1


def test_a_deterministic_sample_depends_on_step_row_and_index_alone(shells, tiny, tmp_path):
    batch = prompts([5, 6], [7, 8, 9], n=4)
    with tiny_run(shells, tiny(), tmp_path) as run:

        def sample(batch, step=1, **how):
            return run.rollout.generate(batch, Sampling(12, **how), step).result()["responses"].tolist()

        whole = sample(batch)
        assert sample(batch.select([6, 1])) == [whole[6], whole[1]]
        assert len({tuple(row) for row in whole + sample(batch, step=2)}) == 16
        assert sample(batch, top_k=5, top_p=0.9) == sample(batch, top_k=5, top_p=0.9) != whole
        greedy = oracle.load(tiny()).generate(torch.tensor([[5, 6]]), max_new_tokens=12, do_sample=False)
        assert sample(batch, temperature=0)[0] == greedy[0, 2:].tolist()


def test_replicas_sample_differently_without_seeds(shells, tiny, tmp_path):
    with tiny_run(shells, tiny(), tmp_path, "rollout.deterministic=false", "trainer.n_gpus_per_node=2") as run:
        batch = run.rollout.generate(prompts([5, 6], n=8), Sampling(12), 1).result()
        assert len(run.rollout.generate(prompts([5]), Sampling(12), 1).result()) == 1  # one replica gets no rows
        rescored = run.rollout.log_probs(batch.select([3])).result()["rollout_log_probs"]
    torch.testing.assert_close(rescored.values, batch["rollout_log_probs"].rows()[3])
    assert len({tuple(row) for row in batch["responses"].tolist()}) == 8
    torch.testing.assert_close(batch["rollout_log_probs"].values, oracle_log_probs(oracle.load(tiny()), batch))


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="linear", factor=4.0),
        dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
        dict(rope_type="yarn", factor=8.0),
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_beyond_the_original_context(shells, tiny, tmp_path, rope):
    original = {} if rope["rope_type"] == "linear" else dict(original_max_position_embeddings=16)
    folder = tiny(rope_parameters=rope | original | dict(rope_theta=100.0))
    with tiny_run(shells, folder, tmp_path, "data.max_response_length=48") as run:
        batch = run.rollout.generate(prompts([5, 6], n=2), Sampling(48), 1).result()
    assert max(batch["responses"].lengths) > 32
    expected = oracle_log_probs(oracle.load(folder), batch)
    torch.testing.assert_close(batch["rollout_log_probs"].values, expected, rtol=0, atol=1e-4)

"""Context parallelism and pipelines that are written out change no result."""

from functools import partial

import pytest
import torch

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.losses import policy_loss, value_loss
from megaflow.algorithms.supervised import dpo_loss
from megaflow.algorithms.surrogates import gspo
from megaflow.config.schema.algorithm import DPOConfig
from megaflow.config.schema.roles import ActorConfig, CriticConfig
from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.families.support import RECOMPUTE, TREES, on_trees
from tests.support.models import OTHER_FAMILIES
from tests.support.ranks import run_ranks
from tests.support.runs import megatron, train
from tests.training.harness import (
    OPTIM,
    THREE_BATCHES,
    Case,
    assert_equals_oracle,
    assert_tensors_match,
    ragged_batch,
    three_oracle_steps,
    train_engine,
    whole_gradients,
)
from tests.training.support import train_and_save

slow = partial(pytest.param, marks=pytest.mark.slow)
IN_CI = ("qwen3_5", "gpt_oss")


@pytest.mark.parametrize(
    "case",
    [
        Case(cp=4, max_tokens=24),  # its 2 KV heads are repeated
        *(Case(family, cp=2) for family in IN_CI),
        *(slow(Case(family, cp=2)) for family in OTHER_FAMILIES if family not in IN_CI),
        slow(Case("qwen2", tp=2, cp=2, pp=2, transformer=RECOMPUTE)),
        slow(Case("qwen2", tp=4, cp=2)),
        slow(Case("qwen3", tp=2, cp=2, megatron=dict(sequence_parallel=False))),
        slow(Case("qwen3_moe", cp=2, dp=2, ep=4)),
        slow(Case("qwen3_5_moe", tp=2, cp=2, ep=2, transformer=RECOMPUTE)),
        slow(Case("deepseek_v3", tp=2, cp=2, ep=4)),
        slow(Case(cp=2, pp=2, vpp=2)),
    ],
    ids=str,
)
def test_three_steps_on_trees_equal_transformers(tiny, case):
    folder = tiny(case.family)
    assert_equals_oracle(train_engine(folder, case, TREES), on_trees(folder))


def _with_columns(batch):
    generator = torch.Generator().manual_seed(0)
    mask = batch["response_mask"]
    columns = "old_log_probs", "ref_log_probs", "values", "returns"
    noise = {name: torch.randn(len(mask.values), generator=generator) / 5 for name in columns}
    return batch.join(**{name: mask.like(values - 4.6 * ("log" in name)) for name, values in noise.items()})


def _each_loss(model, case):
    """In the second batch, only the last rank holds a trained token. Its sequence is over one rank's budget."""
    engine = Engine(model, case.config, case.dtype, OPTIM)
    if model.spec.head == "value":
        for chunk in (chunk for chunk in engine.chunks if hasattr(chunk, "value_head")):
            chunk.value_head.weight.data.copy_(torch.linspace(-0.15, 0.15, model.spec.hidden))
    results = []
    for groups in [(5, (3, 20)), (9, (2, 9, 4, 7))], [(58, (2, 3))]:
        batch = _with_columns(ragged_batch(0, groups))
        tokens = Aggregation.over(batch["response_mask"])
        sequences = Aggregation.over(batch["response_mask"], "seq-mean-token-mean")
        pairs = batch.join(is_chosen=torch.arange(len(batch)) % 2 == 0)
        losses = [
            (batch, partial(policy_loss, config=ActorConfig(entropy_coeff=0.1), aggregate=tokens)),
            (batch, partial(policy_loss, config=ActorConfig(), aggregate=sequences, surrogate=gspo)),
            (pairs, partial(dpo_loss, config=DPOConfig(), aggregate=tokens)),
        ]
        if model.spec.head == "value":
            losses = [(batch, partial(value_loss, config=CriticConfig(), aggregate=sequences))]
        for rows, loss in losses:
            results.append((engine.backward(rows, loss, case.limits), whole_gradients(engine)))
    return results


@pytest.mark.parametrize("head", ["language", slow("value")])
@pytest.mark.parametrize(
    "case",
    [slow(Case(cp=2, max_tokens=32)), Case(cp=4, max_tokens=16), slow(Case(tp=2, cp=2, pp=2, max_tokens=32))],
    ids=str,
)
def test_losses_over_whole_sequences_equal_one_ranks(tiny, case, head):
    model = Model.find(str(tiny()), head)
    [alone] = run_ranks(1, _each_loss, model, Case(max_tokens=64))
    ranks = run_ranks(case.world, _each_loss, model, case)
    for number, (shares, gradients) in enumerate(alone):
        assert ranks[-1][number][0] == pytest.approx(shares, abs=1e-5)
        expected = {}
        for name, axis, _, piece in sorted(gradients, key=lambda held: held[2]):
            expected[name] = torch.cat([expected[name], piece], axis) if name in expected else piece
        assert all(gradient.any() for gradient in expected.values())
        assert_tensors_match([rank[number][1] for rank in ranks], expected, 1e-5)


@pytest.mark.slow
def test_a_checkpoint_crosses_cp_sizes(tiny, tmp_path):
    train_and_save(tiny(), Case(cp=2, dp=2), THREE_BATCHES[:2], tmp_path)
    for case in Case(), Case(cp=4):
        ranks = train_and_save(tmp_path, case, THREE_BATCHES[2:])
        assert_tensors_match(ranks, three_oracle_steps(tiny())["parameters"], 1e-5)


@pytest.mark.slow
def test_grpo_syncs_from_cp(shells, tiny, tmp_path):
    keys = [
        "actor={megatron:{context_parallel_size:2},ppo_max_token_len_per_gpu:16}",
        "placement.pools={actor:2,rollout:1}",
    ]
    rows = train(shells, tiny(), tmp_path, *keys)
    assert all(row["training/rollout_logprob_gap"] < 1e-4 and row["actor/grad_norm"] > 0 for row in rows)


@pytest.mark.slow
def test_ppo_with_sequences_over_the_budget_syncs_and_resumes_without_cp(shells, tiny, tmp_path):
    ppo = ["algorithm.adv_estimator=gae", "actor.use_kl_loss=true"]
    with_cp = ["actor.ulysses_sequence_parallel_size=2", "critic.megatron.context_parallel_size=2"]
    expected = train(shells, tiny(), tmp_path / "plain", *ppo)
    train(shells, tiny(), tmp_path, *ppo, *with_cp, "actor.ppo_max_token_len_per_gpu=16", "trainer.stop_after_step=2")
    rows = train(shells, tiny(), tmp_path, *ppo, megatron("actor"))
    for name in "actor/grad_norm", "actor/kl_loss", "critic/grad_norm", "critic/vf_loss":
        assert [row[name] for row in rows] == pytest.approx([row[name] for row in expected], rel=1e-3, abs=1e-6)
    assert all(row["training/rollout_logprob_gap"] < 1e-4 for row in rows)


@pytest.mark.parametrize(
    ("pp", "layout"),
    [(2, "E|t|(t)*2|t,m,L"), slow(2, "Et*3|tL"), slow(3, "Et|ttt|L"), slow(2, "E|ttttL")],
)
def test_a_pipeline_that_is_written_out_trains_and_saves(tiny, tmp_path, pp, layout):
    case = Case("qwen3", pp=pp, transformer=dict(pipeline_model_parallel_layout=layout) | RECOMPUTE)
    train_and_save(tiny("qwen3"), case, THREE_BATCHES[:2], tmp_path)
    ranks = train_and_save(tmp_path, Case(), THREE_BATCHES[2:])
    assert_tensors_match(ranks, three_oracle_steps(tiny("qwen3"))["parameters"], 1e-5)

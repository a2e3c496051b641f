"""Two updates, a save, and the third update at another layout, against three unbroken ones in transformers."""

import threading
from dataclasses import replace

import pytest
import torch

from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support.ranks import run_ranks
from tests.training.harness import (
    OPTIM,
    TEMPERATURE,
    THREE_BATCHES,
    Case,
    assert_tensors_match,
    loss_for,
    own_rows,
    three_oracle_steps,
)
from tests.training.support import OFFLOAD, train_and_save

PLAIN = dict(use_distributed_optimizer=False)


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (Case("qwen2", tp=2), [Case(pp=2), Case(dp=2), Case(tp=4)]),
        pytest.param(
            Case("llama", tp=2, pp=2, dp=2),
            [Case(), Case(dp=3), Case(pp=2, vpp=2, dp=2, megatron=PLAIN)],
            marks=pytest.mark.slow,
        ),
        (Case("qwen3", dp=2, pp=2, vpp=2, megatron=PLAIN), [Case(tp=2, dp=2, megatron=OFFLOAD)]),
        (Case("qwen3_moe", dp=4, ep=2), [Case(), Case(tp=2, dp=2, ep=4)]),
        pytest.param(Case("mixtral", tp=2), [Case(dp=2, pp=2, ep=2)], marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else "",
)
def test_the_next_update_is_the_same_at_any_layout(tiny, tmp_path, saved, resumed):
    train_and_save(tiny(saved.family), saved, THREE_BATCHES[:2], tmp_path)
    for case in resumed:
        ranks = train_and_save(tmp_path, case, THREE_BATCHES[2:])
        assert_tensors_match(ranks, three_oracle_steps(tiny(saved.family))["parameters"], 1e-5)


def _train_during_the_write(model, case, target):
    engine = Engine(model, case.config, case.dtype, OPTIM)
    has_trained = threading.Event()
    write = engine.writer._write
    engine.writer._write = lambda *arguments: has_trained.wait() and write(*arguments)
    for step, batch in enumerate(THREE_BATCHES):
        if step == 2:
            engine.begin_save(target)
        engine.train(batch.select(own_rows(engine, batch)), loss_for(batch), case.limits, OPTIM.lr, TEMPERATURE)
    engine.reside(weights=False, state=False)
    has_trained.set()
    engine.writer.finish()


def test_a_checkpoint_holds_the_state_from_when_its_save_began(tiny, tmp_path):
    case = Case("qwen3_moe", dp=2, ep=2, megatron=OFFLOAD)
    run_ranks(case.world, _train_during_the_write, Model.find(str(tiny(case.family))), case, tmp_path)
    ranks = train_and_save(tmp_path, Case(), THREE_BATCHES[2:])
    assert_tensors_match(ranks, three_oracle_steps(tiny(case.family))["parameters"], 1e-5)


def _fail_on_the_second_rank(model, target):
    engine = Engine(model, Case().config, torch.float32, OPTIM)
    (target / "dist_ckpt/__1_0.distcp").mkdir(parents=True, exist_ok=True)  # in the place of its file
    with pytest.raises(OSError, match=r"rank 1 could not write to .*Is a directory"):
        engine.begin_save(target)
        engine.writer.finish()


def test_one_rank_that_cannot_write_fails_all_and_nothing_is_published(tiny, tmp_path):
    run_ranks(2, _fail_on_the_second_rank, Model.find(str(tiny())), tmp_path)
    assert not (tmp_path / "megaflow.json").exists()


@pytest.mark.parametrize("stop", [pytest.param(0, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize("case", [Case(), Case(dp=2, pp=2, megatron=OFFLOAD)], ids=str)
def test_bfloat16_resumes_bit_for_bit_with_its_master_weights(tiny, tmp_path, case, stop):
    case = replace(case, dtype=torch.bfloat16)
    train_and_save(tiny(), case, THREE_BATCHES[:stop], tmp_path)
    unbroken, resumed = (
        train_and_save(tiny(), case, THREE_BATCHES),
        train_and_save(tmp_path, case, THREE_BATCHES[stop:]),
    )
    assert all(
        torch.equal(one[3], other[3])
        for ranks in zip(unbroken, resumed, strict=True)
        for one, other in zip(*ranks, strict=True)
    )

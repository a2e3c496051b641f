"""Samples that begin alike, whose common tokens reach the head once."""

import pytest
import torch

from megaflow.engines.megatron.heads import Repeats
from megaflow.engines.megatron.packing import Pack
from tests.training.harness import Case, assert_equals_oracle, ragged_batch, train_engine, train_oracle
from tests.training.support import alike_samples

CPU = torch.device("cpu")


def test_a_repeat_has_the_same_context_label_and_temperature():
    pack = Pack.of(alike_samples(), True, 1)
    temperatures = torch.ones(15)
    repeats = Repeats.of(pack, temperatures, CPU)
    assert repeats.distinct[repeats.kinds].tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 8, 9, 0, 11, 12, 13, 14]
    temperatures[3:6] = 0.7
    repeats = Repeats.of(pack, temperatures, CPU)
    assert repeats.distinct[repeats.kinds].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 8, 9, 0, 11, 12, 13, 14]


def test_long_responses_that_differ_are_left_as_they_are():
    pack = Pack.of(ragged_batch(0, [(5, (90, 90, 90))]), True, 1)
    assert Repeats.of(pack, torch.ones(len(pack.labels)), CPU) is None


# In this mode, the tied embedding's gradient comes through autograd, beside the head's that does not.
DETERMINISTIC = Case(megatron=dict(full_determinism=True))


@pytest.mark.parametrize("case", [Case(), Case(tp=2, cp=2), DETERMINISTIC], ids=str)
def test_each_repeat_still_adds_its_own_gradient(tiny, case):
    batches = [alike_samples()]
    assert_equals_oracle(train_engine(tiny(), case, batches), train_oracle(tiny(), batches))

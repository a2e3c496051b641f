"""The step's guard on the gap between the sampler's log-probs and the trainer's."""

import pytest
import torch

from megaflow.algorithms.gap import COMPARED_RESPONSES, LOGPROB_GAP, OUTLYING_RESPONSES, old_policy_gap
from megaflow.batch import Batch, Ragged
from megaflow.tracking.symptoms import gap_fault

pytestmark = pytest.mark.quick

LIMIT = 0.15


def measured(gaps, mask=None):
    lengths = [gaps.shape[1]] * len(gaps)
    mask = torch.ones_like(gaps, dtype=torch.bool) if mask is None else mask
    columns = dict(response_mask=mask, old_log_probs=gaps - 9, rollout_log_probs=torch.full_like(gaps, -9))
    return old_policy_gap(Batch(**{name: Ragged(each.flatten(), lengths) for name, each in columns.items()}), LIMIT)


def rounding(rows, tokens, mean=0.02):
    return torch.randn(rows, tokens, generator=torch.Generator().manual_seed(0)) * mean * 1.25


@pytest.mark.parametrize("rows", [4, 8, 256])
@pytest.mark.parametrize(("position", "size"), [("first", 0.4), ("last", 1), ("anywhere", 1), ("anywhere", -5)])
def test_a_fault_in_one_token_of_each_response_stops_the_run(rows, position, size):
    gaps = rounding(rows, 500)
    places = dict(first=0, last=-1, anywhere=torch.arange(rows) * 37 % 500)
    gaps[torch.arange(rows), places[position]] += size
    metrics = measured(gaps)
    assert metrics[LOGPROB_GAP] < LIMIT / 4
    assert f"at a token in {rows} of {rows} responses" in gap_fault(metrics, LIMIT, are_saved=False)


@pytest.mark.parametrize("tokens", [16, 1000, 16000])
def test_rounding_with_a_heavy_tail_passes_at_any_length(tokens):
    """Experts that are chosen differently give such a tail: most long responses have a token that is off by over 1."""
    torch.manual_seed(0)
    gaps = torch.distributions.StudentT(2.0).sample((64, tokens)) * 0.03
    assert tokens < 1000 or (gaps.abs().amax(1) > 1).float().mean() > 0.5
    assert gap_fault(measured(gaps), LIMIT, are_saved=False) is None


def test_only_trained_tokens_count():
    gaps = torch.tensor([[9, 0.4, 0, 0], [9, 0, 0.4, 0], [9, 9, 9, 9]])
    metrics = measured(gaps, gaps < 9)
    assert (metrics[OUTLYING_RESPONSES], metrics[COMPARED_RESPONSES]) == (1, 2)

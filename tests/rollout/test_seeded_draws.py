"""The seeded sampler of a CPU, beside the probabilities that it is given."""

import pytest
import torch

from megaflow.cpu.sampling import sample_with_seed

VOCABULARY = 1300
CHANCES = {0: 0.1, 7: 0.02, 511: 0.18, 512: 0.25, 519: 0.05, 1031: 0.3, VOCABULARY - 1: 0.1}
DRAWS = 8000


def probabilities_of(chances, rows):
    probabilities = torch.zeros(rows, VOCABULARY)
    probabilities[:, list(chances)] = torch.tensor(list(chances.values()))
    return probabilities


@pytest.mark.parametrize("varying", ["seeds", "positions"])
@pytest.mark.parametrize("total", [1, 0.3])  # top-k and top-p leave less than 1
def test_each_token_is_drawn_as_often_as_it_is_likely(varying, total):
    keys = dict.fromkeys(["seeds", "positions"], torch.full((DRAWS,), 3)) | {varying: torch.arange(DRAWS)}
    probabilities = probabilities_of({token: total * chance for token, chance in CHANCES.items()}, DRAWS)
    tokens, counts = sample_with_seed(probabilities, **keys).unique(return_counts=True)
    assert tokens.tolist() == list(CHANCES)
    expected = DRAWS * torch.tensor(list(CHANCES.values()))
    assert ((counts - expected).square() / expected).sum() < 22.5  # chi-squared of 6 degrees, at 0.001


def test_a_draw_depends_neither_on_other_rows_nor_on_rounding():
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(500, VOCABULARY, generator=generator).softmax(1)
    seeds = torch.arange(500)
    positions = seeds % 7
    drawn = sample_with_seed(probabilities, seeds, positions)
    rounded = probabilities * (1 + 1e-5 * torch.randn(probabilities.shape, generator=generator))
    some = torch.randperm(500, generator=generator)[:300]
    assert torch.equal(sample_with_seed(rounded[some], seeds[some], positions[some]), drawn[some])
    assert len(drawn.unique()) > 300

"""The seeded sampler of a CPU, beside the probabilities that it is given."""

import pytest
import torch

from megaflow.engines.sglang.cpu.hooks import sample_with_seed
from megaflow.engines.sglang.draw import BLOCK, plain_draw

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
    tokens, counts = sample_with_seed(probabilities.log(), **keys).unique(return_counts=True)
    assert tokens.tolist() == list(CHANCES)
    expected = DRAWS * torch.tensor(list(CHANCES.values()))
    assert ((counts - expected).square() / expected).sum() < 22.5  # chi-squared of 6 degrees, at 0.001


def test_a_draw_depends_neither_on_other_rows_nor_on_rounding():
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(500, VOCABULARY, generator=generator).softmax(1)
    seeds = torch.arange(500)
    positions = seeds % 7
    drawn = sample_with_seed(probabilities.log(), seeds, positions)
    rounded = probabilities * (1 + 1e-5 * torch.randn(probabilities.shape, generator=generator))
    some = torch.randperm(500, generator=generator)[:300]
    assert torch.equal(sample_with_seed(rounded[some].log(), seeds[some], positions[some]), drawn[some])
    assert len(drawn.unique()) > 300


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_the_gpu_samplers_twin_follows_the_softmax_within_blocks_and_across_them(varied):
    rows = 6000
    tokens = torch.tensor([0, 1, 7, BLOCK - 1, BLOCK, 2 * BLOCK + 4])
    probabilities = torch.tensor([0.3, 0.02, 0.1, 0.18, 0.15, 0.25])
    logits = torch.full((2 * BLOCK + 5,), -torch.inf).index_put((tokens,), 0.7 * probabilities.log() + 9)
    keys = {"seeds": torch.full((rows,), 5), "positions": torch.full((rows,), 3)} | {varied: torch.arange(rows)}
    chosen, _ = plain_draw(logits.expand(rows, -1), torch.full((rows,), 0.7), **keys)
    counts = (chosen[:, None] == tokens).sum(0)
    assert counts.sum() == rows
    assert ((counts - rows * probabilities) ** 2 / (rows * probabilities)).sum() < 20.5  # chi-squared, at p = 0.001

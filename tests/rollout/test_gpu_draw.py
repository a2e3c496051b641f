"""The fused sampler's kernels, against the softmax in fp64 and against their plain twin."""

import math

import pytest
import torch

from megaflow.engines.sglang.draw import BLOCK, draw, plain_draw
from megaflow.errors import RunError

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def drawn(logits, temperatures, seeds, positions, padding=0):
    padded = torch.nn.functional.pad(logits, (0, padding), value=1e4).cuda()
    rows = (each.cuda() for each in (temperatures, seeds, positions))
    return [each.cpu() for each in draw(padded[:, : logits.shape[1]], *rows)]


def random_rows(rows, vocab):
    torch.manual_seed(0)
    seeds = torch.randint(2**63 - 1, (rows,))
    return 4 * torch.randn(rows, vocab), 0.3 + torch.rand(rows), seeds, torch.randint(10**6, (rows,))


@pytest.mark.parametrize(("vocab", "padding"), [(7, 0), (BLOCK, 0), (3 * BLOCK + 5, 59)])
def test_the_kernels_draw_the_twins_tokens_with_the_softmaxs_log_probs(vocab, padding):
    logits, temperatures, seeds, positions = random_rows(13, vocab)
    logits[0, : vocab - 2] = -torch.inf
    logits[1] += 50
    tokens, log_probs = drawn(logits, temperatures, seeds, positions, padding)
    assert tokens.tolist() == plain_draw(logits, temperatures, seeds, positions)[0].tolist()
    expected = (logits.double() / temperatures[:, None]).log_softmax(1)[torch.arange(13), tokens]
    torch.testing.assert_close(log_probs, expected.float(), rtol=0, atol=2e-5)


def test_a_rows_draw_does_not_depend_on_its_batch():
    rows = random_rows(7, BLOCK + 9)
    alone = drawn(*(each[5:6] for each in rows))
    assert [each.item() for each in alone] == [each[5].item() for each in drawn(*rows)]


def test_logits_that_are_not_numbers_give_a_token_and_show_in_its_log_prob():
    logits, *rest = random_rows(3, BLOCK + 9)
    logits[0] = torch.nan
    logits[1, BLOCK + 2] = torch.nan
    tokens, log_probs = drawn(logits, *rest)
    assert all(0 <= token < BLOCK + 9 for token in tokens.tolist())
    assert list(map(math.isnan, log_probs.tolist())) == [True, True, False]


def test_the_check_at_start_up_refuses_kernels_that_ignore_the_temperature(monkeypatch):
    from megaflow.engines.sglang import sampler

    like = torch.empty(1, BLOCK + 9, device="cuda")
    sampler.check_draw(like)
    monkeypatch.setattr(sampler, "draw", lambda logits, heat, *rest: draw(logits, heat * 0 + 1, *rest))
    with pytest.raises(RunError, match=r"the sampling kernel on .* draws other tokens or log-probs"):
        sampler.check_draw(like)

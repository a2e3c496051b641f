"""`full_determinism`. The null GPU always repeats itself, so there it shows only that no operator refuses the mode."""

from dataclasses import replace

import pytest
import torch

from megaflow.engines.megatron.engine import Engine
from megaflow.models.hub import Model
from tests.support.ranks import run_ranks
from tests.training.harness import OPTIM, Case, loss_for, ragged_batch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
PLAIN = Case(dtype=torch.bfloat16, max_tokens=512)
REPEATABLE = replace(PLAIN, megatron=dict(full_determinism=True))
SHORT_ROWS = [(5, (1, 3, 8))]
# FlashAttention adds up a query's gradient over blocks of 128 keys, and the order matters from three blocks on.
LONG_ROWS = [(5, (1, 3, 8, 300))]


def _gradients(model, cases, rows):
    """Return each case's gradients, and whether PyTorch was in its deterministic mode for them."""
    batch = ragged_batch(0, rows)
    results = []
    for case in cases:
        engine = Engine(model, case.config, case.dtype, OPTIM)
        engine.backward(batch, loss_for(batch), case.limits)
        gradients = torch.cat([parameter.main_grad.flatten().cpu() for parameter in engine.chunks[0].parameters()])
        engine.optimizer.step(OPTIM.lr)
        results.append((gradients, torch.are_deterministic_algorithms_enabled()))
        engine.close()
    return results


@pytest.mark.parametrize(
    ("family", "rows"),
    [
        ("qwen3_moe", SHORT_ROWS),
        ("llama", LONG_ROWS),
        ("qwen3_next", SHORT_ROWS),
        ("deepseek_v3", SHORT_ROWS),
        ("gpt_oss", SHORT_ROWS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_full_determinism_repeats_a_gradient_bit_for_bit(tiny, family, rows):
    model = Model.find(str(tiny(family, max_position_embeddings=512)))
    [results] = run_ranks(1, _gradients, model, [REPEATABLE, REPEATABLE, PLAIN], rows, timeout=300)
    (first, second, plain), modes = zip(*results, strict=True)
    assert modes == (True, True, False)
    assert torch.equal(first, second)
    assert (first - plain).norm() < 0.02 * plain.norm()

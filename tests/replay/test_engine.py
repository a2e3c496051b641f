"""The engine on routes that its routers would not choose, against transformers on the same routes."""

import pytest

from megaflow.batch import ROUTES
from megaflow.engines.megatron.packing import Pack
from megaflow.packing.balance import PackLimits, pack
from tests.replay.harness import assert_routes_are_replayed_and_recorded
from tests.replay.support import rows_with_routes
from tests.training.harness import (
    FIRST_LAYER_AGAIN,
    Case,
)

FULL = dict(recompute_granularity="full")
MOE_ONLY = dict(
    megatron=dict(transformer_kwargs=dict(recompute_modules=["moe"])),
    transformer=dict(recompute_granularity="selective"),
)
CASES = [Case("qwen3_moe", tp=2, pp=2, transformer=FULL), Case("deepseek_v3", dp=2, ep=2)]
CASES += [Case("qwen3_moe", transformer=FIRST_LAYER_AGAIN)]
SLOW_CASES = [
    Case("qwen3_moe"),
    Case("qwen3_moe", share=False),
    Case("qwen3_moe", tp=2),
    Case("qwen3_moe", tp=2, cp=2, ep=2),
    Case("qwen3_moe", dp=2, ep=2),
    Case("deepseek_v3", tp=2),
    Case("glm4_moe", pp=2, transformer=FULL),  # its first stage has no experts
    Case("qwen3_5_moe_text", tp=2),
    Case("gpt_oss", dp=2, ep=2),
    Case("qwen3_moe", pp=2, transformer=FULL),
    Case("qwen3_moe", pp=2, vpp=2, transformer=FULL),
    Case("qwen3_moe", tp=2, ep=2, **MOE_ONLY),
    Case("qwen3_moe", dp=2, ep=2, max_tokens=512, transformer=FULL),
]


def test_rows_share_a_token_only_while_its_routes_agree():
    first = [0] * 9
    second = [0] * 3 + [1] + [0] * 5
    batch = rows_with_routes(first, second, first, [], second)
    packed = Pack.of(batch, True, 1)
    assert [len(set(packed.paths[0]) & set(path)) for path in packed.paths] == [9, 3, 9, 0, 3]
    assert len(packed.tokens) == 9 + 6 + 9
    assert len(pack(batch.without(ROUTES), PackLimits(16))) == 1
    assert all(len(Pack.of(rows, True, 1).tokens) <= 16 for rows in batch.split(pack(batch, PackLimits(16))))


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)], ids=str
)
def test_gradients_are_those_on_the_given_routes_and_recorded_routes_are_the_routers(tiny, case):
    assert_routes_are_replayed_and_recorded(tiny, case)

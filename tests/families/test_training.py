"""Each family trains as in transformers: log-probs, gradients and parameters after 3 steps, on prefix trees."""

import pytest

from tests.families.support import RECOMPUTE, TREES, on_trees
from tests.support.models import OTHER_FAMILIES
from tests.training.harness import Case, assert_equals_oracle, ragged_batch, train_engine, train_oracle

LAYOUTS = {
    "one rank": dict(),
    "TP2": dict(tp=2),
    "PP2": dict(pp=2, transformer=RECOMPUTE),
    "EP2": dict(dp=2, ep=2),
    "all": dict(tp=2, pp=2, vpp=2, ep=2),
}
DENSE = ("qwen3_5", "qwen3_5_text", "gemma3", "gemma3_text")
IN_CI = {"qwen3_5": "PP2", "kimi_k2": "EP2", "glm4_moe_lite": "PP2", "gemma3": "one rank", "qwen3_5_text": "one rank"}


def cases():
    for family in OTHER_FAMILIES:
        for name, layout in LAYOUTS.items():
            case = Case(family, max_tokens=96, **layout | (dict(ep=1) if family in DENSE else {}))
            marks = [] if name == IN_CI.get(family, "TP2") else [pytest.mark.slow]
            yield pytest.param(case, id=f"{family}, {name}", marks=marks)


@pytest.mark.parametrize("case", list(cases()))
def test_three_steps_on_trees_equal_transformers(tiny, case):
    folder = tiny(case.family)
    assert_equals_oracle(train_engine(folder, case, TREES), on_trees(folder))


@pytest.mark.parametrize(
    "case",
    [
        Case("qwen3_5_text", tp=2, max_tokens=512, megatron=dict(sequence_parallel=False)),
        pytest.param(Case("qwen3_5", tp=4, max_tokens=512), marks=pytest.mark.slow),
        pytest.param(
            Case("gemma3_text", tp=2, max_tokens=512, megatron=dict(sequence_parallel=False)), marks=pytest.mark.slow
        ),
        pytest.param(
            Case("gpt_oss", max_tokens=512, transformer=dict(recompute_granularity="selective")), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_long_prompts_hand_their_state_and_their_windows_on(tiny, case):
    """The prompt and a response are longer than a chunk of the delta rule, and than many windows."""
    folder = tiny(case.family, max_position_embeddings=256)
    batches = [ragged_batch(0, [(70, (1, 67, 9)), (1, (3, 2))])]
    assert_equals_oracle(train_engine(folder, case, batches), train_oracle(folder, batches))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", dict(sliding_window=5)),
        ("qwen2", dict(use_sliding_window=True, sliding_window=2, max_window_layers=2)),
        pytest.param("qwen3_moe", dict(use_sliding_window=True, sliding_window=7), marks=pytest.mark.slow),
        pytest.param("mixtral", dict(sliding_window=1), marks=pytest.mark.slow),
        pytest.param("llama", dict(sliding_window=5), marks=pytest.mark.slow),  # transformers ignores it
    ],
)
def test_llama_like_families_have_their_windows(tiny, family, settings):
    folder = tiny(family, **settings)
    assert_equals_oracle(train_engine(folder, Case(family, max_tokens=96), TREES[:1]), train_oracle(folder, TREES[:1]))

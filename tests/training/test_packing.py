"""A pack against the definition of a prefix tree."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaflow.batch import Batch, Ragged
from megaflow.engines.megatron.packing import Pack
from tests.support.trees import read_tokens, tree_size

# So few kinds of token make duplicates, rows that extend others, and forks at every depth. 256 sorts before 1 as bytes.
TOKENS = st.sampled_from([0, 1, 256])
ROWS = st.lists(st.tuples(st.lists(TOKENS, min_size=1, max_size=5), st.lists(TOKENS, max_size=6)), max_size=12)


def batch_of(rows):
    responses = Ragged.of([response for _, response in rows])
    mask = responses.like(torch.arange(len(responses.values)) % 4 != 3)
    return Batch(prompts=Ragged.of([prompt for prompt, _ in rows]), responses=responses, response_mask=mask)


def contexts(pack):
    """Return what each token of the pack attends to, itself included."""
    tokens = pack.tokens.numpy()
    return [
        tuple(tokens[segment.path[: end + 1]])
        for segment in pack.segments
        for end in range(segment.prefix_length, len(segment.path))
    ]


@given(ROWS, st.booleans(), st.sampled_from([1, 4]))
def test_each_trained_token_is_predicted_from_its_own_context(rows, share, multiple):
    batch = batch_of(rows)
    pack = Pack.of(batch, share, multiple)
    seen = contexts(pack)
    wanted = [(*prompt, *response[: end + 1]) for prompt, response in rows for end in range(len(response))]
    predicted = zip(pack.predictors.tolist(), pack.labels.tolist(), strict=True)
    assert [(*seen[predictor], label) for predictor, label in predicted] == [wanted[at] for at in pack.places]
    assert len(pack.places) == batch["response_mask"].values.sum()
    assert pack.positions.tolist() == [len(context) - 1 for context in seen]
    assert len(pack.tokens) == len(seen) and len(seen) % multiple == 0


@given(ROWS.filter(bool), st.booleans())
def test_each_prefix_is_computed_once_and_no_key_is_read_for_nothing(rows, share):
    batch = batch_of(rows)
    pack = Pack.of(batch, share, 1)
    assert len(pack.tokens) == pack.work.tokens == tree_size(batch, share)
    assert pack.work.attended == sum(len(context) - 0.5 for context in contexts(pack))
    assert sum(len(segment.path) for segment in pack.segments) <= sum(map(len, read_tokens(batch)))


def test_calls_that_each_extend_the_last_are_one_segment():
    history = list(range(40))
    pack = Pack.of(batch_of([(history[:end], history[end : end + 5]) for end in (25, 5, 35, 15)]), True, 1)
    assert pack.tokens.tolist() == history[:-1] and len(pack.segments) == 1


def test_a_trained_token_with_nothing_before_it_is_refused():
    with pytest.raises(ValueError, match="empty prompt"):
        Pack.of(batch_of([([1], [2, 3]), ([], [4, 5])]), True, 1)

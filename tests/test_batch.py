import pickle
from concurrent.futures import Future

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaflow.batch import Batch, Ragged

pytestmark = pytest.mark.quick


def batch_of(rows):
    return Batch(tokens=Ragged.of(rows), number=torch.arange(len(rows)), name=[str(row) for row in rows])


@given(st.lists(st.tuples(st.lists(st.integers(0, 99), max_size=5), st.integers(0, 3)), min_size=1), st.randoms())
def test_merge_undoes_split(dealt, random):
    rows = [tokens for tokens, _ in dealt]
    parts = [[row for row, (_, part) in enumerate(dealt) if part == index] for index in range(4)]
    for part in parts:
        random.shuffle(part)
    pieces = batch_of(rows).split(parts)
    assert [piece["tokens"].tolist() for piece in pieces] == [[rows[row] for row in part] for part in parts]
    merged = Batch.merge(pieces, parts)
    assert merged["tokens"].tolist() == rows
    assert merged["number"].tolist() == list(range(len(rows)))
    assert merged["name"] == [str(row) for row in rows]


def test_ragged_arithmetic():
    ragged = Ragged.of([[1, 2], [], [3]], torch.float32)
    assert ragged.sum().tolist() == [3, 0, 3]
    assert ragged.spread(torch.tensor([7, 8, 9])).tolist() == [7, 7, 9]
    assert ragged.padded().tolist() == [[1, 2], [0, 0], [3, 0]]
    assert ragged.unpadded(ragged.padded() + 1).tolist() == [[2, 3], [], [4]]


def test_repeat_numbers_groups_and_samples():
    repeated = batch_of([[1], [2, 3]]).repeat(2)
    assert repeated["tokens"].tolist() == [[1], [1], [2, 3], [2, 3]]
    assert (repeated["group"].tolist(), repeated["sample"].tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])


def test_join_waits_for_futures_and_refuses_other_lengths():
    future = Future()
    future.set_result(Batch(late=[1]))
    assert batch_of([[1]]).join(future, None)["late"] == [1]
    with pytest.raises(ValueError, match="number of rows"):
        batch_of([[1]]).join(late=[1, 2])


def test_a_part_pickles_at_its_own_size():
    assert len(pickle.dumps(batch_of([[1] * 100] * 1000).select([3]))) < 3000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.float64])
def test_a_column_of_any_dtype_survives_pickling(dtype):
    matrix = torch.arange(12.0).view(4, 3).to(dtype)
    batch = Batch(by_row=matrix.T, by_token=Ragged(matrix[:, 1], [0, 1, 3]))
    copy = pickle.loads(pickle.dumps(batch))
    assert copy["by_row"].dtype == copy["by_token"].values.dtype == dtype
    assert copy["by_row"].tolist() == matrix.T.tolist() and copy["by_token"].tolist() == batch["by_token"].tolist()


def test_concatenating_never_drops_a_column():
    plain = Batch(score=torch.zeros(2))
    with pytest.raises(ValueError, match=r"only some of the batches have the column.* text"):
        Batch.concatenate([plain, plain.join(text=["a", "b"])])
    assert len(Batch.concatenate([Batch(), plain, plain])) == 4

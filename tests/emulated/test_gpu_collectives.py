"""NCCL's operations, through PyTorch, against their definitions. These hold on real GPUs as on null ones."""

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
WORLD = 3
REDUCTIONS = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}


def data_of(rank):
    """Whole numbers so small that bf16 holds their sums and products exactly."""
    return torch.randint(-5, 6, (WORLD, 4), generator=torch.Generator().manual_seed(rank))


def _check_reductions(rank, own, everyone):
    for name, definition in REDUCTIONS.items():
        expected = definition(everyone, 0).to(own)
        whole = own.clone()
        dist.all_reduce(whole, getattr(dist.ReduceOp, name))
        assert torch.equal(whole, expected), name
        part = own.new_empty(4)
        dist.reduce_scatter_tensor(part, own.flatten(), getattr(dist.ReduceOp, name))
        assert torch.equal(part, expected[rank]), name
    at_root = own.clone()
    dist.reduce(at_root, 1)
    assert torch.equal(at_root, everyone.sum(0).to(own) if rank == 1 else own)
    if own.is_floating_point():
        mean = own * WORLD
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        torch.testing.assert_close(mean, everyone.sum(0).to(own))
    if own.dtype == torch.float32:
        weighted = own.clone()
        dist.all_reduce(weighted, dist._make_nccl_premul_sum(rank + 0.5))
        assert torch.equal(weighted, sum((peer + 0.5) * everyone[peer] for peer in range(WORLD)).to(own))


def _check_exchanges(rank, own, everyone):
    everyone = everyone.to(own)
    gathered = torch.empty_like(everyone)
    dist.all_gather_into_tensor(gathered, own)
    assert torch.equal(gathered, everyone)

    dealt = torch.empty_like(own)
    dist.all_to_all_single(dealt, own)
    assert torch.equal(dealt, everyone[:, rank])
    uneven = own.new_empty(WORLD * rank, 4)  # each rank takes as many rows from a peer as its own number
    dist.all_to_all_single(uneven, own, [rank] * WORLD, list(range(WORLD)))
    first = sum(range(rank))
    assert torch.equal(uneven, everyone[:, first : first + rank].flatten(0, 1))

    told = own.clone()
    dist.broadcast(told, 2)
    assert torch.equal(told, everyone[2])

    ring = [dist.P2POp(dist.irecv, dealt, (rank - 1) % WORLD), dist.P2POp(dist.isend, own, (rank + 1) % WORLD)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert torch.equal(dealt, everyone[rank - 1])


def _check_all():
    rank = dist.get_rank()
    everyone = torch.stack([data_of(peer) for peer in range(WORLD)])
    for dtype in torch.bfloat16, torch.float32, torch.int32, torch.int64:
        own = everyone[rank].to("cuda", dtype)
        _check_reductions(rank, own, everyone)
        _check_exchanges(rank, own, everyone)
    ends = dist.new_group([0, 2])
    large = torch.tensor(2**62 // WORLD + rank, device="cuda")  # a float would lose its last digits
    if rank != 1:
        dist.all_reduce(large, group=ends)
    return int(large)


def test_collectives_and_sends():
    start = 2**62 // WORLD
    assert run_ranks(WORLD, _check_all) == [2 * start + 2, start + 1, 2 * start + 2]

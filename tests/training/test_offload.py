import pytest
import torch

from megaflow.engines.megatron.offload import Offload


@pytest.mark.parametrize("block_bytes", [7, 64, 1 << 20])
def test_tensors_come_back_whole_wherever_the_blocks_cut_them(monkeypatch, block_bytes):
    monkeypatch.setattr("megaflow.engines.megatron.offload._BLOCK_BYTES", block_bytes)
    tensors = [torch.randn(size).to(dtype) for size in (5, 0, 16, 33) for dtype in (torch.bfloat16, torch.float32)]
    tensors.append(tensors[-1][3:9])
    expected = [tensor.clone() for tensor in tensors]
    offload = Offload()
    for _ in range(2):  # asking again changes nothing
        offload.put_away(tensors)
    assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    for _ in range(2):
        offload.bring_back()
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_changes_between_two_offloads_are_kept():
    tensor = torch.zeros(4)
    offload = Offload()
    for _ in range(3):
        tensor += 1
        offload.put_away([tensor])
        offload.bring_back()
    assert tensor.tolist() == [3] * 4
